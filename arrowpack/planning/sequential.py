"""Input order: a new pack starts when the next item doesn't fit."""

import numpy as np

from arrowpack.jit import Ints, kernel
from arrowpack.planning.items import Assignment, Items, weight_of


def sequential(items: Items) -> Assignment:
    offsets = np.empty(len(items.sizes) + 1, np.int64)
    packs = _place(*items, offsets)
    return Assignment(np.arange(len(items.sizes)), offsets[: packs + 1].copy())


@kernel
def _place(sizes: Ints, capacity: int, slots: int, weights: Ints, offsets: Ints) -> int:
    packs = room = free_slots = 0
    for item in range(len(sizes)):
        weight = weight_of(weights, item)
        if sizes[item] > room or weight > free_slots:
            offsets[packs] = item
            packs += 1
            room, free_slots = capacity, slots
        room -= sizes[item]
        free_slots -= weight
    offsets[packs] = len(sizes)
    return packs
