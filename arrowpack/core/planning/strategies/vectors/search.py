"""`tight` under several budgets: from the best greedy result, remove one pack after another.

The items of the removed pack go into a *pool*. The search visits the other packs in turn, and
exchanges up to two items of a pack for up to two of the pool, if that makes the pool lighter. An
item gets heavier while it waits there, so one that is hard to place pushes easier ones out.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from arrowpack.core.planning.items import Assignment
from arrowpack.core.planning.strategies.vectors.greedy import best_fit, best_pair, first_fit
from arrowpack.core.planning.strategies.vectors.items import Floats, Vectors
from arrowpack.util.arrays import Ints, offsets_of
from arrowpack.util.jit import inlined, kernel
from arrowpack.util.threads import allow_stop

_STEPS, _STEPS_PER_ITEM = 1 << 30, 1 << 17
"""Effort is counted in steps, never by the clock, so that a result repeats."""
_FEW = 10  # the items of a pack, or of the pool, that one visit looks at
_SUBSETS = 1 + _FEW * (_FEW + 1) // 2
_GROWTH = 0.1
_POWER = 4


class _LinkedPacks(NamedTuple):
    """The items of each pack are a linked list. The pool is the last pack."""

    sizes: Ints
    rooms: Ints
    firsts: Ints
    nexts: Ints
    pack_of: Ints
    base_weights: Floats
    weights: Floats


class _Subsets(NamedTuple):
    """Of up to two items, lightest first. A missing item is -1."""

    items: Ints
    sizes: Ints
    weights: Floats

    @classmethod
    def empty(cls, axes: int) -> _Subsets:
        shapes = (_SUBSETS, 2), (_SUBSETS, axes)
        return cls(np.zeros(shapes[0], np.int64), np.zeros(shapes[1], np.int64), np.zeros(_SUBSETS))


def tight(items: Vectors) -> Assignment:
    bound, best = items.lower_bound(), best_fit(items)
    for other in (partial(best_pair, power=_POWER), first_fit):
        if best.packs > bound:
            best = min(best, other(items), key=lambda found: len(found.offsets))
    count = best.packs
    if count == bound:
        return best
    packs = _linked(items, best, count)
    leaving, coming = (_Subsets.empty(len(items.capacities)) for _ in range(2))
    steps = min(_STEPS, _STEPS_PER_ITEM * len(items.sizes)) // (4 if items.quick else 1)
    pack_of, position = packs.pack_of.copy(), 0
    while count > bound and steps > 0:
        allow_stop()
        steps, position = _empty_last(packs, count - 1, leaving, coming, steps, position)
        if steps > 0:
            count, pack_of, steps = count - 1, packs.pack_of.copy(), steps - len(pack_of) // 4
    counts = np.bincount(pack_of)
    return Assignment(np.argsort(pack_of, kind="stable"), offsets_of(counts[counts > 0]))


def _linked(items: Vectors, start: Assignment, count: int) -> _LinkedPacks:
    """With the heaviest pack first."""
    weights = (items.sizes * items.weights(_POWER)).sum(axis=1)
    order, firsts = start.order, start.offsets[:-1]
    ranking = np.argsort(-np.add.reduceat(weights[order], firsts), kind="stable")
    rooms = items.capacities - np.add.reduceat(items.sizes[order], firsts)
    nexts, pack_of = np.empty_like(order), np.empty_like(order)
    nexts[order] = np.roll(order, -1)
    nexts[order[start.offsets[1:] - 1]] = -1
    pack_of[order] = np.repeat(np.argsort(ranking), np.diff(start.offsets))
    return _LinkedPacks(
        items.sizes, rooms[ranking], order[firsts][ranking], nexts, pack_of, weights, weights.copy()
    )


@kernel
def _empty_last(
    packs: _LinkedPacks, pool: int, leaving: _Subsets, coming: _Subsets, steps: int, pack: int
) -> tuple[int, int]:
    """Returns the steps that are left, 0 or less if it failed, and the pack to visit next."""
    rooms, offered, idle = packs.rooms, _subsets(packs, pool, coming), 0
    while packs.firsts[pool] >= 0 and steps > 0:
        pack = pack + 1 if pack + 1 < pool else 0
        best_out, best_in, best_gain = -1, -1, 1e-12
        outs = _subsets(packs, pack, leaving)
        steps -= 4 * outs
        for out in range(outs):
            for new in range(offered - 1, 0, -1):
                gain = coming.weights[new] - leaving.weights[out]
                if gain <= best_gain:
                    break
                steps -= 1
                fits = True
                for axis in range(rooms.shape[1]):
                    fits &= coming.sizes[new, axis] - leaving.sizes[out, axis] <= rooms[pack, axis]
                if fits:
                    best_out, best_in, best_gain = out, new, gain
        idle += 1
        if best_in >= 0:
            for which in range(2):
                _move(packs, leaving.items[best_out, which], pool)
                _move(packs, coming.items[best_in, which], pack)
        elif idle >= pool:
            item = packs.firsts[pool]
            while item >= 0:
                packs.weights[item] += _GROWTH * packs.base_weights[item]
                item = packs.nexts[item]
        else:
            continue
        offered, idle = _subsets(packs, pool, coming), 0
        steps -= 4 * offered
    return steps, pack


@kernel
def _subsets(packs: _LinkedPacks, pack: int, found: _Subsets) -> int:
    """Those of the pack's first few items, with the empty one. Returns their number."""
    count, one, seen = 1, packs.firsts[pack], 0
    found.items[0, 0] = found.items[0, 1] = -1
    while one >= 0 and seen < _FEW:
        other = packs.firsts[pack]
        for _ in range(seen + 1):
            _insert(packs, found, count, one, other if other != one else -1)
            count, other = count + 1, packs.nexts[other]
        one, seen = packs.nexts[one], seen + 1
    for row in range(1, count):
        one, other = found.items[row, 0], found.items[row, 1]
        for axis in range(packs.sizes.shape[1]):
            second = packs.sizes[other, axis] if other >= 0 else 0
            found.sizes[row, axis] = packs.sizes[one, axis] + second
    return count


@inlined
def _insert(packs: _LinkedPacks, found: _Subsets, at: int, one: int, other: int) -> None:
    weight = packs.weights[one] + (packs.weights[other] if other >= 0 else 0.0)
    while at > 1 and found.weights[at - 1] > weight:
        found.weights[at] = found.weights[at - 1]
        found.items[at, 0], found.items[at, 1] = found.items[at - 1, 0], found.items[at - 1, 1]
        at -= 1
    found.weights[at], found.items[at, 0], found.items[at, 1] = weight, one, other


@kernel
def _move(packs: _LinkedPacks, item: int, to: int) -> None:
    """To the end of that pack's list, so that a long list gets its turn at being seen."""
    if item < 0:
        return
    _, rooms, firsts, nexts, pack_of, _, _ = packs
    pack = pack_of[item]
    if firsts[pack] == item:
        firsts[pack] = nexts[item]
    else:
        before = firsts[pack]
        while nexts[before] != item:
            before = nexts[before]
        nexts[before] = nexts[item]
    if firsts[to] < 0:
        firsts[to] = item
    else:
        last = firsts[to]
        while nexts[last] >= 0:
            last = nexts[last]
        nexts[last] = item
    nexts[item], pack_of[item] = -1, to
    for axis in range(rooms.shape[1]):
        rooms[pack, axis] += packs.sizes[item, axis]
        rooms[to, axis] -= packs.sizes[item, axis]
