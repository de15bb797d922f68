"""First fit: each item goes to the earliest opened pack with room for it."""

import numpy as np

from arrowpack.core.planning.items import SLOT_BITS, Assignment, Items, SortedItems, piece_count
from arrowpack.util.arrays import Ints
from arrowpack.util.jit import kernel


def first_fit_decreasing(items: Items) -> Assignment:
    return first_fit(items, items.by_size())


def first_fit(items: Items, by_size: SortedItems) -> Assignment:
    """Place the items in the order of `by_size`."""
    leaves = 1 << max(len(by_size.order) - 1, 0).bit_length()
    tree = np.zeros(2 * leaves, np.int64)
    held, taken, slots = np.zeros((3, len(by_size.order)), np.int64)
    packs = _place(
        *by_size, items.capacity, items.max_pieces, items.piece_counts, tree, held, taken, slots
    )
    return Assignment.from_slots(by_size, slots, taken[:packs])


@kernel
def _place(
    order: Ints,
    sizes: Ints,
    counts: Ints,
    capacity: int,
    max_pieces: int,
    piece_counts: Ints,
    tree: Ints,
    held: Ints,  # for each pack, its pieces
    taken: Ints,  # and its items
    slots: Ints,
) -> int:
    # A segment tree over packs: a node holds the least fill below it. Packs not yet opened have a
    # fill of 0, so the search opens the next one by itself.
    leaves = len(tree) // 2
    item = packs = 0
    for size_index in range(len(sizes)):
        size, stop = sizes[size_index], item + counts[size_index]
        while item < stop:
            node = 1
            while node < leaves:
                node = 2 * node + (tree[2 * node] + size > capacity)
            pack, fill = node - leaves, tree[node]
            packs = max(packs, pack + 1)

            # While this size fits, no earlier pack has gained room for it.
            while item < stop and fill + size <= capacity:
                held[pack] += piece_count(piece_counts, order[item])
                if held[pack] > max_pieces:
                    break
                slots[item] = pack << SLOT_BITS | taken[pack]
                taken[pack] += 1
                fill += size
                item += 1

            tree[node] = fill if held[pack] < max_pieces else capacity
            while node > 1:
                node //= 2
                tree[node] = min(tree[2 * node], tree[2 * node + 1])
    return packs
