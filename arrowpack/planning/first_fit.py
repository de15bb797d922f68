"""First fit: each item goes to the earliest opened pack with room for it."""

import numpy as np

from arrowpack.jit import Ints, kernel
from arrowpack.planning.items import SEAT_BITS, Assignment, Items, Sorted, weight_of


def first_fit_decreasing(items: Items) -> Assignment:
    return first_fit(items, items.by_size())


def first_fit(items: Items, queue: Sorted) -> Assignment:
    """Place the items in the order of `queue`."""
    leaves = 1 << max(len(queue.order) - 1, 0).bit_length()
    tree = np.zeros(2 * leaves, np.int64)
    held, taken, seats = np.zeros((3, len(queue.order)), np.int64)
    packs = _place(*queue, items.capacity, items.slots, items.weights, tree, held, taken, seats)
    return Assignment.seated(queue, seats, taken[:packs])


@kernel
def _place(
    order: Ints,
    sizes: Ints,
    counts: Ints,
    capacity: int,
    slots: int,
    weights: Ints,
    tree: Ints,
    held: Ints,  # for each pack, its pieces
    taken: Ints,  # and its items
    seats: Ints,
) -> int:
    # A segment tree over packs: a node holds the least fill below it. Packs not yet opened have a
    # fill of 0, so the search opens the next one by itself.
    leaves = len(tree) // 2
    item = packs = 0
    for kind in range(len(sizes)):
        size, stop = sizes[kind], item + counts[kind]
        while item < stop:
            node = 1
            while node < leaves:
                node = 2 * node + (tree[2 * node] + size > capacity)
            pack, fill = node - leaves, tree[node]
            packs = max(packs, pack + 1)

            # While this size fits, no earlier pack has gained room for it.
            while item < stop and fill + size <= capacity:
                held[pack] += weight_of(weights, order[item])
                if held[pack] > slots:
                    break
                seats[item] = pack << SEAT_BITS | taken[pack]
                taken[pack] += 1
                fill += size
                item += 1

            tree[node] = fill if held[pack] < slots else capacity
            while node > 1:
                node //= 2
                tree[node] = min(tree[2 * node], tree[2 * node + 1])
    return packs
