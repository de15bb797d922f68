"""Best fit on a tree of prefixes, from the leaves to the root, and a lower bound from that walk.

    S S ─┬─ Q ─┬─ a b        At Q, the second sequence joins the pack of the first, if it fits.
         │     └─ c d        That takes 3 tokens less than it would alone.
         └─ R e              At S S, the packs of Q and of R are the items.

A *node* is a prefix at which sequences part, and its *depth* is the length of that prefix. Each
item starts as a pack of its own. At each node, the packs below it are joined by best fit. A pack
that joins another needs no room for the prefix, as far as its first item may share it.
"""

from __future__ import annotations

from heapq import heapify, heappop
from typing import NamedTuple

import numpy as np

from arrowpack.core.planning.items import Assignment, Items
from arrowpack.core.planning.strategies.segment_tree import (
    add,
    contains,
    empty_tree,
    remove,
    smallest_from,
)
from arrowpack.util.arrays import Ints
from arrowpack.util.jit import inlined, kernel

_NONE = -1
_WAITING = 1 / 64
"""A pack waits for a node nearer the root while that adds less than this share to its size. Packs
that are joined for the sake of a few tokens become large, and then leave larger gaps."""
_CLOSE_TO_BOUND = 1.05


class TreeOrder(NamedTuple):
    """Items in tree order. See `Prefixes`."""

    order: Ints
    common: Ints


def best_fit_in_tree(items: Items, tree: TreeOrder, limits: Ints) -> Assignment:
    """An item's size is what it stores alone. It may take up to `limits` tokens from another."""
    waited = _best_fit(items, tree, limits, _WAITING)
    bound = tree_bound(items.sizes[tree.order], tree.common, items.capacity)
    if waited.packs <= _CLOSE_TO_BOUND * bound:
        return waited
    # Items that would have fitted exactly may not fit after waiting.
    return min(waited, _best_fit(items, tree, limits, 0.0), key=lambda plan: plan.packs)


def _best_fit(items: Items, tree: TreeOrder, limits: Ints, waiting: float) -> Assignment:
    count = len(items.sizes)
    packs = _OpenPacks(
        sizes=items.sizes.copy(),
        pieces=items.piece_counts.copy() if len(items.piece_counts) else np.ones(count, np.int64),
        limits=limits,
        forgone=np.zeros(count, np.int64),
        last=np.arange(count),
        following=np.full(count, _NONE),
    )
    rooms = _Rooms(
        capacity=items.capacity,
        max_pieces=items.max_pieces,
        amounts=empty_tree(items.capacity),
        top=np.empty(items.capacity + 1, np.int64),
        below=np.empty(count, np.int64),
    )
    heads = np.empty(count, np.int64)
    heads = heads[: _join_packs(_nodes(tree.common), tree.order, packs, rooms, waiting, heads)]
    assignment = Assignment(np.empty(count, np.int64), np.empty(len(heads) + 1, np.int64))
    _list_items(heads, packs.following, assignment.order, assignment.offsets)
    return assignment


def tree_bound(lengths: Ints, common: Ints, capacity: int) -> int:
    """No tree packs hold sequences of these lengths, in tree order, in fewer packs."""
    return _bound(_nodes(common), lengths, common, capacity, np.empty_like(lengths))


class _OpenPacks(NamedTuple):
    """A pack is a linked list of items. The arrays are indexed by its first item, its *head*."""

    sizes: Ints
    pieces: Ints
    limits: Ints
    forgone: Ints
    """The most that it could have shared at the nodes where it has waited."""
    last: Ints
    following: Ints
    """For each item, the next in its pack."""


class _Rooms(NamedTuple):
    """The packs of one node that can take more, in a stack for each amount of room."""

    capacity: int
    max_pieces: int
    amounts: Ints
    top: Ints
    below: Ints


def _nodes(common: Ints) -> Ints:
    """Each node after those below it: its first place, its stop, its depth, and its parent's."""
    nodes = np.empty((len(common) + 1, 4), np.int64)
    return nodes[: _list_nodes(common, np.zeros((len(common) + 1, 2), np.int64), nodes)]


@kernel
def _list_nodes(common: Ints, unfinished: Ints, nodes: Ints) -> int:
    """`unfinished` is a stack of first places and depths. It starts with the root."""
    count = top = 0
    for place in range(1, len(common) + 1):
        depth = common[place] if place < len(common) else _NONE
        first = place - 1
        while top >= 0 and unfinished[top, 1] > depth:
            first = unfinished[top, 0]
            nodes[count, 0] = first
            nodes[count, 1] = place
            nodes[count, 2] = unfinished[top, 1]
            nodes[count, 3] = max(depth, unfinished[top - 1, 1]) if top else _NONE
            count += 1
            top -= 1
        if top >= 0 and unfinished[top, 1] < depth:
            top += 1
            unfinished[top, 0] = first
            unfinished[top, 1] = depth
    return count


@kernel
def _join_packs(
    nodes: Ints, order: Ints, packs: _OpenPacks, rooms: _Rooms, waiting: float, heads: Ints
) -> int:
    """Fill `heads` with the packs that remain, and return their number."""
    heads_before = np.empty_like(order)  # for each place, how many packs the places before it make
    place = count = 0
    for node in range(len(nodes)):
        first, stop, depth, parent_depth = nodes[node]
        while place < stop:
            heads_before[place] = count
            heads[count] = order[place]
            count += 1
            place += 1
        start = heads_before[first]
        count = start + _join_at_node(
            heads[start:count], depth, parent_depth, packs, rooms, waiting
        )
    return count


@inlined
def _join_at_node(
    heads: Ints, depth: int, parent_depth: int, packs: _OpenPacks, rooms: _Rooms, waiting: float
) -> int:
    """Best fit among these packs. Those that remain move to the front of `heads`."""
    # A pack's first item stores its whole sequence, so those that could share least go first.
    queue = [(min(packs.limits[head], depth), -packs.sizes[head], head) for head in heads]
    heapify(queue)
    count = 0
    while queue:
        shared, _, head = heappop(queue)
        size = packs.sizes[head] - shared
        host = _NONE
        packs.forgone[head] = max(packs.forgone[head], shared)
        if depth == 0 or packs.forgone[head] - parent_depth > waiting * size:
            packs.forgone[head] = 0
            host = _pop_best(rooms, size)
            while host != _NONE and packs.pieces[host] + packs.pieces[head] > rooms.max_pieces:
                host = _pop_best(rooms, size)
        if host == _NONE:
            host = heads[count] = head
            count += 1
        else:
            packs.following[packs.last[host]] = head
            packs.last[host] = packs.last[head]
            packs.sizes[host] += size
            packs.pieces[host] += packs.pieces[head]
        if packs.pieces[host] < rooms.max_pieces:
            _push(rooms, host, rooms.capacity - packs.sizes[host])
    for head in heads[:count]:
        room = rooms.capacity - packs.sizes[head]
        if contains(rooms.amounts, room):
            remove(rooms.amounts, room)
    return count


@inlined
def _push(rooms: _Rooms, head: int, room: int) -> None:
    rooms.below[head] = rooms.top[room] if contains(rooms.amounts, room) else _NONE
    rooms.top[room] = head
    add(rooms.amounts, room)


@inlined
def _pop_best(rooms: _Rooms, size: int) -> int:
    """Take out the pack with the least room that fits this size, if there is one."""
    room = smallest_from(rooms.amounts, size)
    if room < 0:
        return _NONE
    head: int = rooms.top[room]
    rooms.top[room] = rooms.below[head]
    if rooms.top[room] == _NONE:
        remove(rooms.amounts, room)
    return head


@kernel
def _list_items(heads: Ints, following: Ints, order: Ints, offsets: Ints) -> None:
    count = offsets[0] = 0
    for pack in range(len(heads)):
        item = heads[pack]
        while item != _NONE:
            order[count] = item
            count += 1
            item = following[item]
        offsets[pack + 1] = count


@kernel
def _bound(nodes: Ints, lengths: Ints, common: Ints, capacity: int, stored_before: Ints) -> int:
    """Every pack with a sequence below a node stores the node's prefix.

    So the tokens below a node need `tokens / (capacity - depth)` packs, and each of those packs
    repeats the tokens between the node and its parent.
    """
    place = stored = packs = 0
    for node in range(len(nodes)):
        first, stop, depth, parent_depth = nodes[node]
        while place < stop:
            stored_before[place] = stored
            stored += lengths[place] - common[place]
            place += 1
        below = stored - stored_before[first] - (depth - common[first])
        packs = max(-(-below // max(capacity - depth, 1)), 1)
        stored += (packs - 1) * (depth - parent_depth)
    return packs
