"""Which source each index of a mix comes from, and from which position in which pass.

A stage is a series of *blocks*. A block is a grid with a column for each lane and a row for each
round, and indices fill it row by row. Each source gets its share of the cells as whole lanes:

    lane      0   1   2   3   4
    round 0   a0  b0  a4  a8  b4      `a` has 2.5 lanes, and so has `b`
    round 1   a1  b1  a5  b8  b5
    round 2   a2  b2  a6  a9  b6      A lane reads consecutive positions of one source,
    round 3   a3  b3  a7  b9  b7      or of a few if their shares meet in it

So a reader holds about one row group for each lane, however many sources there are. The lanes of a
source are spread evenly over the ranks, and move in each block. If a pass ends within a block, the
earlier cells get all its remaining packs. Where a stage ends, the unread positions of each lane go
back to the front of their source.

All this is integer arithmetic on the shares, so no earlier index has to be visited.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cached_property, lru_cache
from itertools import accumulate, cycle
from typing import NamedTuple

import numpy as np

from arrowpack.loading.mix.keys import random_below, stride
from arrowpack.loading.mix.source import MixSource
from arrowpack.util.arrays import Ints, offsets_of

Shares = Mapping[MixSource, Fraction]
"""Of tokens. They are above 0, add up to 1, and are sorted by name."""
_MIN_ROUNDS = 16


class Cursor:
    """Where a source is when a stage starts. A *draw* counts its packs through all passes."""

    def __init__(self, packs: int, drawn: int = 0, unread: Sequence[range] = ()) -> None:
        """`unread` has the positions that are left in this pass; by default, the last ones."""
        self._packs, self.drawn = packs, drawn
        self._unread = unread or [range(drawn % packs, packs)]
        self._firsts = list(accumulate(map(len, self._unread), initial=drawn))

    def position(self, draw: int) -> tuple[int, int]:
        """The pass and the position in it."""
        if draw >= self._firsts[-1]:
            return divmod(draw, self._packs)
        at = bisect_right(self._firsts, draw) - 1
        return draw // self._packs, self._unread[at][draw - self._firsts[at]]

    def after(self, drawn: int, left: Iterable[range]) -> Cursor:
        """The next stage's cursor, if these draws of the current pass are left."""
        return Cursor(self._packs, drawn, [one for draws in left for one in self._positions(draws)])

    def _positions(self, draws: range) -> Iterator[range]:
        draw = draws.start
        while draw < draws.stop:
            at = bisect_right(self._firsts, draw)
            stop = min([draws.stop, *self._firsts[at : at + 1]])
            _, first = self.position(draw)
            yield range(first, first + stop - draw)
            draw = stop


class _Band(NamedTuple):
    """The cells of a block in which a source is in one pass."""

    cells: range
    bases: list[int]
    """For each of its lanes: a cell's draw, less the source's earlier cells in that lane."""


class _Quota:
    """The cells of one source in a block: a range of `place * rounds + phase`."""

    def __init__(self, block: Block, slots: range, drawn: int, packs: int) -> None:
        self._size, self._drawn, self._packs = len(slots), drawn, packs
        self._width, self._cells, rounds = block.lanes, block.lanes * block.rounds, block.rounds
        self._places = places = range(slots.start // rounds, (slots.stop - 1) // rounds + 1)
        self._lanes = block.lane_at[places.start : places.stop]
        self._shared: dict[int, list[int]] = {}
        """For its first and last lane, which others may share: its cells before each round."""
        for place in {places[0], places[-1]}:
            own = place * rounds + block.phases
            is_own = (own >= slots.start) & (own < slots.stop)
            self._shared[place - places.start] = offsets_of(is_own.astype(np.int64)).tolist()
        self._bands = deque[_Band](maxlen=4)

    def draw(self, cell: int, place: int) -> int:
        at, before = place - self._places.start, cell // self._width
        if at in self._shared:
            before = self._shared[at][before]
        for band in self._bands:
            if cell in band.cells:
                return band.bases[at] + before
        self._bands.appendleft(band := self._band(cell))
        return band.bases[at] + before

    def left(self, cell: int) -> tuple[int, list[range]]:
        """The number of draws before this cell, and the draws of the current pass that are left."""
        band, taken = self._band(cell), self._taken(cell)
        drawn = self._drawn + int(taken.sum())
        starts, stops = band.bases + taken, band.bases + self._taken(band.cells.stop)
        later = range(int(stops[-1]), (drawn // self._packs + 1) * self._packs)
        return drawn, [*map(range, starts.tolist(), stops.tolist()), later]

    def _taken(self, cell: int) -> Ints:
        """For each of its lanes, its cells before this one."""
        taken: Ints = (cell - self._lanes + self._width - 1) // self._width
        for at, counts in self._shared.items():
            taken[at] = counts[taken[at]]
        return taken

    def _band(self, cell: int) -> _Band:
        def cell_after(count: int) -> int:
            if not 0 < count < self._size:
                return self._cells * (count > 0)
            return bisect_left(range(self._cells), count, key=lambda at: self._taken(at).sum())

        drawn = self._drawn + int(self._taken(cell).sum())
        first = drawn - drawn % self._packs - self._drawn
        cells = range(cell_after(first), cell_after(first + self._packs))
        before, after = self._taken(cells.start), self._taken(cells.stop)
        bases = self._drawn + max(first, 0) + offsets_of(after - before)[:-1] - before
        return _Band(cells, bases.tolist())


class Block:
    lanes: int
    rounds: int
    lane_at: Ints
    """The lane at each place. A source has adjacent places."""
    phases: Ints
    """For each round, the slot within a place. They are spread, so a shared lane alternates."""

    def __init__(self, stage: MixStage, number: int) -> None:
        self.lanes, self.rounds = lanes, rounds = stage.lanes, stage.rounds
        shift = (stage.key + number * _GOLDEN) % (1 << 32) * lanes >> 32
        places = (np.arange(lanes) * stride(lanes) + shift) % lanes
        self.lane_at, self.phases = np.argsort(places), np.arange(rounds) * stride(rounds) % rounds
        self._slots, self._phases = (places * rounds).tolist(), self.phases.tolist()
        before, after = stage.counts(number), stage.counts(number + 1)
        self._starts, self.quotas = list[int](), dict[MixSource, _Quota]()
        start = 0
        for source in (source for source in before if after[source] > before[source]):
            slots = range(start, start + after[source] - before[source])
            drawn = stage.cursors[source].drawn + before[source]
            self._starts.append(start)
            self.quotas[source], start = _Quota(self, slots, drawn, source.packs), slots.stop
        self._ordered = list(self.quotas.items())

    def draw(self, cell: int) -> tuple[MixSource, int]:
        round_, lane = divmod(cell, self.lanes)
        slot = self._slots[lane] + self._phases[round_]
        source, quota = self._ordered[bisect_right(self._starts, slot) - 1]
        return source, quota.draw(cell, slot // self.rounds)


_GOLDEN = 0x9E3779B9


class MixStage:
    """It doesn't know its end, so its packs can't depend on that."""

    def __init__(
        self, start: int, shares: Shares, cursors: Mapping[MixSource, Cursor], lanes: int, seed: int
    ) -> None:
        self.start, self.shares, self.cursors, self.lanes = start, shares, cursors, lanes
        self.key = random_below(1 << 32, seed, start)
        self._weights = {source: share / source.mean_tokens for source, share in shares.items()}
        total = sum(self._weights.values())
        # A lane reads a run in a block, unless that would use up every source.
        lasts = max(source.packs * total // (self._weights[source] * lanes) for source in shares)
        self.rounds = min(max(source.run for source in shares), max(lasts, _MIN_ROUNDS))
        self.cells = lanes * self.rounds

    @cached_property
    def _shares_of_rest(self) -> dict[MixSource, Fraction]:
        rests = reversed(list(accumulate(reversed(self._weights.values()))))
        return {source: weight / next(rests) for source, weight in self._weights.items()}

    def counts(self, blocks: int) -> dict[MixSource, int]:
        """The packs of each source in the first blocks. None falls as `blocks` grows."""
        counts, rest = {}, blocks * self.cells
        for source, share in self._shares_of_rest.items():
            counts[source] = rest * share.numerator // share.denominator
            rest -= counts[source]
        return counts

    def cursors_at(self, index: int) -> dict[MixSource, Cursor]:
        """Those of all sources, for a stage that starts at this index."""
        number, cell = divmod(index - self.start, self.cells)
        quotas, cursors = Block(self, number).quotas, dict(self.cursors)
        for source, count in self.counts(number).items():
            drawn = cursors[source].drawn + count
            left = [range(drawn, (drawn // source.packs + 1) * source.packs)]
            drawn, left = quotas[source].left(cell) if source in quotas else (drawn, left)
            cursors[source] = cursors[source].after(drawn, left)
        return cursors


class Schedule:
    """The stages, repeated for each epoch. Adjacent stages with the same shares are one."""

    def __init__(self, stages: Sequence[tuple[int, Shares]], lanes: int, seed: int) -> None:
        self._lanes, self._seed, self._later = lanes, seed, cycle(stages)
        cursors = {source: Cursor(source.packs) for _, shares in stages for source in shares}
        self._stages = [MixStage(0, stages[0][1], cursors, lanes, seed)]
        is_endless = all(shares == stages[0][1] for _, shares in stages)
        self._known = float("inf") if is_endless else 0
        self._block = lru_cache(4)(Block)

    def stages_before(self, stop: int) -> list[MixStage]:
        return self._stages[: self._find(stop - 1) + 1] if stop else []

    def drawn_before(self, stop: int) -> dict[MixSource, int]:
        cursors = self._stages[self._find(stop - 1)].cursors_at(stop)
        return {source: cursor.drawn for source, cursor in cursors.items()}

    def locate(self, index: int) -> tuple[Block, MixSource, int, int]:
        """The block and source of an index, and what `MixSource.pack_at` gives."""
        stage = self._stages[self._find(index)]
        number, cell = divmod(index - stage.start, stage.cells)
        block = self._block(stage, number)
        source, draw = block.draw(cell)
        return block, source, *source.pack_at(*stage.cursors[source].position(draw))

    def _find(self, index: int) -> int:
        while self._known <= index:
            (packs, shares), start, last = next(self._later), int(self._known), self._stages[-1]
            if shares != last.shares:
                cursors = last.cursors_at(start)
                self._stages.append(MixStage(start, shares, cursors, self._lanes, self._seed))
            self._known += packs
        return bisect_right(self._stages, index, key=lambda stage: stage.start) - 1
