"""From an index of one epoch to its pack, holding one row group for each lane in use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from arrowpack.loading.groups import Pack, RowGroup, RowGroups
from arrowpack.loading.mixing import Schedule, Timeline, keep_lanes
from arrowpack.util.arrays import Ints

_BLOCK = 3072  # indices that are located together; a multiple of every lane count


class _Block(NamedTuple):
    number: int
    places: list[list[int]]
    """For each index: its source, pass, lane, row group, and turn in that group."""


class _Held(NamedTuple):
    pass_and_group: tuple[int, int]
    packs: RowGroup
    rows: Ints


class EpochReader:
    def __init__(
        self,
        sources: Sequence[RowGroups],
        quotas: Sequence[int],
        lanes: int,
        seed: int | None,
        epoch: int,
    ) -> None:
        self.epoch = epoch
        self._sources, self._lanes, self._length = sources, lanes, sum(quotas)
        self._timelines = [
            Timeline(one, quota, lanes, None if seed is None else (seed, epoch, number))
            for number, (one, quota) in enumerate(zip(sources, quotas, strict=True))
        ]
        self._schedule, self._block = Schedule(self._timelines), _Block(-1, [])
        self._held: dict[tuple[int, int], _Held] = {}
        self._decoded: WeakValueDictionary[tuple[int, int], RowGroup] = WeakValueDictionary()

    def pack(self, index: int) -> Pack:
        number, within = divmod(index, _BLOCK)
        block = self._block
        if block.number != number:
            block = self._block = self._locate(number)
        source, pass_, lane, group, turn = block.places[within]
        held = self._held.get((source, lane))
        if held is None or held.pass_and_group != (pass_, group):
            # Lanes that meet in a row group share it.
            packs = self._decoded.get((source, group)) or self._sources[source].read(group)
            self._decoded[source, group] = packs
            held = _Held((pass_, group), packs, self._timelines[source].order(pass_).rows(group))
            self._held[source, lane] = held
        return held.packs[held.rows[turn]]

    def _locate(self, number: int) -> _Block:
        start = number * _BLOCK
        sources, counts = self._schedule.between(start, min(start + _BLOCK, self._length))
        packs = np.array([one.packs for one in self._timelines])
        passes, own_indices = np.divmod(counts, packs[sources])
        places = np.empty((len(sources), 5), np.int64)
        places[:, 0], places[:, 1] = sources, passes
        for source, pass_ in set(zip(sources.tolist(), passes.tolist(), strict=True)):
            ours = np.flatnonzero((sources == source) & (passes == pass_))
            own = keep_lanes(start + ours, own_indices[ours], self._lanes)
            located = self._timelines[source].order(pass_).locate(own)
            places[ours, 2:] = np.stack([own % self._lanes, *located], axis=1)
        return _Block(number, places.tolist())
