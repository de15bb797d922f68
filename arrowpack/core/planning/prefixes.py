"""`Prefixes`: how the rows' starts coincide, which is all that a plan of tree packs needs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from arrowpack.util.arrays import Ints
from arrowpack.util.jit import kernel


class Prefixes(NamedTuple):
    """The rows in *tree order*, in which all rows with the same prefix are adjacent.

        row   tokens       rank   common
        0     S S Q a b    0      0
        2     S S Q c d    1      3
        1     S S R e      2      2

    Two rows then have as many tokens in common as the least entry of `common` between them. Many
    orders are tree orders, and no plan depends on which of them this is.
    """

    ranks: Ints
    """The place of each row in the order."""
    common: Ints
    """For each place, the tokens that its row has in common with the row at the place before."""
    limits: Ints
    """The most tokens that each row may take from another: those before it trains anything."""

    @classmethod
    def unshared(cls, count: int) -> Prefixes:
        return cls(np.arange(count), np.zeros(count, np.int64), np.zeros(count, np.int64))

    def in_common(self, rows: Ints, lengths: Ints) -> Ints:
        """What each of these rows has in common with the one before, within its `lengths`."""
        ranks = self.ranks[rows]
        low = np.minimum(ranks[:-1], ranks[1:])
        high = np.maximum(ranks[:-1], ranks[1:])
        common = np.zeros(len(rows), np.int64)
        common[1:] = np.minimum(lengths[:-1], lengths[1:])
        common[1:] = np.minimum(common[1:], _range_minima(self.common, low + 1, high + 1))
        return common

    def limits_of(self, rows: Ints, lengths: Ints) -> Ints:
        """`limits`, for rows that are cut to `lengths`. Each stores at least its last token."""
        limits: Ints = np.minimum(self.limits[rows], np.maximum(lengths - 1, 0))
        return limits

    def shared(self, rows: Ints, lengths: Ints, offsets: Ints) -> Ints:
        """What each row takes from the one before, if `offsets` cut these rows into packs."""
        shared = np.minimum(self.in_common(rows, lengths), self.limits_of(rows, lengths))
        shared[offsets[:-1]] = 0
        return shared

    def in_order(self, rows: Ints, lengths: Ints) -> tuple[Ints, Ints]:
        """The tree order of these rows when they are cut to `lengths`, and `in_common` in it."""
        # A cut row is a prefix of several whole rows, and goes before all of them.
        places = self.ranks[rows]
        _move_to_first_with_prefix(self.common, places, lengths, nearest_lower(self.common))
        order = np.argsort(places * (lengths.max(initial=0) + 1) + lengths)
        return order, self.in_common(rows[order], lengths[order])

    def most_shared(self) -> int:
        """The tokens that would be shared if one pack held all rows."""
        limits = np.empty_like(self.limits)
        limits[self.ranks] = self.limits
        return int(np.minimum(self.common, limits).sum())


@kernel
def nearest_lower(values: Ints) -> Ints:
    """For each place, the nearest one before it that has a lower value, or -1."""
    nearest = np.empty_like(values)
    for place in range(len(values)):
        found = place - 1
        while found >= 0 and values[found] >= values[place]:
            found = nearest[found]
        nearest[place] = found
    return nearest


@kernel
def _move_to_first_with_prefix(common: Ints, places: Ints, lengths: Ints, earlier: Ints) -> None:
    """Lower each place to the first one whose row starts with the same `lengths` tokens."""
    for row in range(len(places)):
        while places[row] > 0 and common[places[row]] >= lengths[row]:
            places[row] = max(earlier[places[row]], 0)


def _range_minima(values: Ints, starts: Ints, stops: Ints) -> Ints:
    """`values[start:stop].min()` for each range, or 0 if it is empty.

    Two overlapping spans, whose length is a power of two, cover any range.
    """
    minima = np.zeros(len(starts), np.int64)
    left = np.flatnonzero(stops > starts)
    span = 1  # values[i] is the minimum of this many values from i on
    while len(left):
        is_covered = stops[left] - starts[left] < 2 * span
        done, left = left[is_covered], left[~is_covered]
        minima[done] = np.minimum(values[starts[done]], values[stops[done] - span])
        values = np.minimum(values[:-span], values[span:])
        span *= 2
    return minima
