"""One block of a mix: the source of each cell, and which of its packs the cell gets.

Packs are known by their numbers in `schedule.Unread`. The cells are sorted lane by lane, and each
source gets one range of that order.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from arrowpack.loading.mix.random_choices import stride
from arrowpack.loading.mix.source import MixSource
from arrowpack.util.arrays import Ints, offsets_of


class Block:
    """A grid of `rows` by `lanes` cells. `schedule.py` has a picture of one."""

    def __init__(
        self, lanes: int, rows: int, shift: int, numbers: Mapping[MixSource, range]
    ) -> None:
        """`numbers` has the packs that each source gives, one for each cell."""
        self.lanes = lanes
        self.rows = rows
        # Lanes and rows are sorted by a stride. So a source's lanes are spread evenly over the
        # ranks, and the sources of a shared lane take turns.
        lane_keys = (np.arange(lanes) * stride(lanes) + shift) % lanes
        self.row_keys: Ints = np.arange(rows) * stride(rows) % rows
        self.sorted_lanes: Ints = np.argsort(lane_keys)
        self._lane_keys: list[int] = lane_keys.tolist()
        self._row_keys: list[int] = self.row_keys.tolist()

        self._numbers = numbers
        self._sources = [source for source in numbers if numbers[source]]
        cell_counts = [len(numbers[source]) for source in self._sources]
        self._starts = list(accumulate(cell_counts, initial=0))
        self._cells = {
            source: _SourceCells(self, start, numbers[source], source.packs)
            for source, start in zip(self._sources, self._starts, strict=False)
        }

    def __getitem__(self, cell: int) -> tuple[MixSource, int]:
        """The source of a cell, and the number of its pack."""
        row, lane = divmod(cell, self.lanes)
        lane_key = self._lane_keys[lane]
        key = lane_key * self.rows + self._row_keys[row]
        source = self._sources[bisect_right(self._starts, key) - 1]
        return source, self._cells[source].number_at(cell, lane_key)

    def left_at(self, cell: int, source: MixSource) -> tuple[int, list[range]]:
        """How many packs a source has given before this cell, and the rest of its pass."""
        if source in self._cells:
            return self._cells[source].left_at(cell)
        given = self._numbers[source].start
        return given, [range(given, _end_of_pass(given, source.packs))]


class _PassCells(NamedTuple):
    """The cells of a block in which a source is in one pass."""

    cells: range
    bases: list[int]
    """For each of its lanes: a cell's pack number, less the source's earlier cells in that lane."""


class _SourceCells:
    """The cells of one source: from `start` on in the block's sorted order, one for each pack."""

    def __init__(self, block: Block, start: int, numbers: range, packs: int) -> None:
        self._numbers = numbers
        self._packs = packs
        self._width = block.lanes
        self._block_size = block.lanes * block.rows
        stop = start + len(numbers)
        self._first_key = start // block.rows
        last_key = (stop - 1) // block.rows
        self._lanes = block.sorted_lanes[self._first_key : last_key + 1]
        self._shared: dict[int, list[int]] = {}
        """For the first and last lane, which may be shared: the source's cells before each row."""
        for lane_key in {self._first_key, last_key}:
            keys = lane_key * block.rows + block.row_keys
            is_of_source = (keys >= start) & (keys < stop)
            before_row = offsets_of(is_of_source.astype(np.int64))
            self._shared[lane_key - self._first_key] = before_row.tolist()
        self._recent = deque[_PassCells](maxlen=4)

    def number_at(self, cell: int, lane_key: int) -> int:
        """The number of the pack in this cell."""
        lane = lane_key - self._first_key
        row = cell // self._width
        earlier = self._shared[lane][row] if lane in self._shared else row
        for pass_cells in self._recent:
            if cell in pass_cells.cells:
                return pass_cells.bases[lane] + earlier
        pass_cells = self._pass_at(cell)
        self._recent.appendleft(pass_cells)
        return pass_cells.bases[lane] + earlier

    def left_at(self, cell: int) -> tuple[int, list[range]]:
        pass_cells = self._pass_at(cell)
        earlier = self._cells_before(cell)
        given = self._numbers.start + int(earlier.sum())
        starts = pass_cells.bases + earlier
        stops = pass_cells.bases + self._cells_before(pass_cells.cells.stop)
        in_later_blocks = range(int(stops[-1]), _end_of_pass(given, self._packs))
        return given, [*map(range, starts.tolist(), stops.tolist()), in_later_blocks]

    def _cells_before(self, cell: int) -> Ints:
        """For each of the source's lanes, how many of the source's cells come before this one."""
        counts: Ints = (cell - self._lanes + self._width - 1) // self._width
        for lane, before_row in self._shared.items():
            counts[lane] = before_row[counts[lane]]
        return counts

    def _pass_at(self, cell: int) -> _PassCells:
        """The cells of the pass that the source is in at this cell."""
        given = self._numbers.start + int(self._cells_before(cell).sum())
        first = given - given % self._packs
        cells = range(self._cell_after(first), self._cell_after(first + self._packs))
        before = self._cells_before(cells.start)
        in_pass = self._cells_before(cells.stop) - before
        bases = max(first, self._numbers.start) + offsets_of(in_pass)[:-1] - before
        return _PassCells(cells, bases.tolist())

    def _cell_after(self, given: int) -> int:
        """The first cell before which the source has given this many packs."""
        if given <= self._numbers.start:
            return 0
        if given >= self._numbers.stop:
            return self._block_size
        count = given - self._numbers.start
        cells = range(self._block_size)
        return bisect_left(cells, count, key=lambda cell: self._cells_before(cell).sum())


def _end_of_pass(number: int, packs: int) -> int:
    return (number // packs + 1) * packs
