"""Finding where each row of a column is, without reading its values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arrowpack.core.columns.copying import kernels
from arrowpack.core.columns.copying.gather import (
    Gatherer,
    Runs,
    address_of,
    gatherer_for,
    offset_width,
    offsets_buffer,
)
from arrowpack.errors import RowError
from arrowpack.util.arrays import Ints, ranges

_OFFSET_LISTS = (pa.ListType, pa.LargeListType)
_LARGE_LISTS = (pa.LargeListType, pa.LargeListViewType)
_LISTS = (*_OFFSET_LISTS, pa.ListViewType, pa.LargeListViewType, pa.FixedSizeListType)
_INTEGERS = {1: pa.int8(), 4: pa.int32(), 8: pa.int64()}


class Column(NamedTuple):
    """The values of a column, and the location at which each row starts in them."""

    gatherer: Gatherer
    locations: Ints

    def at(self, rows: Ints) -> pa.Array:
        """The first value of each of these rows."""
        return self.gatherer.gather(Runs.singles(self.locations[rows]))


def is_list(dtype: pa.DataType) -> bool:
    return type(dtype) in _LISTS  # not isinstance: a map is a ListType too


def is_number(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or dtype == pa.bool_())


def plain_list(dtype: pa.DataType) -> pa.DataType:
    """The `list` or `large_list` with the values of any list type."""
    if type(dtype) in _OFFSET_LISTS:
        return dtype
    return (pa.large_list if type(dtype) in _LARGE_LISTS else pa.list_)(dtype.value_field)


def list_array(dtype: pa.DataType, offsets: Ints, values: pa.Array) -> pa.Array:
    buffers = [None, offsets_buffer(offsets, dtype)]
    return pa.Array.from_buffers(dtype, len(offsets) - 1, buffers, children=[values])


def as_arrow(values: NDArray[np.signedinteger[Any]]) -> pa.Array:
    """Unlike `pa.array`, this doesn't import pandas, which takes longer than most packing."""
    dtype = _INTEGERS[values.itemsize]
    return pa.Array.from_buffers(dtype, len(values), [None, pa.py_buffer(values)])


def as_numpy(numbers: pa.Array) -> NDArray[Any]:
    """The inverse of `as_arrow`, for the same reason. Nulls come back as NaN or None."""
    dtype = numbers.type
    if numbers.null_count or not len(numbers) or not pa.types.is_integer(dtype):
        return np.asarray(numbers)
    return np.frombuffer(
        numbers.buffers()[1], str(dtype), len(numbers), numbers.offset * dtype.byte_width
    )


def index_values(column: pa.ChunkedArray) -> Column:
    """Index a column with one value per row."""
    chunks = column.chunks
    sizes = np.array([len(chunk) for chunk in chunks], np.int64)
    firsts = np.arange(len(chunks)) << kernels.INDEX_BITS
    return Column(gatherer_for(chunks, column.type), ranges(firsts, sizes))


def index_lists(name: str, lists: pa.ChunkedArray, *more: pa.Array) -> tuple[Column, Ints]:
    """Index a list column, and give the length of each row too. `more` become its last chunks."""
    values, locations, lengths = _locate(name, lists.chunks)
    return Column(gatherer_for([*values, *more], lists.type.value_type), locations), lengths


def lengths_of(name: str, lists: pa.ChunkedArray) -> Ints:
    """The length of each row of a list column. A null's is 0."""
    return _locate(name, lists.chunks)[2]


def _locate(name: str, chunks: Sequence[pa.Array]) -> tuple[list[pa.Array], Ints, Ints]:
    values, described, kept_alive, rows = [], [], [], 0
    for chunk in chunks:
        values.append(chunk.values)
        rows += len(chunk)
        if type(chunk.type) in _OFFSET_LISTS:
            width = offset_width(chunk.type)
            starts = address_of(chunk, 1, width)
            stops = starts + width
        else:
            kept_alive.append(_bounds(chunk))
            width, (starts, stops) = 8, (bound.ctypes.data for bound in kept_alive[-1])
        validity = address_of(chunk, 0, 0) if chunk.null_count else 0
        described += [len(chunk), len(values[-1]), width, starts, stops, validity, chunk.offset]

    locations, lengths = np.empty(rows, np.int64), np.empty(rows, np.int64)
    broken = kernels.index_lists(np.array(described, np.int64).reshape(-1, 7), locations, lengths)
    if broken >= 0:
        after = ": its offsets point outside its values. Create the data again."
        raise RowError(f"Column {name!r} is damaged in", broken, after)
    return values, locations, lengths


def _bounds(chunk: pa.Array) -> tuple[Ints, Ints]:
    """The start and stop of each list, for the list types that store no plain offsets."""
    if isinstance(chunk.type, pa.FixedSizeListType):
        starts = np.arange(chunk.offset, chunk.offset + len(chunk)) * chunk.type.list_size
        return starts, starts + chunk.type.list_size
    starts = chunk.offsets.to_numpy().astype(np.int64)
    return starts, starts + chunk.sizes.to_numpy()
