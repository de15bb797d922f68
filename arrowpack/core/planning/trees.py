"""Assigning pieces to tree packs, in which a piece takes its prefix from the one before it."""

from __future__ import annotations

import numpy as np

from arrowpack.core.planning.bounds import lower_bound
from arrowpack.core.planning.items import Assignment, Items
from arrowpack.core.planning.pieces import Pieces
from arrowpack.core.planning.prefixes import Prefixes
from arrowpack.core.planning.strategies.best_fit import best_fit
from arrowpack.core.planning.strategies.prefix_tree import TreeOrder, best_fit_in_tree, tree_bound
from arrowpack.options import Options
from arrowpack.util.arrays import Ints


class TreePlanner:
    """Places the pieces of one plan. `runs` are the offsets of their groups, if they have any."""

    def __init__(
        self, pieces: Pieces, runs: Ints | None, prefixes: Prefixes, options: Options
    ) -> None:
        self._rows = pieces.rows
        self._lengths = pieces.lengths
        self._runs = runs
        self._prefixes = prefixes
        self._options = options
        # `unpack` knows the pieces of a split sequence by their full packs, so those stay alone.
        stays_alone = (options.overflow == "split") & (pieces.lengths == options.seq_length)
        self._reach = np.where((pieces.starts > 0) | stays_alone, 0, pieces.lengths)
        """How many tokens of each piece can be in a shared prefix."""

    def place(self, items: Items, numbers: Ints) -> Assignment:
        """`items` are the pieces or groups with these `numbers`, at their sizes without sharing."""
        firsts, reach, stored = (values[numbers] for values in self._as_items())
        rows = self._rows[firsts]
        tree = TreeOrder(*self._prefixes.in_order(rows, reach))
        limits = np.minimum(self._prefixes.limits_of(rows, self._reach[firsts]), reach)
        in_tree = best_fit_in_tree(items._replace(sizes=stored), tree, limits)
        # Where little is shared, lengths alone may give fewer packs.
        sizes = np.where(items.sizes <= items.capacity, items.sizes, stored)
        by_length = best_fit(items._replace(sizes=sizes))
        return min(in_tree, by_length, key=lambda assignment: assignment.packs)

    def _as_items(self) -> tuple[Ints, Ints, Ints]:
        """For each item: its first piece, the prefix of all its pieces, and its stored size."""
        every = np.arange(len(self._rows))
        if self._runs is None:
            return every, self._reach, self._lengths
        firsts = self._runs[:-1]
        common = self._prefixes.in_common(self._rows, self._reach)
        common[firsts] = self._reach[firsts]
        stored = self._lengths - self.shared(every, self._runs)
        return firsts, np.minimum.reduceat(common, firsts), np.add.reduceat(stored, firsts)

    def shared(self, order: Ints, offsets: Ints) -> Ints:
        """For each piece, what it takes in the packs `order[offsets[p]:offsets[p + 1]]`."""
        shared = np.empty_like(order)
        shared[order] = self._prefixes.shared(self._rows[order], self._reach[order], offsets)
        return shared

    def lower_bound(self) -> int:
        """The better of two bounds: by the distinct tokens, and by those that can't be shared."""
        options = self._options
        unshared = self._lengths - self._prefixes.limits_of(self._rows, self._reach)
        sizes, counts = np.unique(unshared, return_counts=True)
        limits = options.seq_length, options.max_pieces, len(unshared)
        order, common = self._prefixes.in_order(self._rows, self._reach)
        return max(
            lower_bound(sizes[::-1], counts[::-1], *limits),
            tree_bound(self._lengths[order], common, options.seq_length),
        )
