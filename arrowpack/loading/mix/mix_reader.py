"""Reading the packs of a mix. Each lane holds the rows of its current chunk."""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate
from threading import Lock
from weakref import WeakValueDictionary

import numpy as np

from arrowpack.errors import warn
from arrowpack.loading.mix.block import Block
from arrowpack.loading.mix.schedule import Schedule
from arrowpack.loading.mix.source import MixSource
from arrowpack.loading.row_groups import Pack, RowGroup, decoded_columns
from arrowpack.sources.base import reading
from arrowpack.storage.pack_reader import Footers, PackReader, changed
from arrowpack.storage.packed_output import PackedOutput
from arrowpack.storage.saved_packs import SavedPacks

_SLAB_TOKENS = 1 << 17
_MAX_SLAB_TOKENS = 1 << 19
_HELD_TOKENS = 1 << 26
_DOWNLOADS = 8
_PARSED_FOOTER_BYTES = 6 << 20


class _Slab:
    """A row group, or some rows of a large one. They are numbered as in their source."""

    def __init__(self, start: int, read: Callable[[], list[Pack]]) -> None:
        self._read = read
        self._is_reused = False
        self._packs = dict(enumerate(read(), start))
        self.start = start
        self.stop = start + len(self._packs)

    def take(self, number: int) -> Pack:
        """The pack with this number.

        The slab frees each pack that it gives. If a pack is needed again, as in a tiny source, the
        slab reads all packs once more, and gives copies from then on.
        """
        if not self._is_reused:
            if pack := self._packs.pop(number, None):
                return pack
            self._packs = dict(enumerate(self._read(), self.start))
            self._is_reused = True
        return {name: values.copy() for name, values in self._packs[number].items()}

    def overlaps_chunk(self, first: int, source: MixSource) -> bool:
        """Whether the slab has a pack of the chunk that starts with pack `first`."""
        if self.start <= first < self.stop:
            return True
        # A chunk may go on from the source's end to its start.
        return (self.start - first) % source.packs < source.chunk


class _LargeGroups:
    """The large row groups that were decoded last.

    Most writers put a whole file of saved packs into one row group. Every slab would decode it.
    """

    def __init__(self) -> None:
        self._held: dict[tuple[str, int], tuple[RowGroup, int]] = {}
        self._lock = Lock()
        """For the threads that read ahead. A forked process makes a new `MixReader`."""

    def get(self, key: tuple[str, int], tokens: int, decode: Callable[[], RowGroup]) -> RowGroup:
        with self._lock:
            held = self._held.pop(key, None)
            room = max(_HELD_TOKENS - tokens, 0)
            while sum(size for _, size in self._held.values()) > room:
                del self._held[next(iter(self._held))]
            packs = decode() if held is None else held[0]
            self._held[key] = packs, tokens  # now it is the newest entry
            return packs


def warn_of_large_groups(outputs: Sequence[PackedOutput]) -> None:
    """Warn if the large row groups of saved packs are too many to hold."""
    large = [
        (packed, tokens)
        for packed in outputs
        if isinstance(packed, SavedPacks)
        for tokens in np.diff(packed.first_rows) * packed.report.seq_length
        if tokens > _MAX_SLAB_TOKENS
    ]
    if len(large) > 1 and sum(tokens for _, tokens in large) > _HELD_TOKENS:
        packed, tokens = large[0]
        rows = max(_SLAB_TOKENS // packed.report.seq_length, 1)
        warn(
            f"{packed.source} has a row group of {tokens:,} tokens. A Mix decodes such row groups "
            f"many times, which is slow. Save the packs with {rows:,} rows in a row group."
        )


class _Part:
    """One file of a packed folder."""

    def __init__(self, packed: PackedOutput, number: int, footers: Footers) -> None:
        self._packed = packed
        self._options = packed.settings.options
        parts = packed.parts[number : number + 1]  # empty if the output is a single file
        file = packed.part_file(number)
        self._reader = PackReader([file], [replace(packed, parts=parts)], footers)
        metadata = self._reader.metadata(0)
        with reading(file):
            self._stored = metadata.schema.to_arrow_schema().names
            rows = [metadata.row_group(at).num_rows for at in range(metadata.num_row_groups)]
        expected_packs = parts[0].packs if parts else packed.report.packs
        if sum(rows) != expected_packs:
            raise changed(file)
        self._starts = list(accumulate(rows, initial=0))

    def slab_of(self, row: int) -> range:
        """The rows that are read together with this row. Usually that is its whole row group.

        Release 0.1 and other writers make row groups that are too large to hold one for each lane.
        """
        group = bisect_right(self._starts, row) - 1
        length = self._options.seq_length
        start, stop = self._starts[group : group + 2]
        if (stop - start) * length <= _MAX_SLAB_TOKENS:
            return range(start, stop)
        size = max(_SLAB_TOKENS // length, 1)
        start = row - (row - start) % size
        return range(start, min(start + size, stop))

    def read(self, rows: range, columns: list[str], large: _LargeGroups) -> list[Pack]:
        group = bisect_right(self._starts, rows.start) - 1
        start, stop = self._starts[group : group + 2]
        decode = partial(self._decode, group, columns)
        if self._packed.is_saved and len(rows) < stop - start:
            tokens = (stop - start) * self._options.seq_length
            packs = large.get((self._reader.files[0].name, group), tokens, decode)
        else:
            packs = decode()
        return [packs[row - start] for row in rows]

    def _decode(self, group: int, columns: list[str]) -> RowGroup:
        names = [name for name in columns if name in self._stored]
        decoded = decoded_columns(self._packed, self._stored) & {*names}
        table = self._reader.row_group(0, group, decoded)
        return RowGroup(table, names, self._options.position_start)


class MixReader:
    """Reads the packs of a schedule. For remote sources, it downloads ahead on threads."""

    def __init__(self, schedule: Schedule, lanes: int, columns: list[str], is_remote: bool) -> None:
        self._schedule = schedule
        self._lanes = lanes
        self._columns = columns
        footers = Footers(lanes + 64, _PARSED_FOOTER_BYTES)
        self._part = lru_cache(2 * lanes + 64)(
            lambda source, folder, part: _Part(source.folders[folder], part, footers)
        )
        self._large = _LargeGroups()
        self._block: Block | None = None
        self._held: dict[tuple[int, MixSource], list[_Slab]] = {}
        self._slabs: WeakValueDictionary[tuple[MixSource, int], _Slab] = WeakValueDictionary()
        self._pool = ThreadPoolExecutor(_DOWNLOADS, "arrowpack-ahead") if is_remote else None
        self._ahead: dict[int, deque[tuple[int, Future[list[_Slab]]]]] = {}

    def pack(self, index: int, stop: int) -> Pack:
        """The pack at an index of the schedule. Nothing is read ahead from index `stop` on."""
        block, source, number, first = self._schedule.locate(index)
        if block is not self._block:
            self._block = block
            self._held = {}
        lane = index % self._lanes
        held = self._held.get((lane, source), [])
        held = [slab for slab in held if slab.overlaps_chunk(first, source)]
        self._held[lane, source] = held
        slab = next((slab for slab in held if slab.start <= number < slab.stop), None)
        if slab is None:
            wait([future for _, future in self._ahead.get(lane, ())])
            slab = self._slab(source, number)
            held.append(slab)
        if self._pool is not None:
            self._read_ahead(self._pool, index, index + self._lanes * source.chunk, stop)
        return slab.take(number)

    def _slab(self, source: MixSource, number: int) -> _Slab:
        folder, part_number, row = source.part_of(number)
        part = self._part(source, folder, part_number)
        rows = part.slab_of(row)
        start = number - row + rows.start
        slab = self._slabs.get((source, start))  # lanes that meet in a slab share it
        if slab is None:
            slab = _Slab(start, partial(part.read, rows, self._columns, self._large))
            self._slabs[source, start] = slab
        return slab

    def _read_ahead(self, pool: ThreadPoolExecutor, index: int, due: int, stop: int) -> None:
        """Start to read the lane's next chunk. An error shows only when a pack needs those rows."""
        ahead = self._ahead.setdefault(index % self._lanes, deque(maxlen=2))
        is_started = bool(ahead) and index < ahead[-1][0] <= due
        if due >= stop or is_started:
            return
        _, source, _, first = self._schedule.locate(due)
        numbers = [number % source.packs for number in range(first, first + source.chunk)]
        ahead.append((due, pool.submit(lambda: [self._slab(source, number) for number in numbers])))
