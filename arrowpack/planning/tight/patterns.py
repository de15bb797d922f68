"""Packs described by kinds alone, and dealing real items out to them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from arrowpack.jit import Ints, kernel, offsets_of, ranges, unsigned
from arrowpack.planning.items import Sorted


class Patterns(NamedTuple):
    """`times[p]` packs each hold the next `widths[p]` of `kinds`."""

    kinds: Ints
    widths: Ints
    times: Ints

    @classmethod
    def of(cls, patterns: Sequence[Sequence[int]], times: Sequence[int]) -> Patterns:
        kinds = [kind for pattern in patterns for kind in pattern]
        return cls(*(np.array(part, np.int64) for part in (kinds, list(map(len, patterns)), times)))

    def then(self, others: Patterns) -> Patterns:
        return Patterns(*map(np.concatenate, zip(self, others, strict=True)))

    @property
    def packs(self) -> int:
        return int(self.times.sum())

    def leave(self, counts: Ints) -> Ints:
        """What is left of `counts` once these packs are made."""
        left = counts.copy()
        np.subtract.at(left, self.kinds, np.repeat(self.times, self.widths))
        return left


NO_PATTERNS = Patterns.of([], [])


def deal(patterns: Patterns, queue: Sorted) -> tuple[Ints, Ints, Sorted]:
    """The items of the packs in order, the number in each pack, and the items left over."""
    left, cursors = patterns.leave(queue.counts), offsets_of(queue.counts)[:-1]
    order = np.empty(len(queue.order) - left.sum(), np.int64)
    _deal(*patterns, queue.order, cursors, order)
    rest = Sorted(queue.order[ranges(cursors, left)], queue.sizes[left > 0], left[left > 0])
    return order, np.repeat(patterns.widths, patterns.times), rest


@kernel
def _deal(kinds: Ints, widths: Ints, times: Ints, items: Ints, cursors: Ints, order: Ints) -> None:
    first = place = 0
    for pattern in range(len(widths)):
        width = widths[pattern]
        for slot in range(width):
            source = cursors[kinds[first + slot]]
            cursors[kinds[first + slot]] += times[pattern]
            for pack in range(times[pattern]):
                order[unsigned(place + pack * width + slot)] = items[unsigned(source + pack)]
        first += width
        place += width * times[pattern]
