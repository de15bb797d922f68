"""Lowering the largest cost of a pack, by exchanging up to two items with up to two of another.

When no exchange helps the costliest pack, some random ones that don't raise the largest cost make
new room, and the search goes on. The random numbers are fixed, so the result always repeats.
"""

import numpy as np
from numpy.typing import NDArray

from arrowpack.util.arrays import Ints
from arrowpack.util.jit import inlined, kernel

Floats = NDArray[np.float64]

_STEPS, _STEPS_PER_ITEM = 1 << 22, 1 << 8
_DONE, _GOOD = 1 + 1e-4, 1 + 3e-3  # of the lower bound. Within the second, nothing random is tried
_MAX_ROUNDS_WITHOUT_GAIN, _RANDOM_PER_ROUND = 60, 24
_MAX_ITEMS_FOR_PAIRS = 16  # a pack with more items has enough choices of single ones
_MAX_CHOICES = 256
_NONE = -1
_COST, _SIZE, _PIECES = 0, 1, 2
_RANDOM: Ints = np.arange(1, 4094) ** 3 % 1_000_003 * 2_654_435_761 % 1_000_000_007


def even_out(
    pack_of: Ints, packs: int, sizes: Ints, pieces: Ints, costs: Floats, limits: tuple[int, int]
) -> None:
    """Changes `pack_of` in place. No pack becomes empty, or goes over a limit of size or pieces."""
    loads = np.stack([costs, sizes, pieces], axis=1, dtype=np.float64)
    columns = [np.bincount(pack_of, column, packs) for column in loads.T]
    totals = np.stack(columns, axis=1, dtype=np.float64)
    bound = max(costs.max(), costs.sum() / packs)
    lists = np.full(packs, _NONE), np.empty_like(pack_of)
    choices = np.empty((2, _MAX_CHOICES, 2), np.int64), np.empty((2, _MAX_CHOICES, 3))
    work = _STEPS + _STEPS_PER_ITEM * len(pack_of)
    _search(
        pack_of, loads, totals, np.array([0.0, *limits]), bound, work, _RANDOM, *lists, *choices
    )


@kernel
def _search(
    pack_of: Ints,
    loads: Floats,  # the cost, size and pieces of each item
    totals: Floats,  # and of each pack
    limits: Floats,
    bound: float,
    work: int,
    random: Ints,
    heads: Ints,  # each pack is a linked list of items
    following: Ints,
    choices: Ints,  # for each of two packs, the sets of items that it could give
    sums: Floats,  # and their loads
) -> None:
    for item in range(len(pack_of)):
        following[item], heads[pack_of[item]] = heads[pack_of[item]], item
    packs, use_pairs, record = len(heads), False, np.inf
    rounds = random_left = draws = 0
    while work > 0:
        first = second = 0  # the costliest pack, and the cheapest
        for pack in range(packs):
            first = pack if totals[pack, _COST] > totals[first, _COST] else first
            second = pack if totals[pack, _COST] < totals[second, _COST] else second
        largest, work = totals[first, _COST], work - packs
        if largest <= bound * _DONE:
            return
        if largest < record:
            record, rounds = largest, 0
        if random_left:
            draws += 2
            first, second = random[draws % len(random)] % packs, random[draws // 3 % len(random)]

        ours = _list_choices(heads[first], following, loads, use_pairs, choices[0], sums[0])
        given = taken = other = 0
        for step in range(1 if random_left else packs):
            other = (second + step) % packs
            theirs = _list_choices(heads[other], following, loads, use_pairs, choices[1], sums[1])
            work -= ours * theirs
            best = 0.0
            for i in range(1, ours if other != first else 0):
                for j in range(theirs):
                    moved = sums[0, i, _COST] - sums[1, j, _COST]
                    gain = largest - max(totals[first, _COST] - moved, totals[other, _COST] + moved)
                    if gain > largest * 1e-9 and _fits(sums, i, j, totals, first, other, limits):
                        score = random[(draws + 31 * i + j) % len(random)] if random_left else gain
                        if score > best:
                            best, given, taken = score, i, j
            if given or work <= 0:
                break
        for side in range(2 if given else 0):
            _move(choices[0, given, side], other, pack_of, loads, totals, heads, following)
            _move(choices[1, taken, side], first, pack_of, loads, totals, heads, following)

        if random_left:
            random_left -= 1
        elif given or not use_pairs:
            use_pairs = not given
        elif largest <= bound * _GOOD or rounds == _MAX_ROUNDS_WITHOUT_GAIN:
            return
        else:
            rounds, random_left = rounds + 1, _RANDOM_PER_ROUND


@inlined
def _fits(
    sums: Floats, i: int, j: int, totals: Floats, first: int, other: int, limits: Floats
) -> bool:
    size, pieces = sums[0, i, _SIZE] - sums[1, j, _SIZE], sums[0, i, _PIECES] - sums[1, j, _PIECES]
    return bool(
        max(totals[first, _SIZE] - size, totals[other, _SIZE] + size) <= limits[_SIZE]
        and 0 < totals[first, _PIECES] - pieces <= limits[_PIECES]
        and totals[other, _PIECES] + pieces <= limits[_PIECES]
    )


@kernel
def _list_choices(
    item: int, following: Ints, loads: Floats, use_pairs: bool, choices: Ints, sums: Floats
) -> int:
    """No item, then each item of a pack, then each pair. Returns how many choices there are."""
    choices[0, 0] = choices[0, 1] = _NONE
    sums[0, _COST] = sums[0, _SIZE] = sums[0, _PIECES] = 0
    count = 1
    while item != _NONE and count < len(choices):
        choices[count, 0], choices[count, 1] = item, _NONE
        for column in range(3):
            sums[count, column] = loads[item, column]
        item, count = following[item], count + 1
    singles = count if use_pairs and count <= _MAX_ITEMS_FOR_PAIRS + 1 else 0
    for i in range(1, singles):
        for j in range(1, i):
            choices[count, 0], choices[count, 1] = choices[i, 0], choices[j, 0]
            for column in range(3):
                sums[count, column] = sums[i, column] + sums[j, column]
            count += 1
    return count


@inlined
def _move(
    item: int, to: int, pack_of: Ints, loads: Floats, totals: Floats, heads: Ints, following: Ints
) -> None:
    if item != _NONE:
        origin = pack_of[item]
        if heads[origin] == item:
            heads[origin] = following[item]
        else:
            before = heads[origin]
            while following[before] != item:
                before = following[before]
            following[before] = following[item]
        following[item], heads[to], pack_of[item] = heads[to], item, to
        for column in range(3):
            totals[origin, column] -= loads[item, column]
            totals[to, column] += loads[item, column]
