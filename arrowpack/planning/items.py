"""What a strategy is given and what it returns, with the two sorts that most of them need."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from arrowpack.jit import Ints, inlined, kernel, unsigned

ONE_EACH: Ints = np.empty(0, np.int64)
SEAT_BITS = 24
"""An item's *seat* is `pack << SEAT_BITS | place`, where `place` counts the items before it."""


class Items(NamedTuple):
    """Things to place whole. Each size is from 1 to `capacity`; each weight from 1 to `slots`."""

    sizes: Ints
    capacity: int
    slots: int
    """The most pieces that a pack may hold."""
    weights: Ints = ONE_EACH
    """How many pieces each item is made of."""

    def take(self, which: Ints) -> Items:
        weights = self.weights[which] if len(self.weights) else ONE_EACH
        return self._replace(sizes=self.sizes[which], weights=weights)

    def by_size(self) -> Sorted:
        """Longest first, and equal ones in their order."""
        longest = int(self.sizes.max(initial=0))
        if longest > 32 * len(self.sizes):  # too few items to be worth a table of all sizes
            sizes, counts = np.unique(-self.sizes, return_counts=True)
            return Sorted(np.argsort(-self.sizes, kind="stable"), -sizes, counts)
        order = np.empty_like(self.sizes)
        cursors, sizes, counts = np.zeros((3, longest + 1), np.int64)
        distinct = _counting_sort(self.sizes, cursors, order, sizes, counts)
        return Sorted(order, sizes[:distinct], counts[:distinct])


class Sorted(NamedTuple):
    """The items `order`: first `counts[0]` of size `sizes[0]`, and so on."""

    order: Ints
    sizes: Ints
    counts: Ints


class Assignment(NamedTuple):
    """Pack `p` holds the items `order[offsets[p]:offsets[p + 1]]`."""

    order: Ints
    offsets: Ints
    queue: Sorted | None = None
    """If the strategy sorted the items, since the bounds need their histogram too."""
    floor: int = 0
    """A floor on the number of packs, if the strategy proved one."""

    @classmethod
    def seated(cls, queue: Sorted, seats: Ints, counts: Ints) -> Assignment:
        """From the seat of each item of `queue`, and the number of items in each pack."""
        order, offsets = np.empty_like(queue.order), np.empty(len(counts) + 1, np.int64)
        _seat(queue.order, seats, counts, order, offsets)
        return cls(order, offsets, queue)


@inlined
def weight_of(weights: Ints, item: int) -> int:
    return weights[item] if len(weights) else 1


@kernel
def _counting_sort(given: Ints, cursors: Ints, order: Ints, sizes: Ints, counts: Ints) -> int:
    for item in range(len(given)):
        cursors[unsigned(given[item])] += 1
    distinct = start = 0
    for size in range(len(cursors) - 1, 0, -1):
        count = cursors[size]
        sizes[distinct], counts[distinct] = size, count
        distinct += count > 0
        cursors[size] = start
        start += count
    for item in range(len(given)):
        place = cursors[unsigned(given[item])]
        cursors[unsigned(given[item])] = place + 1
        order[unsigned(place)] = item
    return distinct


@kernel
def _seat(items: Ints, seats: Ints, counts: Ints, order: Ints, offsets: Ints) -> None:
    total = offsets[0] = 0
    for pack in range(len(counts)):
        total += counts[pack]
        offsets[pack + 1] = total
    for i in range(len(items)):
        pack, place = seats[i] >> SEAT_BITS, seats[i] & (1 << SEAT_BITS) - 1
        order[unsigned(offsets[unsigned(pack)] + place)] = items[i]
