"""A 64-bit digest of each row, which depends on its values and not on how Arrow holds them.

Each step of the hash is a bijection, so a change of one value always changes the digest.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arrowpack.core.columns.index import as_numpy, is_list
from arrowpack.core.columns.validity import check_buffers
from arrowpack.errors import Arg, InvalidTypeError
from arrowpack.util.arrays import Ints, offsets_of
from arrowpack.util.jit import kernel, unsigned

NULL = 0x1F83D9ABFB41BD6B


def digest_rows(table: pa.Table) -> Ints:
    parts = [
        combined([_digest(column) for column in batch.columns]) for batch in table.to_batches()
    ]
    return np.concatenate([np.empty(0, np.int64), *parts])


def keys_of(table: pa.Table, name: str) -> Ints:
    """The column that `group_by` names, as numbers that are equal where its values are."""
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


def combined(digests: Sequence[Ints]) -> Ints:
    """One digest from several of the same rows. Their order matters."""
    if len(digests) == 1:
        return digests[0]
    values = np.stack(digests, axis=1)
    return folded(values.ravel(), np.arange(len(values) + 1) * len(digests))


def _digest(array: pa.Array) -> Ints:
    dtype = array.type
    if not len(array) or pa.types.is_null(dtype):
        return np.full(len(array), NULL)
    if isinstance(dtype, pa.BaseExtensionType):
        return _digest(array.storage)
    if pa.types.is_dictionary(dtype):
        return _digest(array.dictionary_decode())
    if pa.types.is_map(dtype):
        return _digest(array.cast(pa.list_(dtype.field(0))))

    if pa.types.is_struct(dtype):
        fields = [_digest(field) for field in array.flatten()]
        digests = combined(fields) if fields else np.zeros(len(array), np.int64)
    elif is_list(dtype):
        lengths = array.value_lengths().fill_null(0).to_numpy().astype(np.int64)
        items = array.flatten()
        # An integer is its own digest, so token ids need no wider copy.
        are_ids = items.type == pa.int32() and len(items) and not items.null_count
        digests = folded(as_numpy(items) if are_ids else _digest(items), offsets_of(lengths))
    elif pa.types.is_boolean(dtype):
        digests = _digest(array.cast(pa.int8()))
    else:
        digests = _of_bytes(array)
    return np.where(array.is_null(), NULL, digests) if array.null_count else digests


def _of_bytes(array: pa.Array) -> Ints:
    if not pa.types.is_primitive(array.type) and not pa.types.is_decimal(array.type):
        array = array.cast(pa.large_binary())
        offsets = np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, 8 * array.offset)
        data = np.frombuffer(array.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
        return folded(data.astype(np.int64), offsets - offsets[0])
    width = array.type.byte_width
    words = -(-width // 8)
    data = np.frombuffer(
        array.buffers()[1], f"i{width // words}", len(array) * words, array.offset * width
    )
    return data.astype(np.int64) if words == 1 else combined(list(data.reshape(-1, words).T))


def folded(values: Ints, offsets: Ints) -> Ints:
    digests = np.empty(len(offsets) - 1, np.int64)
    _fold(values, offsets, digests)
    return digests


@kernel
def _fold(values: Ints, offsets: Ints, digests: Ints) -> None:
    for row in range(len(digests)):
        state = unsigned(offsets[row + 1] - offsets[row])
        state = (state + unsigned(1)) * unsigned(0x9E3779B97F4A7C15)
        for at in range(offsets[row], offsets[row + 1]):
            state = (state ^ unsigned(values[at])) * unsigned(0xBF58476D1CE4E5B9)
            state ^= state >> unsigned(29)
        digests[row] = state
