"""First fit: each item goes to the earliest opened pack with room for it."""

import numpy as np

from arrowpack.jit import Ints, kernel
from arrowpack.planning.items import Assignment, Items, weight_of


def first_fit_decreasing(items: Items) -> Assignment:
    return first_fit(*items.longest_first())


def first_fit(order: Ints, items: Items) -> Assignment:
    """Place `items` as they come. `order` holds the number that each goes by."""
    leaves = 1 << max(len(order) - 1, 0).bit_length()
    pack_of, held = np.empty_like(order), np.zeros(len(order), np.int64)
    packs = _place(*items, np.zeros(2 * leaves, np.int64), held, pack_of)
    return Assignment.collect(order, pack_of, packs)


@kernel
def _place(
    sizes: Ints, capacity: int, slots: int, weights: Ints, tree: Ints, held: Ints, pack_of: Ints
) -> int:
    # A segment tree over packs: a node holds the least fill below it. Packs not yet opened have a
    # fill of 0, so the search opens the next one by itself.
    leaves = len(tree) // 2
    item = packs = 0
    while item < len(sizes):
        size = sizes[item]
        node = 1
        while node < leaves:
            node = 2 * node + (tree[2 * node] + size > capacity)
        pack, fill = node - leaves, tree[node]
        packs = max(packs, pack + 1)

        # While this size fits, no earlier pack has gained room for it.
        while item < len(sizes) and sizes[item] == size and fill + size <= capacity:
            held[pack] += weight_of(weights, item)
            if held[pack] > slots:
                break
            pack_of[item] = pack
            fill += size
            item += 1

        tree[node] = fill if held[pack] < slots else capacity
        while node > 1:
            node //= 2
            tree[node] = min(tree[2 * node], tree[2 * node + 1])
    return packs
