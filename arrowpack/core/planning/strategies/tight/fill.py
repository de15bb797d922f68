"""Exact fill: take the longest item left, fill the rest of its pack exactly, and repeat.

Long items are preferred for the filling, since short ones are needed to fill later packs exactly.
"""

import numpy as np

from arrowpack.core.planning.strategies.tight.patterns import Patterns
from arrowpack.util.arrays import Ints
from arrowpack.util.jit import kernel, lowest_bit, unsigned


def fill(
    sizes: Ints, counts: Ints, capacity: int, max_pieces: int, work: int, evenly: bool = False
) -> tuple[Patterns, int]:
    """Patterns for as many of the items as `work` steps allow, and the steps that were taken.

    `evenly` prefers the most frequent sizes instead. That does better where there are no short
    ones to save, since it uses up all sizes at the same pace.
    """
    size_indices, widths, times = np.empty(
        (3, min(int(counts.sum()), 1 << 22) + capacity), np.int64
    )
    reached, open_ = np.zeros((2, (capacity >> 6) + 2), np.int64)
    via, depth = np.empty((2, capacity + 1), np.int64)
    # For each room, the first size index that fits, so that longer sizes can be skipped.
    fitting = np.searchsorted(-sizes, -np.arange(capacity + 1))
    task = sizes, counts.copy(), capacity, max_pieces, work, evenly
    patterns, used, spent = _fill(
        *task, fitting, reached, open_, via, depth, size_indices, widths, times
    )
    return Patterns(
        size_indices[:used].copy(), widths[:patterns].copy(), times[:patterns].copy()
    ), spent


@kernel
def _fill(
    sizes: Ints,
    left: Ints,
    capacity: int,
    max_pieces: int,
    work: int,
    evenly: bool,
    fitting: Ints,
    reached: Ints,
    open_: Ints,
    via: Ints,
    depth: Ints,
    size_indices: Ints,
    widths: Ints,
    times: Ints,
) -> tuple[int, int, int]:
    patterns = used = spent = longest = 0
    while spent < work and used + capacity <= len(size_indices):
        while longest < len(sizes) and left[longest] == 0:
            longest += 1
        if longest == len(sizes):
            break
        left[longest] -= 1
        room = capacity - sizes[longest] if max_pieces > 1 else 0
        total, steps = _find_pair(sizes, left, room, max_pieces - 1, evenly, fitting, via)
        if total < room:
            total, more = _find_subset(
                sizes, left, room, max_pieces - 1, work - spent, fitting, reached, open_, via, depth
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
        size_indices[used] = longest
        for slot in range(used + width - 1, used, -1):
            size_indices[slot] = via[total]
            total -= sizes[via[total]]

        repeats, copies = left[longest], 0
        for slot in range(used, used + width):
            copies = (
                copies + 1 if slot > used and size_indices[slot] == size_indices[slot - 1] else 1
            )
            repeats = min(repeats, left[size_indices[slot]] // copies)
        if evenly:
            repeats = (repeats + 7) // 8
        for slot in range(used, used + width):
            left[size_indices[slot]] -= repeats
        widths[patterns], times[patterns] = width, repeats
        patterns += 1
        used += width
    return patterns, used, spent


@kernel
def _find_pair(
    sizes: Ints, left: Ints, room: int, max_pieces: int, evenly: bool, fitting: Ints, via: Ints
) -> tuple[int, int]:
    """Fill `room` with one item or two. With many sizes, this is much faster than subset sum."""
    single = fitting[room]
    if single < len(sizes) and sizes[single] == room and left[single]:
        via[room] = single
        return room, 1
    middle = fitting[room // 2]
    most = steps = 0
    for short in range(middle, len(sizes) if max_pieces > 1 else 0):
        steps += 2
        long = fitting[room - sizes[short]]
        if left[short] and sizes[long] + sizes[short] == room and left[long] > (long == short):
            # Ties are broken by a hash, which spreads the choices over the whole range.
            score = (left[short] + left[long]) << 16 | (short * 40503 + room * 30011) & 0xFFFF
            if score > most:
                most, via[room], via[sizes[long]] = score, short, long
            if not evenly:
                break
    return room if most else 0, steps + 1


@kernel
def _find_subset(
    sizes: Ints,
    left: Ints,
    room: int,
    max_pieces: int,
    work: int,
    fitting: Ints,
    reached: Ints,  # a bit for each sum of items
    open_: Ints,  # those sums that have a slot left for another
    via: Ints,  # for each sum, the size index of its last item
    depth: Ints,  # and the number of its items
) -> tuple[int, int]:
    """The greatest sum up to `room`, by subset sum over bitsets; -1 if `work` runs out."""
    words = (room >> 6) + 1
    for word in range(words):
        reached[word] = open_[word] = 0
    reached[0] = open_[0] = 1
    best = depth[0] = 0
    steps = words + len(sizes) - fitting[room]
    for size_index in range(fitting[room], len(sizes)):
        size = sizes[size_index]
        whole, part = size >> 6, unsigned(size & 63)
        for _ in range(min(left[size_index], max_pieces)):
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
                        via[total], depth[total] = size_index, depth[total - size] + 1
                        open_[word] |= (new & -new) * (depth[total] < max_pieces)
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
