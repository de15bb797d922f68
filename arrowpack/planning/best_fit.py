"""Best-fit decreasing: each item goes to the open pack with the least room that fits it."""

import numpy as np

from arrowpack.jit import Ints, kernel, unsigned
from arrowpack.planning.items import ONE_EACH, SEAT_BITS, Assignment, Items, Sorted
from arrowpack.planning.segment_tree import add, contains, empty_tree, least_from, remove


def best_fit(items: Items) -> Assignment:
    return best_fit_sorted(items, items.by_size())


def best_fit_sorted(items: Items, queue: Sorted) -> Assignment:
    weights = items.weights[queue.order] if len(items.weights) else ONE_EACH
    return Assignment.seated(queue, *_seats(*queue[1:], items.capacity, items.slots, weights))


def count_best_fit(sizes: Ints, counts: Ints, capacity: int, slots: int) -> int:
    """The number of packs for this histogram."""
    return len(_seats(sizes, counts, capacity, slots, ONE_EACH)[1])


def _seats(
    sizes: Ints, counts: Ints, capacity: int, slots: int, weights: Ints
) -> tuple[Ints, Ints]:
    # Scratch that is read only where it was written, so untouched pages cost nothing.
    first, last = np.empty((2, capacity), np.int64)
    seats, behind, taken, held = np.empty((4, counts.sum()), np.int64)
    queues = empty_tree(capacity), first, last, behind
    packs = _place(sizes, counts, capacity, slots, weights, *queues, held, taken, seats)
    return seats, taken[:packs]


@kernel
def _place(
    sizes: Ints,
    counts: Ints,
    capacity: int,
    slots: int,
    weights: Ints,
    rooms: Ints,  # the set of rooms that open packs have
    first: Ints,  # for each room, a queue of its packs in the order they came to it
    last: Ints,
    behind: Ints,  # for each pack, the next in its queue
    held: Ints,  # its pieces, if items have weights
    taken: Ints,  # its items
    seats: Ints,
) -> int:
    item = packs = 0
    for kind in range(len(sizes)):
        size, stop = sizes[kind], item + counts[kind]
        while item < stop:
            room = least_from(rooms, size)
            if room < 0:
                pack, room, count, pieces = packs, capacity, 0, 0
                packs += 1
            else:
                pack = first[unsigned(room)]
                count = taken[unsigned(pack)]
                pieces = held[pack] if len(weights) else count
                if pack == last[unsigned(room)]:
                    remove(rooms, room)
                else:
                    first[unsigned(room)] = behind[unsigned(pack)]

            # While this size fits, the pack that just took it is still the best fit for it.
            while item < stop and size <= room:
                pieces += weights[item] if len(weights) else 1
                if pieces > slots:
                    break
                seats[unsigned(item)] = pack << SEAT_BITS | count
                room -= size
                count += 1
                item += 1
            taken[unsigned(pack)] = count

            if room >= sizes[-1] and pieces < slots:  # else nothing more will fit
                if len(weights):
                    held[pack] = pieces
                if contains(rooms, room):
                    behind[unsigned(last[unsigned(room)])] = pack
                else:
                    add(rooms, room)
                    first[unsigned(room)] = pack
                last[unsigned(room)] = pack
    return packs
