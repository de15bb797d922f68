"""What a strategy is given and what it returns, with the two sorts that most of them need."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from arrowpack.jit import Ints, inlined, kernel

ONE_EACH: Ints = np.empty(0, np.int64)


class Items(NamedTuple):
    """Things to place whole. Each size is from 1 to `capacity`; each weight from 1 to `slots`."""

    sizes: Ints
    capacity: int
    slots: int
    """The most pieces that a pack may hold."""
    weights: Ints = ONE_EACH
    """How many pieces each item is made of."""

    def longest_first(self) -> tuple[Ints, Items]:
        """The stable order by falling size, and the items in that order."""
        longest = int(self.sizes.max(initial=0))
        if longest > 32 * len(self.sizes):  # too few items to be worth a table of all sizes
            order = np.argsort(-self.sizes, kind="stable")
            sizes = self.sizes[order]
        else:
            order, sizes = np.empty_like(self.sizes), np.empty_like(self.sizes)
            _counting_sort(self.sizes, np.zeros(longest + 1, np.int64), order, sizes)
        weights = self.weights[order] if len(self.weights) else ONE_EACH
        return order, Items(sizes, self.capacity, self.slots, weights)


class Assignment(NamedTuple):
    """Pack `p` holds the items `order[offsets[p]:offsets[p + 1]]`."""

    order: Ints
    offsets: Ints

    @classmethod
    def collect(cls, items: Ints, pack_of: Ints, packs: int) -> Assignment:
        """From the pack of each of `items`. Within a pack they keep their order."""
        order, offsets = np.empty_like(items), np.zeros(packs + 2, np.int64)
        _collect(items, pack_of, order, offsets)
        return cls(order, offsets[:-1])


@inlined
def weight_of(weights: Ints, item: int) -> int:
    return weights[item] if len(weights) else 1


@kernel
def _counting_sort(sizes: Ints, cursors: Ints, order: Ints, sorted_sizes: Ints) -> None:
    for item in range(len(sizes)):
        cursors[sizes[item]] += 1
    start = 0
    for size in range(len(cursors) - 1, -1, -1):
        stop = start + cursors[size]
        cursors[size] = start
        for place in range(start, stop):
            sorted_sizes[place] = size
        start = stop
    for item in range(len(sizes)):
        order[cursors[sizes[item]]] = item
        cursors[sizes[item]] += 1


@kernel
def _collect(items: Ints, pack_of: Ints, order: Ints, offsets: Ints) -> None:
    # offsets[p + 1] is pack p's cursor: it starts at the pack's start and ends at its stop.
    for i in range(len(items)):
        offsets[pack_of[i] + 2] += 1
    for pack in range(2, len(offsets)):
        offsets[pack] += offsets[pack - 1]
    for i in range(len(items)):
        order[offsets[pack_of[i] + 1]] = items[i]
        offsets[pack_of[i] + 1] += 1
