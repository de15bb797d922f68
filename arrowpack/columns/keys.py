"""The column that `group_by` names, as numbers that are equal where its values are."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arrowpack.columns.digest import NULL, digest_rows
from arrowpack.jit import Ints


def keys_of(table: pa.Table, name: str) -> Ints:
    return digest_rows(table.select([name]))


def starts_group(keys: Ints, before: int = NULL) -> NDArray[np.bool_]:
    """Whether each row starts a group, after a row with the key `before`. A null stands alone."""
    starts: NDArray[np.bool_] = (keys != np.append(before, keys[:-1])[: len(keys)]) | (keys == NULL)
    return starts
