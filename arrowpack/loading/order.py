"""The order of one folder's packs in one pass: shuffled, but cheap to read from start to end.

The row groups are shuffled, joined, and cut into equally long lanes. Index `i` is the next pack of
lane `i % lanes`, and each row group is shuffled within itself:

    lane 0   [ group 7 ][ group 2 ][ gro      indices 0, 3, 6, ...
    lane 1   up 5 ][ group 0 ][ group 8       indices 1, 4, 7, ...
    lane 2    ][ group 3 ][ group 1 ]         indices 2, 5, 8, ...

So a reader holds one row group per lane. A rank that takes every nth index needs only every nth
lane, if n divides the number of lanes.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from arrowpack.util.arrays import Ints, offsets_of

Seed = tuple[int, ...] | None

_LANES = (192, 96, 48, 24, 8)
_BYTES_IN_LANES = 208 << 20


def lane_count(bytes_per_lane: float) -> int:
    """The most lanes whose row groups fit the memory budget, or else the fewest lanes."""
    for lanes in _LANES:
        if lanes * bytes_per_lane <= _BYTES_IN_LANES:
            return lanes
    return _LANES[-1]


@cache
def lane_places(lanes: int) -> Ints:
    """The place of each lane in the joined row groups.

    Lanes are sorted by their reversed bits. The lanes of one rank are then adjacent, and share the
    row groups at their ends. Adjacent indices are far apart, even if there are few row groups.
    """
    ordered = sorted(range(lanes), key=lambda lane: f"{lane:08b}"[::-1])
    return np.argsort(ordered)


class Order:
    """The order of one pass, from the rows and the mean pack length of each row group."""

    def __init__(self, group_rows: Ints, group_fills: Ints, lanes: int, seed: Seed) -> None:
        """Without a seed, the order is the stored one, and `lanes` must be 1."""
        self._rows = group_rows
        self._lanes = lanes
        self._seed = seed
        self._groups = np.arange(len(group_rows))
        if seed is not None:
            self._groups = permutation(len(group_rows), *seed, 0)
        self._group_starts = offsets_of(group_rows[self._groups])
        self._fills = group_fills
        self._token_starts = offsets_of((group_rows * group_fills)[self._groups])
        places = lane_places(lanes)
        sizes = np.empty(lanes, np.int64)
        sizes[places] = (self._group_starts[-1] - np.arange(lanes) + lanes - 1) // lanes
        self._lane_starts = offsets_of(sizes)[places]

    def locate(self, indices: Ints) -> tuple[Ints, Ints]:
        """The row group of each index, and its position in that group's shuffled order."""
        joined = self._lane_starts[indices % self._lanes] + indices // self._lanes
        places = np.searchsorted(self._group_starts, joined, "right") - 1
        return self._groups[places], joined - self._group_starts[places]

    def fills(self, indices: Ints) -> Ints:
        """The tokens of each of these packs, as the mean of its row group."""
        groups, _ = self.locate(indices)
        return self._fills[groups]

    def tokens_before(self, index: int) -> int:
        """The sum of the `fills` of all earlier indices."""
        taken = (index - np.arange(self._lanes) + self._lanes - 1) // self._lanes
        joined = np.stack([self._lane_starts, self._lane_starts + taken])
        places = np.searchsorted(self._group_starts[:-1], joined, "right") - 1
        within = (joined - self._group_starts[places]) * self._fills[self._groups[places]]
        starts, stops = self._token_starts[places] + within
        return int((stops - starts).sum())

    def rows(self, group: int) -> Ints:
        """The row at each position of this group's shuffled order."""
        count = int(self._rows[group])
        if self._seed is None:
            return np.arange(count)
        return permutation(count, *self._seed, group + 1)


def permutation(count: int, *seed: int) -> Ints:
    # NumPy keeps the raw stream the same in every version, but not `Generator.permutation`.
    return np.argsort(np.random.PCG64(seed).random_raw(count), kind="stable")
