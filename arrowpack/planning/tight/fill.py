"""Exact fill: take the longest item left, fill the rest of its pack exactly, and repeat.

Long items are preferred for the filling, since short ones are what makes later packs come out even.
"""

import numpy as np

from arrowpack.intrinsics import lowest_bit
from arrowpack.jit import Ints, kernel, unsigned
from arrowpack.planning.tight.patterns import Patterns


def fill(
    sizes: Ints, counts: Ints, capacity: int, slots: int, work: int, evenly: bool = False
) -> tuple[Patterns, int]:
    """Patterns for as many of the items as `work` steps allow, and the steps that were taken.

    `evenly` prefers the most plentiful items instead. That does better where there are no short
    ones to save, since it uses up all sizes at the same pace.
    """
    kinds, widths, times = np.empty((3, min(int(counts.sum()), 1 << 22) + capacity), np.int64)
    reached, open_ = np.zeros((2, (capacity >> 6) + 2), np.int64)
    via, depth = np.empty((2, capacity + 1), np.int64)
    # The first kind that fits each room, so that longer ones needn't be passed one by one.
    fitting = np.searchsorted(-sizes, -np.arange(capacity + 1))
    task = sizes, counts.copy(), capacity, slots, work, evenly
    patterns, used, spent = _fill(*task, fitting, reached, open_, via, depth, kinds, widths, times)
    return Patterns(kinds[:used].copy(), widths[:patterns].copy(), times[:patterns].copy()), spent


@kernel
def _fill(
    sizes: Ints,
    left: Ints,
    capacity: int,
    slots: int,
    work: int,
    evenly: bool,
    fitting: Ints,
    reached: Ints,
    open_: Ints,
    via: Ints,
    depth: Ints,
    kinds: Ints,
    widths: Ints,
    times: Ints,
) -> tuple[int, int, int]:
    patterns = used = spent = longest = 0
    while spent < work and used + capacity <= len(kinds):
        while longest < len(sizes) and left[longest] == 0:
            longest += 1
        if longest == len(sizes):
            break
        left[longest] -= 1
        room = capacity - sizes[longest] if slots > 1 else 0
        total, steps = _find_pair(sizes, left, room, slots - 1, evenly, fitting, via)
        if total < room:
            total, more = _find_subset(
                sizes, left, room, slots - 1, work - spent, fitting, reached, open_, via, depth
            )
            steps += more
        spent += steps
        left[longest] += 1
        if total < 0:
            break

        # The sum is taken apart shortest item first, so the pattern is written from its end.
        width, rest = 1, total
        while rest:
            rest -= sizes[via[rest]]
            width += 1
        kinds[used] = longest
        for slot in range(used + width - 1, used, -1):
            kinds[slot] = via[total]
            total -= sizes[via[total]]

        repeats, copies = left[longest], 0
        for slot in range(used, used + width):
            copies = copies + 1 if slot > used and kinds[slot] == kinds[slot - 1] else 1
            repeats = min(repeats, left[kinds[slot]] // copies)
        if evenly:
            repeats = (repeats + 7) // 8
        for slot in range(used, used + width):
            left[kinds[slot]] -= repeats
        widths[patterns], times[patterns] = width, repeats
        patterns += 1
        used += width
    return patterns, used, spent


@kernel
def _find_pair(
    sizes: Ints, left: Ints, room: int, slots: int, evenly: bool, fitting: Ints, via: Ints
) -> tuple[int, int]:
    """Fill `room` with one item or two. Where sizes are many, that is much the quickest way."""
    single = fitting[room]
    if single < len(sizes) and sizes[single] == room and left[single]:
        via[room] = single
        return room, 1
    middle = fitting[room // 2]
    most = steps = 0
    for short in range(middle, len(sizes) if slots > 1 else 0):
        steps += 2
        long = fitting[room - sizes[short]]
        if left[short] and sizes[long] + sizes[short] == room and left[long] > (long == short):
            # Ties are broken by a hash, which spreads the choices over the whole range.
            plenty = (left[short] + left[long]) << 16 | (short * 40503 + room * 30011) & 0xFFFF
            if plenty > most:
                most, via[room], via[sizes[long]] = plenty, short, long
            if not evenly:
                break
    return room if most else 0, steps + 1


@kernel
def _find_subset(
    sizes: Ints,
    left: Ints,
    room: int,
    slots: int,
    work: int,
    fitting: Ints,
    reached: Ints,  # a bit for each sum of items
    open_: Ints,  # those sums that have a slot left for another
    via: Ints,  # for each sum, the kind of its last item
    depth: Ints,  # and the number of its items
) -> tuple[int, int]:
    """The greatest sum up to `room`, by subset sum over bitsets; -1 if `work` doesn't reach."""
    words = (room >> 6) + 1
    for word in range(words):
        reached[word] = open_[word] = 0
    reached[0] = open_[0] = 1
    best = depth[0] = 0
    steps = words + len(sizes) - fitting[room]
    for kind in range(fitting[room], len(sizes)):
        size = sizes[kind]
        whole, part = size >> 6, unsigned(size & 63)
        for _ in range(min(left[kind], slots)):
            found = 0
            # From the top down, so that sums found in this pass don't take the item again.
            for word in range(words - 1, whole - 1, -1):
                shifted = unsigned(open_[unsigned(word - whole)]) << part
                if part and word > whole:
                    shifted |= unsigned(open_[unsigned(word - whole - 1)]) >> (unsigned(64) - part)
                new = np.int64(shifted) & ~reached[unsigned(word)]
                reached[unsigned(word)] |= new
                while new:
                    total = (word << 6) + lowest_bit(new)
                    if total <= room:
                        via[total], depth[total] = kind, depth[total - size] + 1
                        open_[word] |= (new & -new) * (depth[total] < slots)
                        best = max(best, total)
                        found += 1
                    new &= new - 1
            steps += words - whole + 2 * found
            if best == room:
                return best, steps
            if steps > work:
                return -1, steps
            if not found:
                break
    return best, steps
