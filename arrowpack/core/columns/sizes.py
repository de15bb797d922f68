"""The bytes of each row, which depend on its values and not on how Arrow chunks them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from arrowpack.core.columns.index import as_numpy, is_list
from arrowpack.core.columns.schema import Roles
from arrowpack.util.arrays import Ints, offsets_of

_USUAL_BYTES_PER_TOKEN, _USUAL_BYTES_PER_ROW = 32, 64
"""Limits on tokens and on rows already bound this much."""


class Columns(NamedTuple):
    tokens: Sequence[str]
    carried: Sequence[str]


def is_wide(schema: pa.Schema, roles: Roles | Columns) -> bool:
    """Whether rows can have `extra_bytes`."""
    per_token = [fixed_size(schema.field(name).type.value_type) for name in roles.tokens]
    per_row = [fixed_size(schema.field(name).type) for name in roles.carried]
    if None in per_token or None in per_row:
        return True
    return (
        sum(filter(None, per_token)) > _USUAL_BYTES_PER_TOKEN
        or sum(filter(None, per_row)) > _USUAL_BYTES_PER_ROW
    )


def extra_bytes(table: pa.Table, roles: Roles | Columns, lengths: Ints) -> tuple[Ints, Ints]:
    """For each row, the bytes above the usual: in each of its pieces, and in each of its tokens."""
    per_row, in_tokens = (
        sum((_column_bytes(table[name]) for name in names), np.zeros(len(table), np.int64))
        for names in (roles.carried, roles.tokens)
    )
    per_token = in_tokens // np.maximum(lengths, 1)
    return np.maximum(per_row - _USUAL_BYTES_PER_ROW, 0), np.maximum(
        per_token - _USUAL_BYTES_PER_TOKEN, 0
    )


def _column_bytes(column: pa.ChunkedArray) -> Ints:
    return np.concatenate([np.empty(0, np.int64), *map(_bytes, column.chunks)])


def fixed_size(dtype: pa.DataType) -> int | None:
    if pa.types.is_fixed_size_list(dtype):
        inner = fixed_size(dtype.value_type)
        return None if inner is None else inner * int(dtype.list_size)
    if pa.types.is_null(dtype) or pa.types.is_dictionary(dtype):
        return 0
    if (
        pa.types.is_primitive(dtype)
        or pa.types.is_decimal(dtype)
        or pa.types.is_fixed_size_binary(dtype)
    ):
        return max(int(dtype.bit_width) // 8, 1)
    return None


def _bytes(array: pa.Array) -> Ints:
    import pyarrow.compute as pc

    dtype = array.type
    if (size := fixed_size(dtype)) is not None or not len(array):
        return np.full(len(array), size or 0)
    if isinstance(dtype, pa.BaseExtensionType):
        return _bytes(array.storage)
    if pa.types.is_struct(dtype):
        return sum(map(_bytes, array.flatten()), np.zeros(len(array), np.int64))
    if pa.types.is_map(dtype):
        return _bytes(array.cast(pa.list_(dtype.field(0))))
    if is_list(dtype):
        lengths = _without_nulls(array.value_lengths())
        if (size := fixed_size(dtype.value_type)) is not None:
            return lengths * size
        return np.diff(offsets_of(_bytes(array.flatten()))[offsets_of(lengths)])
    if dtype in (pa.string_view(), pa.binary_view()):
        array = array.cast(pa.large_binary())
    try:
        return _without_nulls(pc.binary_length(array))
    except pa.ArrowNotImplementedError:  # unions, and whatever Arrow adds next
        return np.zeros(len(array), np.int64)


def _without_nulls(lengths: pa.Array) -> Ints:
    """`fill_null` imports pandas, which takes longer than a small job. So only a null calls it."""
    return as_numpy(lengths.fill_null(0) if lengths.null_count else lengths).astype(np.int64)


def within_bytes(sizes: Ints, limit: int) -> Ints:
    """Offsets that cut items of these sizes into runs of about `limit` bytes."""
    cuts = np.flatnonzero(np.diff(offsets_of(sizes)[:-1] // limit)) + 1
    return np.concatenate([[0], cuts, [len(sizes)]])
