"""The order of a `PackedDataset` that has a dict of shares, or `tokens`.

It says which source each index comes from, and which of that source's packs. `Mix` replaces it for
new runs. It stays because saved loader states refer to it, so it must never change.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial

import numpy as np
from numpy.typing import NDArray

from arrowpack.loading.order import Order, lane_places
from arrowpack.loading.row_groups import RowGroups
from arrowpack.util.arrays import Ints, ranges


def quotas_of(
    sources: Sequence[RowGroups], shares: Sequence[float], tokens: int | None
) -> list[int]:
    """How many packs each source gives. Without `tokens`, none gives a pack twice."""
    exact = [Fraction(str(share)) for share in shares]  # so that 0.7 and 0.3 equal 7 and 3
    # For each source, the tokens of the whole mix at which that source runs out.
    runs_out = [
        source.tokens * sum(exact) / share for source, share in zip(sources, exact, strict=True)
    ]
    total = min(runs_out) if tokens is None else tokens
    return [
        math.ceil(source.packs * total / end) for source, end in zip(sources, runs_out, strict=True)
    ]


class _Timeline:
    """The packs that one source gives in an epoch, pass after pass."""

    def __init__(self, groups: RowGroups, quota: int, order: Callable[[int], Order]) -> None:
        self.quota = quota
        self.packs = groups.packs
        self.order = order
        self._tokens_per_pass = int(groups.rows @ groups.fills)
        self._tokens = self._tokens_before(quota)

    def times(self, start: int, stop: int) -> NDArray[np.float64]:
        """For each of these packs, the share of the source's tokens that come before its middle."""
        passes, indices = np.divmod(np.arange(start, stop), self.packs)
        fills = np.empty_like(indices)
        for pass_ in np.unique(passes).tolist():
            in_pass = passes == pass_
            fills[in_pass] = self.order(pass_).fills(indices[in_pass])
        ends = self._tokens_before(start) + fills.cumsum()
        middles: NDArray[np.float64] = ends - fills / 2
        return middles / self._tokens

    def _tokens_before(self, count: int) -> int:
        passes, index = divmod(count, self.packs)
        return passes * self._tokens_per_pass + self.order(passes).tokens_before(index)


class ShareOrder:
    """The packs of all sources, merged by their times. So each keeps its share of the tokens."""

    def __init__(
        self,
        sources: Sequence[RowGroups],
        quotas: Sequence[int],
        lanes: int,
        order: Callable[[int, int], Order],
    ) -> None:
        """`order(source, pass_)` gives the order of a source in a pass."""
        self._timelines = [
            _Timeline(groups, quotas[number], partial(order, number))
            for number, groups in enumerate(sources)
        ]
        self._lanes = lanes
        self._last_counts = (0,) * len(sources)

    def locate(self, start: int, stop: int) -> tuple[Ints, Ints, Ints]:
        """For each of these indices: its source, the pass, and its index in that pass's order."""
        sources, counts = self._between(start, stop)
        packs = np.array([timeline.packs for timeline in self._timelines])
        passes, source_indices = np.divmod(counts, packs[sources])
        for source, pass_ in set(zip(sources.tolist(), passes.tolist(), strict=True)):
            in_pass = np.flatnonzero((sources == source) & (passes == pass_))
            source_indices[in_pass] = _keep_lanes(
                start + in_pass, source_indices[in_pass], self._lanes
            )
        return sources, passes, source_indices

    def _between(self, start: int, stop: int) -> tuple[Ints, Ints]:
        """The source of each of these indices, and how many earlier indices have that source."""
        firsts, ends = np.array([self._counts(start), self._counts(stop)])
        found = zip(self._timelines, firsts.tolist(), ends.tolist(), strict=True)
        times = np.concatenate([timeline.times(first, end) for timeline, first, end in found])
        merged = np.argsort(times, kind="stable")
        sources = np.repeat(np.arange(len(firsts)), ends - firsts)
        return sources[merged], ranges(firsts, ends - firsts)[merged]

    def _counts(self, index: int) -> list[int]:
        """How many packs each source gives before this index, in logarithmic time."""
        last = self._last_counts
        source_count = len(self._timelines)
        counts = list(last) if sum(last) <= index else [0] * source_count

        def after(source: int, step: int) -> tuple[float, int]:
            """The time of the source's pack that is `step` packs further on, and the source."""
            timeline = self._timelines[source]
            stop = counts[source] + step
            if stop > timeline.quota:
                return math.inf, source
            return timeline.times(stop - 1, stop)[0], source

        while left := index - sum(counts):
            # If there is room for a step of every source, the step that ends first surely fits.
            step = max(left // (2 * source_count), 1)
            steps = sorted(after(source, step) for source in range(source_count))
            while left > source_count * (step - 1):
                source = steps[0][1]
                counts[source] += step
                left -= step
                heapq.heapreplace(steps, after(source, step))
        self._last_counts = tuple(counts)
        return counts


def _keep_lanes(indices: Ints, source_indices: Ints, lanes: int) -> Ints:
    """The indices within a source, in an order that gives each rank the same few lanes.

    Otherwise the gaps that other sources leave would make every rank read every lane.
    """
    places = lane_places(lanes)
    if lanes % 3 == 0:  # so that the lanes of one of 3, 6 or 12 ranks are adjacent too
        places = places + lanes * (np.arange(lanes) % 3)
    source_places = places[source_indices % lanes]
    by_lane = np.argsort(source_places, kind="stable")
    chosen = np.empty_like(source_places)
    chosen[np.argsort(places[indices % lanes], kind="stable")] = source_places[by_lane]
    # Each lane is still read from start to end.
    matched = np.empty_like(source_indices)
    matched[np.argsort(chosen, kind="stable")] = source_indices[by_lane]
    return matched
