"""`PackPlan`: the pieces in output order, which is all that the copy needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from arrowpack.core.planning.budgets import Budgets
from arrowpack.core.planning.groups import Groups, run_offsets
from arrowpack.core.planning.items import ONE_PIECE_EACH, Items
from arrowpack.core.planning.pieces import Pieces, cut
from arrowpack.core.planning.plans import LazyBound, place
from arrowpack.core.planning.prefixes import Prefixes
from arrowpack.core.planning.strategies.vectors.items import Vectors
from arrowpack.core.planning.trees import TreePlanner
from arrowpack.options import Options
from arrowpack.util.arrays import Ints, offsets_of, ranges
from arrowpack.util.jit import kernel, prefetch, unsigned

_PIECES_AHEAD = 32


@dataclass(frozen=True)
class PackPlan:
    """Pack `p` holds the pieces `order[offsets[p]:offsets[p + 1]]`."""

    pieces: Pieces
    order: Ints
    offsets: Ints
    lower_bound: LazyBound | None = None
    """Set only if all pieces were planned together."""
    shared: Ints | None = None
    """In tree packs, the tokens that each piece takes from the sequence before it."""

    @cached_property
    def stored(self) -> Pieces:
        """The pieces without what they share."""
        if self.shared is None:
            return self.pieces
        rows, starts, lengths, _ = self.pieces
        return Pieces(rows, starts + self.shared, lengths - self.shared)

    @cached_property
    def output_offsets(self) -> Ints:
        """Where piece `order[i]` starts in the packed tokens. The last entry is the total."""
        return self._find_offsets(self.stored.lengths, overwrite=False)

    def offsets_by_piece(self) -> Ints:
        """`output_offsets`, indexed by piece. Call it first, and one pass computes both."""
        by_piece = self.stored.lengths.copy()
        vars(self)["output_offsets"] = self._find_offsets(by_piece, overwrite=True)
        return by_piece

    def _find_offsets(self, lengths: Ints, overwrite: bool) -> Ints:
        offsets = np.empty(len(self.order) + 1, np.int64)
        _sum_in_order(self.order, lengths, offsets, overwrite)
        return offsets

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def tokens(self) -> int:
        """Those that the packs store."""
        return int(self.output_offsets[-1])

    @property
    def tokens_shared(self) -> int:
        return 0 if self.shared is None else int(self.shared[self.order].sum())

    def take(self, packs: Ints) -> PackPlan:
        """Only these packs, in this order."""
        counts = np.diff(self.offsets)[packs]
        order = self.order[ranges(self.offsets[packs], counts)]
        return PackPlan(self.pieces, order, offsets_of(counts), shared=self.shared)

    def fills(self, options: Options) -> Ints:
        """The tokens in each pack, with the padding that `align` adds."""
        if options.align == 1:
            return np.diff(self.output_offsets[self.offsets])
        return np.diff(offsets_of(options.aligned(np.diff(self.output_offsets)))[self.offsets])

    def totals(self, per_piece: Ints) -> Ints:
        """The sum in each pack."""
        if not len(self):
            return per_piece[:0]
        return np.add.reduceat(per_piece[self.order], self.offsets[:-1])

    def widths(self, options: Options) -> Ints:
        """The length of each output row."""
        return np.full(len(self), options.seq_length) if options.pad else self.fills(options)

    @classmethod
    def join(cls, plans: Sequence[PackPlan]) -> PackPlan:
        """Concatenate plans. Their pieces must use the same row numbers."""
        pieces = Pieces.join([plan.pieces for plan in plans])
        firsts = offsets_of(np.array([len(plan.pieces.rows) for plan in plans]))
        orders = [plan.order + first for plan, first in zip(plans, firsts, strict=False)]
        counts = np.concatenate([np.diff(plan.offsets) for plan in plans])
        joined = cls(pieces, np.concatenate(orders), offsets_of(counts))
        shared = [plan.shared for plan in plans if plan.shared is not None]
        return replace(joined, shared=np.concatenate(shared)) if shared else joined


@kernel
def _sum_in_order(order: Ints, lengths: Ints, offsets: Ints, overwrite: bool) -> None:
    """`offsets_of(lengths[order])`. It can also overwrite each length with its output offset."""
    total = offsets[0] = 0
    for i in range(len(order)):
        prefetch(lengths.ctypes.data + 8 * order[min(i + _PIECES_AHEAD, len(order) - 1)])
        length = lengths[unsigned(order[i])]
        if overwrite:
            lengths[unsigned(order[i])] = total
        total += length
        offsets[i + 1] = total


def plan_packs(
    lengths: Ints,
    options: Options,
    groups: Groups | None = None,
    budgets: Budgets | None = None,
    prefixes: Prefixes | None = None,
) -> PackPlan:
    """The whole plan for sequences of these lengths."""
    pieces = cut(lengths, options, groups, budgets, prefixes)
    return shuffled(assign(pieces, options, groups, prefixes), options)


def assign(
    pieces: Pieces,
    options: Options,
    groups: Groups | None = None,
    prefixes: Prefixes | None = None,
    quick: bool = False,
) -> PackPlan:
    """Assign pieces to packs. With `prefixes`, those are tree packs."""
    runs = None if groups is None else run_offsets(groups.ids[pieces.rows])
    items, mixed = _items(pieces, runs, options, quick), None
    if options.seed is not None and not options.keeps_order:
        mixed = _random(options.seed, items.sizes).permutation(len(items.sizes))
        items = items.take(mixed)

    trees = None
    if prefixes is not None and isinstance(items, Items) and len(items.sizes):
        trees = TreePlanner(pieces, runs, prefixes, options)
        assignment = trees.place(items, np.arange(len(items.sizes)) if mixed is None else mixed)
        bound: LazyBound = trees.lower_bound
    else:
        assignment, bound = place(items, options.strategy)
    order, offsets = assignment.order, assignment.offsets
    if mixed is not None:
        order = mixed[order]

    if runs is not None:
        members = np.diff(runs)[order]
        order, offsets = ranges(runs[order], members), offsets_of(members)[offsets]
    shared = None if trees is None else trees.shared(order, offsets)
    return PackPlan(pieces, order, offsets, bound, shared)


def _items(pieces: Pieces, runs: Ints | None, options: Options, quick: bool) -> Items | Vectors:
    """An item is a piece, or the pieces between two of `runs`."""

    def summed(sizes: Ints) -> Ints:
        return sizes if runs is None or not len(sizes) else np.add.reduceat(sizes, runs[:-1])

    if pieces.budgets is not None:
        sizes, capacities = pieces.budgets.in_units(pieces.lengths, options)
        members = 1 if runs is None else np.diff(runs)
        return Vectors.of(summed(sizes), capacities, members, options.max_sequences, quick)
    return Items(
        summed(options.sizes(pieces.lengths)),
        options.capacity_units,
        options.max_pieces,
        ONE_PIECE_EACH if runs is None else np.diff(runs),
        options.multiple_of,
        quick=quick,
    )


def shuffled(plan: PackPlan, options: Options) -> PackPlan:
    """The packs in a random order, if there is a `seed`."""
    if options.seed is None:
        return plan
    mixed = plan.take(_random(options.seed, plan.offsets).permutation(len(plan)))
    if options.overflow == "split" and options.strategy != "wrapped":
        mixed = _restore_piece_order(mixed, options)
    return replace(mixed, lower_bound=plan.lower_bound)


def _restore_piece_order(plan: PackPlan, options: Options) -> PackPlan:
    """Restore what `unpack` relies on to join a split sequence, without undoing the shuffle."""
    pieces, order = plan.pieces, plan.order.copy()
    rows = pieces.rows[order]
    if (rows[1:] >= rows[:-1]).all():
        # By chance the packs look like input order, where a remainder must come after the rest.
        return plan.take(np.argsort(np.maximum.reduceat(order, plan.offsets[:-1])))
    # Full-length pieces can swap packs freely, so those of each sequence are put back in order.
    full = np.flatnonzero(pieces.lengths[order] == options.max_piece_length)
    order[full[np.argsort(rows[full], kind="stable")]] = np.sort(order[full])
    return replace(plan, order=order)


def _random(seed: int, data: Ints) -> np.random.Generator:
    """The data goes into the seed, so that the windows of a stream get different shuffles."""
    return np.random.default_rng([seed, len(data), int(data.sum())])
