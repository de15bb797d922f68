"""Input order: a new pack starts when the next item doesn't fit."""

import numpy as np

from arrowpack.core.planning.items import Assignment, Items, piece_count
from arrowpack.util.arrays import Ints
from arrowpack.util.jit import kernel


def sequential(items: Items) -> Assignment:
    offsets = np.empty(len(items.sizes) + 1, np.int64)
    packs = _place(items.sizes, items.capacity, items.max_pieces, items.piece_counts, offsets)
    return Assignment(np.arange(len(items.sizes)), offsets[: packs + 1].copy())


@kernel
def _place(sizes: Ints, capacity: int, max_pieces: int, piece_counts: Ints, offsets: Ints) -> int:
    packs = room = free_pieces = 0
    for item in range(len(sizes)):
        pieces = piece_count(piece_counts, item)
        if sizes[item] > room or pieces > free_pieces:
            offsets[packs] = item
            packs += 1
            room, free_pieces = capacity, max_pieces
        room -= sizes[item]
        free_pieces -= pieces
    offsets[packs] = len(sizes)
    return packs
