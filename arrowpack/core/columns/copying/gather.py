"""Copying runs of values of any Arrow type directly from their chunks.

There is one gatherer class per physical Arrow type. Nested types turn their runs into runs of
their children, so every byte is copied once, by one of two kernels.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from arrowpack.core.columns.copying import kernels
from arrowpack.core.columns.copying.kernels import INDEX_BITS, INDEX_MASK, MAX_CHUNKS
from arrowpack.core.columns.validity import check_buffers
from arrowpack.errors import InvalidValueError
from arrowpack.options import INT32_MAX
from arrowpack.util.arrays import Ints, offsets_of

CACHED_BYTES = 1 << 20  # output up to this size is still in the CPU cache when it is read
_SHORT_RUN = 512  # in bytes. Such a run shares many of its cache lines, so it can't bypass them


class Runs(NamedTuple):
    """`lengths[i]` values from `locations[i]`; `total` is the sum of the lengths."""

    locations: Ints
    lengths: Ints
    total: int

    @classmethod
    def singles(cls, locations: Ints) -> Runs:
        return cls(locations, np.ones(len(locations), np.int64), len(locations))


class OffsetOverflowError(InvalidValueError):
    """Too many values for one array with 32-bit offsets."""


def gatherer_for(chunks: Sequence[pa.Array], dtype: pa.DataType) -> Gatherer:
    """Prepare to gather from `chunks`, which have type `dtype` and have passed `validate`."""
    if pa.types.is_boolean(dtype):
        return _Bits(chunks, dtype)
    if pa.types.is_primitive(dtype) and not pa.types.is_null(dtype):
        return FixedWidth(chunks, dtype)
    return _GATHERERS.get(dtype.id, _Other)(chunks, dtype)


class Gatherer(ABC):
    """The chunks of one array, which it keeps alive for the kernels."""

    value_bytes: float
    """The average size of a value."""

    def __init__(self, chunks: Sequence[pa.Array], dtype: pa.DataType) -> None:
        if len(chunks) > MAX_CHUNKS or max(map(len, chunks), default=0) > INDEX_MASK:
            raise InvalidValueError(
                f"A column of {dtype} has {len(chunks):,} chunks of up to "
                f"{max(map(len, chunks)):,} values. The limits are {MAX_CHUNKS:,} and "
                f"{INDEX_MASK:,}: rechunk it."
            )
        self.chunks, self.dtype = chunks, dtype

    @abstractmethod
    def gather(self, runs: Runs) -> pa.Array:
        """A new array of the runs, end to end. They must be within their chunks."""


class _Nullable(Gatherer):
    """A type whose buffers start with a validity bitmap."""

    def __init__(self, chunks: Sequence[pa.Array], dtype: pa.DataType) -> None:
        super().__init__(chunks, dtype)
        self.has_nulls = any(chunk.null_count for chunk in chunks)
        self._validity = _bitmaps(chunks, 0) if self.has_nulls else None

    def _array(
        self, runs: Runs, buffers: list[pa.Buffer], children: list[pa.Array] | None = None
    ) -> pa.Array:
        validity = None if self._validity is None else _gather_bits(self._validity, runs)
        return pa.Array.from_buffers(
            self.dtype, runs.total, [validity, *buffers], children=children
        )


class FixedWidth(_Nullable):
    """Numbers, and anything else with a fixed number of bytes."""

    def __init__(self, chunks: Sequence[pa.Array], dtype: pa.DataType) -> None:
        super().__init__(chunks, dtype)
        self.value_bytes = self.width = width = dtype.byte_width
        self.addresses = np.array([address_of(chunk, 1, width) for chunk in chunks], np.int64)

    def gather(self, runs: Runs) -> pa.Array:
        data = pa.allocate_buffer(runs.total * self.width)
        self.copy(runs.locations, runs.lengths, [data], kernels.CONTIGUOUS)
        return self._array(runs, [data])

    def copy(
        self, locations: Ints, lengths: Ints, buffers: list[pa.Buffer], destinations: Ints
    ) -> None:
        """Copy each run to its destination, a location in `buffers`."""
        targets = np.array([buffer.address for buffer in buffers])
        is_large = buffers[0].size > CACHED_BYTES
        bypass_caches = is_large and int(lengths.sum()) * self.width > _SHORT_RUN * len(lengths)
        kernels.copy_bytes(
            self.addresses, self.width, locations, lengths, targets, destinations, bypass_caches
        )


class _Bits(_Nullable):
    value_bytes = 1 / 8

    def __init__(self, chunks: Sequence[pa.Array], dtype: pa.DataType) -> None:
        super().__init__(chunks, dtype)
        self._bits = _bitmaps(chunks, 1)

    def gather(self, runs: Runs) -> pa.Array:
        return self._array(runs, [_gather_bits(self._bits, runs)])


class _VariableSize(_Nullable):
    """Strings, bytes, lists and maps: offsets into bytes or into a child array."""

    def __init__(self, chunks: Sequence[pa.Array], dtype: pa.DataType) -> None:
        super().__init__(chunks, dtype)
        self._width = offset_width(dtype)
        if dtype.num_fields:
            self._inner = gatherer_for([chunk.values for chunk in chunks], dtype.field(0).type)
        else:
            self._inner = gatherer_for(
                [_as_bytes(chunk.buffers()[2]) for chunk in chunks], pa.uint8()
            )
        sizes = [len(inner) for inner in self._inner.chunks]
        addresses = [address_of(chunk, 1, self._width) for chunk in chunks]
        self._offsets = np.array([*zip(addresses, sizes, strict=True)], np.int64).reshape(-1, 2)
        # From the offsets, since a slice's buffers hold its neighbours' values too.
        inner_count = sum(self._inner_count(chunk) for chunk in chunks if len(chunk))
        count = max(sum(map(len, chunks)), 1)
        self.value_bytes = self._width + self._inner.value_bytes * inner_count / count

    def _inner_count(self, chunk: pa.Array) -> int:
        offsets = np.frombuffer(
            chunk.buffers()[1], f"i{self._width}", chunk.offset + len(chunk) + 1
        )
        return int(offsets[-1]) - int(offsets[chunk.offset])

    def gather(self, runs: Runs) -> pa.Array:
        offsets = np.empty(runs.total + 1, np.int64)
        locations, lengths = np.empty_like(runs.lengths), np.empty_like(runs.lengths)
        if not kernels.copy_offsets(
            self._offsets, self._width, runs.locations, runs.lengths, offsets, locations, lengths
        ):
            raise InvalidValueError(
                f"An array of {self.dtype} is damaged: its offsets are invalid."
            )
        buffer = offsets_buffer(offsets, self.dtype)
        inner = self._inner.gather(Runs(locations, lengths, int(offsets[-1])))
        if self.dtype.num_fields:
            return self._array(runs, [buffer], [inner])
        return self._array(runs, [buffer, inner.buffers()[1]])


class _FixedSizeList(_Nullable):
    def __init__(self, chunks: Sequence[pa.Array], dtype: pa.DataType) -> None:
        super().__init__(chunks, dtype)
        size = dtype.list_size
        inner = [chunk.values.slice(chunk.offset * size, len(chunk) * size) for chunk in chunks]
        self._inner = gatherer_for(inner, dtype.value_type)
        self.value_bytes = size * self._inner.value_bytes

    def gather(self, runs: Runs) -> pa.Array:
        size = self.dtype.list_size
        locations = runs.locations + (runs.locations & INDEX_MASK) * (size - 1)
        inner = self._inner.gather(Runs(locations, runs.lengths * size, runs.total * size))
        return self._array(runs, [], [inner])


class _Struct(_Nullable):
    def __init__(self, chunks: Sequence[pa.Array], dtype: pa.DataType) -> None:
        super().__init__(chunks, dtype)
        self._fields = [
            gatherer_for([chunk.field(i) for chunk in chunks], field.type)
            for i, field in enumerate(dtype)
        ]
        self.value_bytes = sum(field.value_bytes for field in self._fields)

    def gather(self, runs: Runs) -> pa.Array:
        return self._array(runs, [], [field.gather(runs) for field in self._fields])


class _Extension(Gatherer):
    def __init__(self, chunks: Sequence[pa.Array], dtype: pa.DataType) -> None:
        super().__init__(chunks, dtype)
        self._storage = gatherer_for([chunk.storage for chunk in chunks], dtype.storage_type)
        self.value_bytes = self._storage.value_bytes

    def gather(self, runs: Runs) -> pa.Array:
        return pa.ExtensionArray.from_storage(self.dtype, self._storage.gather(runs))


class _Dictionary(Gatherer):
    def __init__(self, chunks: Sequence[pa.Array], dtype: pa.DataType) -> None:
        super().__init__(chunks, dtype)
        try:
            unified = pa.chunked_array(chunks, dtype).unify_dictionaries().chunks
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise InvalidValueError(
                f"The chunks of a column of {dtype} can't share one dictionary "
                f"({str(error).rstrip('.')}). Cast the column to {dtype.value_type}."
            ) from None
        self._dictionary = unified[0].dictionary if unified else pa.nulls(0, dtype.value_type)
        self._indices = gatherer_for([chunk.indices for chunk in unified], dtype.index_type)
        self.value_bytes = self._indices.value_bytes

    def gather(self, runs: Runs) -> pa.Array:
        indices = self._indices.gather(runs)
        return pa.DictionaryArray.from_arrays(indices, self._dictionary, ordered=self.dtype.ordered)


class _Other(Gatherer):
    """Views, unions and whatever Arrow adds next: joined once, then sliced by Arrow itself."""

    def __init__(self, chunks: Sequence[pa.Array], dtype: pa.DataType) -> None:
        super().__init__(chunks, dtype)
        for chunk in chunks:
            check_buffers(chunk, full=True)  # Arrow follows views and offsets without checking them
        self._joined = pa.concat_arrays(chunks) if chunks else pa.nulls(0, dtype)
        self._firsts = offsets_of(np.array([len(chunk) for chunk in chunks], np.int64))
        self.value_bytes = 16

    def gather(self, runs: Runs) -> pa.Array:
        starts = self._firsts[runs.locations >> INDEX_BITS] + (runs.locations & INDEX_MASK)
        return pa.LargeListViewArray.from_arrays(starts, runs.lengths, self._joined).flatten()


_SMALL = [pa.string(), pa.binary(), pa.list_(pa.null()), pa.map_(pa.string(), pa.null())]
_LARGE = {dtype.id for dtype in (pa.large_string(), pa.large_binary(), pa.large_list(pa.null()))}
_GATHERERS: dict[int, type[Gatherer]] = {
    **dict.fromkeys([*(dtype.id for dtype in _SMALL), *_LARGE], _VariableSize),
    pa.binary(1).id: FixedWidth,
    pa.decimal128(1).id: FixedWidth,
    pa.list_(pa.null(), 1).id: _FixedSizeList,
    pa.struct([]).id: _Struct,
    pa.uuid().id: _Extension,
    pa.dictionary(pa.int8(), pa.null()).id: _Dictionary,
}


def offset_width(dtype: pa.DataType) -> int:
    return 8 if dtype.id in _LARGE else 4


def offsets_buffer(offsets: Ints, dtype: pa.DataType) -> pa.Buffer:
    """64-bit offsets in the width that `dtype` stores them in."""
    if dtype.id in _LARGE:
        return pa.py_buffer(offsets)
    if offsets[-1] > INT32_MAX:
        raise OffsetOverflowError(
            f"One output row would hold {offsets[-1]:,} values of a column of type {dtype}, which "
            f"has room for {INT32_MAX:,}. Cast the column to the large_ form of its type."
        )
    return pa.py_buffer(offsets.astype(np.int32))


def address_of(chunk: pa.Array, buffer: int, width: int) -> int:
    """The address of the chunk's first value in one of its buffers; 0 if it has no such buffer."""
    found = chunk.buffers()[buffer]
    return 0 if found is None else int(found.address + chunk.offset * width)


def _bitmaps(chunks: Sequence[pa.Array], buffer: int) -> Ints:
    pairs = [(address_of(chunk, buffer, 0), chunk.offset) for chunk in chunks]
    return np.array(pairs, np.int64).reshape(-1, 2)


def _gather_bits(bitmaps: Ints, runs: Runs) -> pa.Buffer:
    bits = np.zeros((runs.total + 7) // 8, np.uint8)
    kernels.copy_bits(bitmaps, runs.locations, runs.lengths, bits)
    return pa.py_buffer(bits)


def _as_bytes(buffer: pa.Buffer | None) -> pa.Array:
    return pa.Array.from_buffers(pa.uint8(), 0 if buffer is None else buffer.size, [None, buffer])
