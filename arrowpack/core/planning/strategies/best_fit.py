"""Best-fit decreasing: each item goes to the open pack with the least room that fits it."""

import numpy as np

from arrowpack.core.planning.items import ONE_PIECE_EACH, SLOT_BITS, Assignment, Items, SortedItems
from arrowpack.core.planning.strategies.segment_tree import (
    add,
    contains,
    empty_tree,
    remove,
    smallest_from,
)
from arrowpack.util.arrays import Ints
from arrowpack.util.jit import kernel, unsigned


def best_fit(items: Items) -> Assignment:
    return best_fit_sorted(items, items.by_size())


def best_fit_sorted(items: Items, by_size: SortedItems) -> Assignment:
    piece_counts = items.piece_counts[by_size.order] if len(items.piece_counts) else ONE_PIECE_EACH
    return Assignment.from_slots(
        by_size, *_find_slots(*by_size[1:], items.capacity, items.max_pieces, piece_counts)
    )


def count_best_fit(sizes: Ints, counts: Ints, capacity: int, max_pieces: int) -> int:
    """The number of packs for this histogram."""
    return len(_find_slots(sizes, counts, capacity, max_pieces, ONE_PIECE_EACH)[1])


def _find_slots(
    sizes: Ints, counts: Ints, capacity: int, max_pieces: int, piece_counts: Ints
) -> tuple[Ints, Ints]:
    # These are read only where they were written, so untouched pages cost no memory.
    first, last = np.empty((2, capacity), np.int64)
    slots, behind, taken, held = np.empty((4, counts.sum()), np.int64)
    queues = empty_tree(capacity), first, last, behind
    packs = _place(sizes, counts, capacity, max_pieces, piece_counts, *queues, held, taken, slots)
    return slots, taken[:packs]


@kernel
def _place(
    sizes: Ints,
    counts: Ints,
    capacity: int,
    max_pieces: int,
    piece_counts: Ints,
    rooms: Ints,  # the set of rooms that open packs have
    first: Ints,  # for each room, a queue of its packs in the order they came to it
    last: Ints,
    behind: Ints,  # for each pack, the next in its queue
    held: Ints,  # its pieces, if items have piece counts
    taken: Ints,  # its items
    slots: Ints,
) -> int:
    item = packs = 0
    for size_index in range(len(sizes)):
        size, stop = sizes[size_index], item + counts[size_index]
        while item < stop:
            room = smallest_from(rooms, size)
            if room < 0:
                pack, room, count, pieces = packs, capacity, 0, 0
                packs += 1
            else:
                pack = first[unsigned(room)]
                count = taken[unsigned(pack)]
                pieces = held[pack] if len(piece_counts) else count
                if pack == last[unsigned(room)]:
                    remove(rooms, room)
                else:
                    first[unsigned(room)] = behind[unsigned(pack)]

            # While this size fits, the pack that just took it is still the best fit for it.
            while item < stop and size <= room:
                pieces += piece_counts[item] if len(piece_counts) else 1
                if pieces > max_pieces:
                    break
                slots[unsigned(item)] = pack << SLOT_BITS | count
                room -= size
                count += 1
                item += 1
            taken[unsigned(pack)] = count

            if room >= sizes[-1] and pieces < max_pieces:  # else nothing more will fit
                if len(piece_counts):
                    held[pack] = pieces
                if contains(rooms, room):
                    behind[unsigned(last[unsigned(room)])] = pack
                else:
                    add(rooms, room)
                    first[unsigned(room)] = pack
                last[unsigned(room)] = pack
    return packs
