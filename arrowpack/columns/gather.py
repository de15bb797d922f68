"""Copying runs of values of any Arrow type out of the chunks where they lie.

There is one kind of source for each physical layout. Nested layouts turn their runs into runs of
their children, so every byte is copied once, by one of two kernels.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from arrowpack.columns import kernels
from arrowpack.columns.kernels import INDEX_BITS, INDEX_MASK, MOST_CHUNKS
from arrowpack.columns.validity import check_buffers
from arrowpack.errors import InvalidValueError
from arrowpack.jit import Ints, offsets_of
from arrowpack.options import INT32_MAX

CACHED_BYTES = 1 << 20  # output up to this size is still in a cache when its reader comes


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


def source_of(chunks: Sequence[pa.Array], kind: pa.DataType) -> Source:
    """Prepare to gather from `chunks`, which are of type `kind` and have passed `validate`."""
    if pa.types.is_boolean(kind):
        return _Bits(chunks, kind)
    if pa.types.is_primitive(kind) and not pa.types.is_null(kind):
        return FixedWidth(chunks, kind)
    return _LAYOUTS.get(kind.id, _Other)(chunks, kind)


class Source(ABC):
    """The chunks of one array, which it keeps alive for the kernels."""

    value_bytes: float
    """What a value takes on average."""

    def __init__(self, chunks: Sequence[pa.Array], kind: pa.DataType) -> None:
        if len(chunks) > MOST_CHUNKS or max(map(len, chunks), default=0) > INDEX_MASK:
            raise InvalidValueError(
                f"A column of {kind} has {len(chunks):,} chunks of up to {max(map(len, chunks)):,} "
                f"values. The limits are {MOST_CHUNKS:,} and {INDEX_MASK:,}: chunk it anew."
            )
        self.chunks, self.kind = chunks, kind

    @abstractmethod
    def gather(self, runs: Runs) -> pa.Array:
        """A new array of the runs, end to end. They must lie within their chunks."""


class _Nullable(Source):
    """A layout that starts with a validity bitmap."""

    def __init__(self, chunks: Sequence[pa.Array], kind: pa.DataType) -> None:
        super().__init__(chunks, kind)
        self.has_nulls = any(chunk.null_count for chunk in chunks)
        self._validity = _bitmaps(chunks, 0) if self.has_nulls else None

    def _array(
        self, runs: Runs, buffers: list[pa.Buffer], children: list[pa.Array] | None = None
    ) -> pa.Array:
        validity = None if self._validity is None else _gather_bits(self._validity, runs)
        return pa.Array.from_buffers(self.kind, runs.total, [validity, *buffers], children=children)


class FixedWidth(_Nullable):
    """Numbers, and anything else that is a set count of bytes."""

    def __init__(self, chunks: Sequence[pa.Array], kind: pa.DataType) -> None:
        super().__init__(chunks, kind)
        self.value_bytes = self.width = width = kind.byte_width
        self.addresses = np.array([address_of(chunk, 1, width) for chunk in chunks], np.int64)

    def gather(self, runs: Runs) -> pa.Array:
        data = pa.allocate_buffer(runs.total * self.width)
        self.copy(runs.locations, runs.lengths, [data], kernels.END_TO_END)
        return self._array(runs, [data])

    def copy(self, locations: Ints, lengths: Ints, buffers: list[pa.Buffer], places: Ints) -> None:
        """Copy each run to its place, which is a location in `buffers`."""
        targets, large = np.array([one.address for one in buffers]), buffers[0].size > CACHED_BYTES
        kernels.copy_bytes(self.addresses, self.width, locations, lengths, targets, places, large)


class _Bits(_Nullable):
    value_bytes = 1 / 8

    def __init__(self, chunks: Sequence[pa.Array], kind: pa.DataType) -> None:
        super().__init__(chunks, kind)
        self._bits = _bitmaps(chunks, 1)

    def gather(self, runs: Runs) -> pa.Array:
        return self._array(runs, [_gather_bits(self._bits, runs)])


class _VariableSize(_Nullable):
    """Strings, bytes, lists and maps: offsets into bytes or into a child array."""

    def __init__(self, chunks: Sequence[pa.Array], kind: pa.DataType) -> None:
        super().__init__(chunks, kind)
        self._width = offset_width(kind)
        if kind.num_fields:
            self._inner = source_of([chunk.values for chunk in chunks], kind.field(0).type)
        else:
            self._inner = source_of([_as_bytes(chunk.buffers()[2]) for chunk in chunks], pa.uint8())
        sizes = [len(inner) for inner in self._inner.chunks]
        addresses = [address_of(chunk, 1, self._width) for chunk in chunks]
        self._offsets = np.array([*zip(addresses, sizes, strict=True)], np.int64).reshape(-1, 2)
        # From the offsets, since a slice's buffers hold its neighbours' values too.
        spanned = sum(self._span(chunk) for chunk in chunks if len(chunk))
        count = max(sum(map(len, chunks)), 1)
        self.value_bytes = self._width + self._inner.value_bytes * spanned / count

    def _span(self, chunk: pa.Array) -> int:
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
            raise InvalidValueError(f"An array of {self.kind} is damaged: its offsets are unsound.")
        buffer = offsets_buffer(offsets, self.kind)
        inner = self._inner.gather(Runs(locations, lengths, int(offsets[-1])))
        if self.kind.num_fields:
            return self._array(runs, [buffer], [inner])
        return self._array(runs, [buffer, inner.buffers()[1]])


class _FixedSizeList(_Nullable):
    def __init__(self, chunks: Sequence[pa.Array], kind: pa.DataType) -> None:
        super().__init__(chunks, kind)
        size = kind.list_size
        inner = [chunk.values.slice(chunk.offset * size, len(chunk) * size) for chunk in chunks]
        self._inner = source_of(inner, kind.value_type)
        self.value_bytes = size * self._inner.value_bytes

    def gather(self, runs: Runs) -> pa.Array:
        size = self.kind.list_size
        locations = runs.locations + (runs.locations & INDEX_MASK) * (size - 1)
        inner = self._inner.gather(Runs(locations, runs.lengths * size, runs.total * size))
        return self._array(runs, [], [inner])


class _Struct(_Nullable):
    def __init__(self, chunks: Sequence[pa.Array], kind: pa.DataType) -> None:
        super().__init__(chunks, kind)
        self._fields = [
            source_of([chunk.field(i) for chunk in chunks], field.type)
            for i, field in enumerate(kind)
        ]
        self.value_bytes = sum(field.value_bytes for field in self._fields)

    def gather(self, runs: Runs) -> pa.Array:
        return self._array(runs, [], [field.gather(runs) for field in self._fields])


class _Extension(Source):
    def __init__(self, chunks: Sequence[pa.Array], kind: pa.DataType) -> None:
        super().__init__(chunks, kind)
        self._storage = source_of([chunk.storage for chunk in chunks], kind.storage_type)
        self.value_bytes = self._storage.value_bytes

    def gather(self, runs: Runs) -> pa.Array:
        return pa.ExtensionArray.from_storage(self.kind, self._storage.gather(runs))


class _Dictionary(Source):
    def __init__(self, chunks: Sequence[pa.Array], kind: pa.DataType) -> None:
        super().__init__(chunks, kind)
        try:
            unified = pa.chunked_array(chunks, kind).unify_dictionaries().chunks
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise InvalidValueError(
                f"The chunks of a column of {kind} can't share one dictionary "
                f"({str(error).rstrip('.')}). Cast the column to {kind.value_type}."
            ) from None
        self._dictionary = unified[0].dictionary if unified else pa.nulls(0, kind.value_type)
        self._indices = source_of([chunk.indices for chunk in unified], kind.index_type)
        self.value_bytes = self._indices.value_bytes

    def gather(self, runs: Runs) -> pa.Array:
        indices = self._indices.gather(runs)
        return pa.DictionaryArray.from_arrays(indices, self._dictionary, ordered=self.kind.ordered)


class _Other(Source):
    """Views, unions and whatever Arrow adds next: joined once, then sliced by Arrow itself."""

    def __init__(self, chunks: Sequence[pa.Array], kind: pa.DataType) -> None:
        super().__init__(chunks, kind)
        for chunk in chunks:
            check_buffers(chunk, full=True)  # Arrow follows views and offsets without a look
        self._joined = pa.concat_arrays(chunks) if chunks else pa.nulls(0, kind)
        self._firsts = offsets_of(np.array([len(chunk) for chunk in chunks], np.int64))
        self.value_bytes = 16

    def gather(self, runs: Runs) -> pa.Array:
        starts = self._firsts[runs.locations >> INDEX_BITS] + (runs.locations & INDEX_MASK)
        return pa.LargeListViewArray.from_arrays(starts, runs.lengths, self._joined).flatten()


_SMALL = [pa.string(), pa.binary(), pa.list_(pa.null()), pa.map_(pa.string(), pa.null())]
_LARGE = {kind.id for kind in (pa.large_string(), pa.large_binary(), pa.large_list(pa.null()))}
_LAYOUTS: dict[int, type[Source]] = {
    **dict.fromkeys([*(kind.id for kind in _SMALL), *_LARGE], _VariableSize),
    pa.binary(1).id: FixedWidth,
    pa.decimal128(1).id: FixedWidth,
    pa.list_(pa.null(), 1).id: _FixedSizeList,
    pa.struct([]).id: _Struct,
    pa.uuid().id: _Extension,
    pa.dictionary(pa.int8(), pa.null()).id: _Dictionary,
}


def offset_width(kind: pa.DataType) -> int:
    return 8 if kind.id in _LARGE else 4


def offsets_buffer(offsets: Ints, kind: pa.DataType) -> pa.Buffer:
    """64-bit offsets in the width that `kind` stores them in."""
    if kind.id in _LARGE:
        return pa.py_buffer(offsets)
    if offsets[-1] > INT32_MAX:
        raise OffsetOverflowError(
            f"One output row would hold {offsets[-1]:,} values of a column of type {kind}, which "
            f"has room for {INT32_MAX:,}. Cast the column to the large_ form of its type."
        )
    return pa.py_buffer(offsets.astype(np.int32))


def address_of(chunk: pa.Array, buffer: int, width: int) -> int:
    """Where the chunk's first value lies in one of its buffers; 0 if it has no such buffer."""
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
