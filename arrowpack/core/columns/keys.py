"""The column that `group_by` names, as numbers that are equal where its values are."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arrowpack.core.columns.digest import NULL, digest_rows
from arrowpack.core.columns.validity import check_buffers
from arrowpack.errors import Arg, InvalidTypeError
from arrowpack.util.arrays import Ints


def keys_of(table: pa.Table, name: str) -> Ints:
    keys = table.select([name])
    check_buffers(keys, full=True)
    try:
        return digest_rows(keys)
    except pa.ArrowNotImplementedError:
        raise InvalidTypeError(
            Arg("group_by"),
            f" can't compare the values of column {name!r}, of {keys.schema.types[0]}. "
            "Cast it to integers or strings.",
        ) from None


def starts_group(keys: Ints, before: int = NULL) -> NDArray[np.bool_]:
    """Whether each row starts a group, after a row with the key `before`. A null always does."""
    starts: NDArray[np.bool_] = (keys != np.append(before, keys[:-1])[: len(keys)]) | (keys == NULL)
    return starts
