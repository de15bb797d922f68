"""Which source each index of a mix comes from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from arrowpack.loading.order import lane_places
from arrowpack.report import Report
from arrowpack.util.arrays import Ints


def quotas_of(reports: Sequence[Report], shares: Sequence[float], tokens: int | None) -> list[int]:
    """How many packs each source gives. Without `tokens`, none gives a pack twice."""
    exact = [Fraction(str(share)) for share in shares]  # so that 0.7 and 0.3 equal 7 and 3
    runs_out = [
        report.tokens_out * sum(exact) / share for report, share in zip(reports, exact, strict=True)
    ]
    total = min(runs_out) if tokens is None else tokens
    return [
        math.ceil(report.packs * total / end) for report, end in zip(reports, runs_out, strict=True)
    ]


def schedule(quotas: Sequence[int], start: int, stop: int) -> tuple[Ints, Ints]:
    """The source of each of these indices, and how many earlier indices have that source.

    The first source takes evenly spaced indices. The second takes evenly spaced ones of those that
    are left, and so on.
    """
    sources, counts = np.empty((2, stop - start), np.int64)
    left, total = np.arange(stop - start), sum(quotas)
    for source, quota in enumerate(quotas):
        before, remainder = divmod(start * quota + total // 2, total)  # too large for int64
        taken = (remainder + np.arange(len(left) + 1) * quota) // total
        is_ours = taken[1:] > taken[:-1]
        sources[left[is_ours]], counts[left[is_ours]] = source, before + taken[:-1][is_ours]
        left, start, total = left[~is_ours], start - before, total - quota
    return sources, counts


def keep_lanes(indices: Ints, own_indices: Ints, lanes: int) -> Ints:
    """A source's own indices, in an order that gives each rank the same few lanes.

    Otherwise the gaps that other sources leave would make every rank read every lane.
    """
    places, matched = lane_places(lanes), np.empty_like(own_indices)
    if lanes % 3 == 0:  # so that the lanes of one of 3, 6 or 12 ranks are adjacent too
        places = places + lanes * (np.arange(lanes) % 3)
    own_places = places[own_indices % lanes]
    by_lane = np.argsort(own_places, kind="stable")
    chosen = np.empty_like(own_places)
    chosen[np.argsort(places[indices % lanes], kind="stable")] = own_places[by_lane]
    # Each lane is still read from start to end.
    matched[np.argsort(chosen, kind="stable")] = own_indices[by_lane]
    return matched
