"""Rules that fill one pack at a time under several budgets."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from arrowpack.core.planning.items import Assignment
from arrowpack.core.planning.strategies.vectors.items import Floats, Vectors
from arrowpack.core.planning.strategies.vectors.tree import (
    Query,
    Tree,
    best_point,
    build,
    score,
    take_one,
)
from arrowpack.options import NO_LIMIT
from arrowpack.util.arrays import Ints
from arrowpack.util.jit import inlined, kernel

_PATIENCE = 256  # which only a search under many budgets reaches
_TRIALS = 256
_STRIDE = 1_000_003  # a prime, so that steps of this size visit every point


class _Rule(NamedTuple):
    """How the next item is chosen."""

    weights: Floats
    follows_room: bool = False
    """Multiply the weights by the room that is left."""
    trials: int = 0
    """How many items are tried together with the best item that fits after them."""


def best_fit(items: Vectors) -> Assignment:
    """Add the item whose sizes have the largest dot product with the room that is left."""
    return _greedy(items, _Rule(items.weights(1) / items.capacities, follows_room=True))


def first_fit(items: Vectors) -> Assignment:
    """Add the largest item that fits, which gives the packs of first-fit decreasing."""
    return _greedy(items, _Rule(items.weights(0)))


def best_pair(items: Vectors, power: int) -> Assignment:
    """Add the item that, with the best item that fits after it, leaves the least room."""
    return _greedy(items, _Rule(items.weights(power), trials=_TRIALS))


def _greedy(items: Vectors, rule: _Rule) -> Assignment:
    tree, by_point, cursors = build(items.sizes)
    places, offsets = np.empty_like(by_point), np.zeros(len(by_point) + 1, np.int64)
    query = Query.empty(rule.weights, _PATIENCE if rule.follows_room else NO_LIMIT)
    pattern = np.empty_like(places)
    packs = _fill(tree, items.capacities, rule, query, pattern, cursors, places, offsets)
    return Assignment(by_point[places], offsets[: packs + 1].copy())


@kernel
def _fill(
    tree: Tree,
    capacities: Ints,
    rule: _Rule,
    query: Query,
    pattern: Ints,  # the points of the pack
    cursors: Ints,  # for each point, the place of its next item
    places: Ints,
    offsets: Ints,
) -> int:
    room, placed, packs = query.room, 0, 0
    while placed < len(places):
        # A pack starts like the one before it, for as long as those items last: a search would
        # choose them again.
        count, known = 0, offsets[packs] - offsets[max(packs - 1, 0)]
        for axis in range(len(room)):
            room[axis] = capacities[axis]
        while True:
            if count < known and tree.counts[pattern[count]]:
                point = pattern[count]
            elif count == known > 0:
                break
            else:
                for axis in range(len(room) * rule.follows_room):
                    query.weights[axis] = rule.weights[axis] * room[axis]
                point, known = best_point(tree, query, 0.0), 0
                if point < 0:
                    break
                if rule.trials and count:
                    point = _first_of_best_pair(tree, query, point, rule.trials, placed)
            take_one(tree, point)
            _use(room, tree, point, 1)
            pattern[count], places[placed] = point, cursors[point]
            cursors[point] += 1
            count += 1
            placed += 1
        packs += 1
        offsets[packs] = placed
    return packs


@inlined
def _use(room: Ints, tree: Tree, point: int, times: int) -> None:
    for axis in range(len(room)):
        room[axis] -= times * tree.points[point, axis]


@kernel
def _first_of_best_pair(tree: Tree, query: Query, largest: int, trials: int, seed: int) -> int:
    points, best, best_score = tree.points, largest, 0.0
    most = score(points, points, largest, query)
    point, stride = largest, _STRIDE % len(points)
    for trial in range(min(trials, len(points)) + 1):
        point_score = score(points, points, point, query) if tree.counts[point] else -1.0
        if point_score > 0 and point_score + most > best_score:
            _use(query.room, tree, point, 1)
            tree.counts[point] -= 1
            other = best_point(tree, query, max(best_score - point_score, 0.0))
            both = point_score + (score(points, points, other, query) if other >= 0 else 0.0)
            tree.counts[point] += 1
            _use(query.room, tree, point, -1)
            if both > best_score:
                best, best_score = other if both > 2 * point_score else point, both
        point = point + stride if trial else seed % len(points)
        point -= len(points) * (point >= len(points))
    return best


def sequential(items: Vectors) -> Assignment:
    offsets = np.empty(len(items.sizes) + 1, np.int64)
    packs = _in_order(items.sizes, items.capacities, np.zeros_like(items.capacities), offsets)
    return Assignment(np.arange(len(items.sizes)), offsets[: packs + 1].copy())


@kernel
def _in_order(sizes: Ints, capacities: Ints, room: Ints, offsets: Ints) -> int:
    packs = 0
    for item in range(len(sizes)):
        fits = True
        for axis in range(len(room)):
            fits &= sizes[item, axis] <= room[axis]
        for axis in range(len(room)):
            room[axis] = (room[axis] if fits else capacities[axis]) - sizes[item, axis]
        if not fits:
            offsets[packs] = item
            packs += 1
    offsets[packs] = len(sizes)
    return packs
