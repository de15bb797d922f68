"""A k-d tree of the distinct items that are left, to find the best one that fits.

Node 1 is the root, and node `n` has the children `2n` and `2n + 1`. Each node has the box around
the points below it that still have items. A leaf has a few points.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from arrowpack.core.planning.strategies.vectors.items import Floats
from arrowpack.options import NO_LIMIT
from arrowpack.util.arrays import Ints
from arrowpack.util.jit import inlined, kernel, unsigned

_POINTS_PER_LEAF = 8
_MAX_DEPTH = 64


class Tree(NamedTuple):
    points: Ints
    """The distinct sizes."""
    counts: Ints
    """How many items each point has left."""
    edges: Ints
    """The first point of each leaf, and then the number of points."""
    lows: Ints
    highs: Ints


class Query(NamedTuple):
    """Asks for the point that fits `room` and has the highest sum under `weights`."""

    room: Ints
    weights: Floats
    patience: int
    """Once a point fits, the search looks at this many more nodes at most."""
    nodes: Ints
    bounds: Floats
    """With `nodes`, the stack of the search."""

    @classmethod
    def empty(cls, weights: Floats, patience: int) -> Query:
        stack = np.empty(_MAX_DEPTH, np.int64), np.empty(_MAX_DEPTH)
        return cls(np.zeros(len(weights), np.int64), weights.copy(), patience, *stack)


def build(sizes: Ints) -> tuple[Tree, Ints, Ints]:
    """Also the items, with equal ones adjacent and in order, and the first one of each point."""
    items, starts = _runs_of_equal(sizes)
    points, counts = sizes[items[starts]], np.diff(starts, append=len(items))
    count, order = len(points), np.arange(len(points))
    depth = ((count - 1) // _POINTS_PER_LEAF).bit_length()
    axes = np.flatnonzero(np.ptp(points, axis=0))
    for level in range(depth):
        nodes = np.repeat(np.arange(1 << level), np.diff(_edges(count, level)))
        keys = nodes << 32 | points[order, axes[level % len(axes)]]
        order = order[np.argsort(keys, kind="stable")]
    lows = np.zeros((2 << depth, sizes.shape[1]), np.int64)
    tree = Tree(points[order], counts[order], _edges(count, depth), lows, lows.copy())
    _fit_all_boxes(tree)
    return tree, items, starts[order]


def _edges(count: int, level: int) -> Ints:
    return np.arange((1 << level) + 1) * count >> level


def _runs_of_equal(sizes: Ints) -> tuple[Ints, Ints]:
    keys = np.zeros(len(sizes), np.int64)
    for column in sizes.T:
        if keys.max() >> 37:  # make room for 25 more bits
            keys = np.unique(keys, return_inverse=True)[1]
        keys = keys * (column.max() + 1) + column
    order = np.argsort(keys, kind="stable")
    return order, np.flatnonzero(np.diff(keys[order], prepend=-1))


@kernel
def _fit_all_boxes(tree: Tree) -> None:
    for node in range(len(tree.lows) - 1, 0, -1):
        _fit_box(tree, node)


@kernel
def _fit_box(tree: Tree, node: int) -> bool:
    """Returns whether the box has changed. Nothing fits in the box of a node with no items."""
    points, counts, edges, lows, highs = tree
    leaf, changed = node - (len(edges) - 1), False
    for axis in range(points.shape[1]):
        low, high = NO_LIMIT, 0
        if leaf < 0:
            low = min(lows[2 * node, axis], lows[2 * node + 1, axis])
            high = max(highs[2 * node, axis], highs[2 * node + 1, axis])
        else:
            for point in range(edges[leaf], edges[leaf + 1]):
                if counts[point]:
                    low, high = min(low, points[point, axis]), max(high, points[point, axis])
        changed |= low != lows[node, axis] or high != highs[node, axis]
        lows[node, axis], highs[node, axis] = low, high
    return changed


@inlined
def take_one(tree: Tree, point: int) -> None:
    tree.counts[point] -= 1
    if not tree.counts[point]:
        leaves = len(tree.edges) - 1
        node = leaves + ((point + 1) * leaves - 1) // len(tree.points)
        while node and _fit_box(tree, node):
            node >>= 1


@inlined
def score(lows: Ints, highs: Ints, row: int, query: Query) -> float:
    """The highest score that a point in this box can have, or -1 if none fits."""
    total, fits = 0.0, True
    for axis in range(len(query.room)):
        fits &= lows[unsigned(row), axis] <= query.room[axis]
        total += query.weights[axis] * min(highs[unsigned(row), axis], query.room[axis])
    return total if fits else -1.0


@kernel
def best_point(tree: Tree, query: Query, least: float) -> int:
    """The first among equals. It is -1 if no point that fits has a score of `least` or more."""
    points, counts, edges, lows, highs = tree
    _, _, patience, nodes, bounds = query
    best, best_score, leaves = -1, least, len(edges) - 1
    nodes[0], bounds[0], height = 1, score(lows, highs, 1, query), 1
    while height and patience:
        height -= 1
        node = nodes[height]
        if bounds[height] < best_score:
            continue
        patience -= best >= 0
        if node >= leaves:
            for point in range(edges[node - leaves], edges[node - leaves + 1]):
                point_score = score(points, points, point, query)
                is_better = point_score > best_score or (
                    point_score == best_score and not 0 <= best < point
                )
                if is_better and counts[point]:
                    best, best_score = point, point_score
        else:
            left = score(lows, highs, 2 * node, query)
            right = score(lows, highs, 2 * node + 1, query)
            nodes[height], nodes[height + 1] = 2 * node + (right <= left), 2 * node + (right > left)
            bounds[height], bounds[height + 1] = min(left, right), max(left, right)
            height += 2
    return best
