"""Packs described by size indices alone, and assigning real items to them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from arrowpack.core.planning.items import SortedItems
from arrowpack.util.arrays import Ints, offsets_of, ranges
from arrowpack.util.jit import kernel, unsigned


class Patterns(NamedTuple):
    """`times[p]` packs each hold the next `widths[p]` of `size_indices`."""

    size_indices: Ints
    widths: Ints
    times: Ints

    @classmethod
    def of(cls, patterns: Sequence[Sequence[int]], times: Sequence[int]) -> Patterns:
        size_indices = [size_index for pattern in patterns for size_index in pattern]
        return cls(
            *(np.array(part, np.int64) for part in (size_indices, list(map(len, patterns)), times))
        )

    def followed_by(self, others: Patterns) -> Patterns:
        return Patterns(*map(np.concatenate, zip(self, others, strict=True)))

    @property
    def packs(self) -> int:
        return int(self.times.sum())

    def remaining(self, counts: Ints) -> Ints:
        """What is left of `counts` once these packs are made."""
        left = counts.copy()
        np.subtract.at(left, self.size_indices, np.repeat(self.times, self.widths))
        return left


NO_PATTERNS = Patterns.of([], [])


def assign_items(patterns: Patterns, by_size: SortedItems) -> tuple[Ints, Ints, SortedItems]:
    """The items of the packs in order, the number in each pack, and the items left over."""
    left, cursors = patterns.remaining(by_size.counts), offsets_of(by_size.counts)[:-1]
    order = np.empty(len(by_size.order) - left.sum(), np.int64)
    _assign_items(*patterns, by_size.order, cursors, order)
    rest = SortedItems(
        by_size.order[ranges(cursors, left)], by_size.sizes[left > 0], left[left > 0]
    )
    return order, np.repeat(patterns.widths, patterns.times), rest


@kernel
def _assign_items(
    size_indices: Ints, widths: Ints, times: Ints, items: Ints, cursors: Ints, order: Ints
) -> None:
    first = place = 0
    for pattern in range(len(widths)):
        width = widths[pattern]
        for slot in range(width):
            source = cursors[size_indices[first + slot]]
            cursors[size_indices[first + slot]] += times[pattern]
            for pack in range(times[pattern]):
                order[unsigned(place + pack * width + slot)] = items[unsigned(source + pack)]
        first += width
        place += width * times[pattern]
