"""What a strategy is given and what it returns."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrowpack.util.arrays import Ints
from arrowpack.util.jit import inlined, kernel, unsigned

ONE_PIECE_EACH: Ints = np.empty(0, np.int64)
SLOT_BITS = 24
"""An item's *slot* is `pack << SLOT_BITS | index`, where `index` counts the items before it."""


class Items(NamedTuple):
    """Things to place whole. Sizes are from 1 to `capacity`; piece counts, to `max_pieces`."""

    sizes: Ints
    capacity: int
    max_pieces: int
    """The most pieces that a pack may hold."""
    piece_counts: Ints = ONE_PIECE_EACH
    """How many pieces each item is made of."""
    multiple_of: int = 1
    costs: NDArray[np.float64] | None = None
    """These two are for `balanced`. The costs default to the sizes."""
    quick: bool = False
    """For `tight`: this is one of many plans, so it gets less effort."""

    def take(self, which: Ints) -> Items:
        piece_counts = self.piece_counts[which] if len(self.piece_counts) else ONE_PIECE_EACH
        costs = None if self.costs is None else self.costs[which]
        return self._replace(sizes=self.sizes[which], piece_counts=piece_counts, costs=costs)

    def by_size(self) -> SortedItems:
        """Longest first, and equal ones in their order."""
        longest = int(self.sizes.max(initial=0))
        if longest > 32 * len(self.sizes):  # too few items to be worth a table of all sizes
            sizes, counts = np.unique(-self.sizes, return_counts=True)
            return SortedItems(np.argsort(-self.sizes, kind="stable"), -sizes, counts)
        order = np.empty_like(self.sizes)
        cursors, sizes, counts = np.zeros((3, longest + 1), np.int64)
        distinct = _counting_sort(self.sizes, cursors, order, sizes, counts)
        return SortedItems(order, sizes[:distinct], counts[:distinct])


class SortedItems(NamedTuple):
    """The items `order`: first `counts[0]` of size `sizes[0]`, and so on."""

    order: Ints
    sizes: Ints
    counts: Ints


class Assignment(NamedTuple):
    """Pack `p` holds the items `order[offsets[p]:offsets[p + 1]]`."""

    order: Ints
    offsets: Ints
    by_size: SortedItems | None = None
    """Set if the strategy sorted the items. The lower bound reuses the histogram."""
    bound: int = 0
    """A lower bound on the number of packs, if the strategy proved one."""

    @property
    def packs(self) -> int:
        return len(self.offsets) - 1

    @classmethod
    def from_slots(cls, by_size: SortedItems, slots: Ints, counts: Ints) -> Assignment:
        """From the slot of each item of `by_size`, and the number of items in each pack."""
        order, offsets = np.empty_like(by_size.order), np.empty(len(counts) + 1, np.int64)
        _order_by_slot(by_size.order, slots, counts, order, offsets)
        return cls(order, offsets, by_size)


@inlined
def piece_count(piece_counts: Ints, item: int) -> int:
    return piece_counts[item] if len(piece_counts) else 1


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
def _order_by_slot(items: Ints, slots: Ints, counts: Ints, order: Ints, offsets: Ints) -> None:
    total = offsets[0] = 0
    for pack in range(len(counts)):
        total += counts[pack]
        offsets[pack + 1] = total
    for i in range(len(items)):
        pack, index = slots[i] >> SLOT_BITS, slots[i] & (1 << SLOT_BITS) - 1
        order[unsigned(offsets[unsigned(pack)] + index)] = items[i]
