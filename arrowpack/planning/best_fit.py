"""Best-fit decreasing: each item goes to the open pack with the least room that fits it."""

import numpy as np

from arrowpack.jit import Ints, kernel
from arrowpack.planning.items import Assignment, Items, weight_of
from arrowpack.planning.segment_tree import add, contains, empty_tree, least_from, remove


def best_fit(items: Items) -> Assignment:
    order, items = items.longest_first()
    pack_of = np.empty_like(order)
    # Scratch that is read only where it was written, so untouched pages cost nothing.
    queues = np.empty((items.capacity, 2), np.int64)
    state = np.empty((len(order), 2), np.int64)
    packs = _place(*items, empty_tree(items.capacity), queues, state, pack_of)
    return Assignment.collect(order, pack_of, packs)


_FIRST, _LAST = 0, 1  # of the packs that have some room, in the order they came to it
_BEHIND, _HELD = 0, 1  # of a pack: the next in its queue, and the number of its pieces


@kernel
def _place(
    sizes: Ints,
    capacity: int,
    slots: int,
    weights: Ints,
    rooms: Ints,
    queues: Ints,
    state: Ints,
    pack_of: Ints,
) -> int:
    item = packs = 0
    while item < len(sizes):
        size = sizes[item]
        room = least_from(rooms, size)
        if room < 0:
            pack, room, held = packs, capacity, 0
            packs += 1
        else:
            pack = queues[room, _FIRST]
            held = state[pack, _HELD]
            if pack == queues[room, _LAST]:
                remove(rooms, room)
            else:
                queues[room, _FIRST] = state[pack, _BEHIND]

        # While this size fits, the pack that just took it is still the best fit for it.
        while item < len(sizes) and sizes[item] == size and size <= room:
            held += weight_of(weights, item)
            if held > slots:
                break
            pack_of[item] = pack
            room -= size
            item += 1

        if room > 0 and held < slots:
            state[pack, _HELD] = held
            if contains(rooms, room):
                state[queues[room, _LAST], _BEHIND] = pack
            else:
                add(rooms, room)
                queues[room, _FIRST] = pack
            queues[room, _LAST] = pack
    return packs
