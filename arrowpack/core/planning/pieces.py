"""Cutting sequences into pieces that fit a pack."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from arrowpack.core.planning.budgets import Budgets, fit_budgets
from arrowpack.core.planning.groups import Groups, fit_groups, in_whole_groups
from arrowpack.core.planning.overflow import overflow_advice
from arrowpack.core.planning.prefixes import Prefixes
from arrowpack.errors import Arg, RowError
from arrowpack.options import Options
from arrowpack.report import BudgetUse, Report
from arrowpack.util.arrays import Ints, offsets_of, ranges


class Pieces(NamedTuple):
    """Piece `i` is `lengths[i]` tokens of sequence `rows[i]`, from `starts[i]`.

    None is empty, unless it has a size in one of `budgets`.
    """

    rows: Ints
    starts: Ints
    lengths: Ints
    budgets: Budgets | None = None

    @classmethod
    def whole(cls, lengths: Ints, budgets: Budgets | None = None) -> Pieces:
        return cls(np.arange(len(lengths)), np.zeros(len(lengths), np.int64), lengths, budgets)

    @classmethod
    def shortened(cls, rows: Ints, lengths: Ints, kept: Ints, options: Options) -> Pieces:
        from_left = options.overflow == "truncate_left"
        return cls(rows, lengths - kept if from_left else np.zeros(len(rows), np.int64), kept)

    @classmethod
    def join(cls, parts: Sequence[Pieces]) -> Pieces:
        rows, starts, lengths, budgets = zip(*parts, strict=True)
        return cls(
            np.concatenate(rows),
            np.concatenate(starts),
            np.concatenate(lengths),
            Budgets.join([*budgets]),
        )

    def take(self, which: Ints | slice) -> Pieces:
        budgets = self.budgets and self.budgets.take(which)
        return Pieces(self.rows[which], self.starts[which], self.lengths[which], budgets)


def cut(
    lengths: Ints,
    options: Options,
    groups: Groups | None = None,
    budgets: Budgets | None = None,
    prefixes: Prefixes | None = None,
    tokens_before: int = 0,
) -> Pieces:
    """The pieces of sequences of these lengths, in input order.

    `tokens_before` matters to `wrapped`, whose cuts count from the start of the stream.
    """
    if groups is not None:
        sizes = lengths if budgets is None else budgets.beside(lengths).sum(axis=1)
        is_kept = in_whole_groups(sizes == 0, groups, options)
        lengths = lengths * is_kept
        budgets = budgets and budgets._replace(sizes=budgets.sizes * is_kept[:, None])
    if budgets is not None:
        rows, sizes = fit_budgets(lengths, budgets, options, groups)
        pieces = Pieces.shortened(rows, lengths[rows], sizes[:, 0].copy(), options)
        return pieces._replace(budgets=budgets._replace(sizes=sizes[:, 1:]))
    limit, whole = options.max_piece_length, Pieces.whole(lengths)
    if not lengths.all():
        whole = whole.take(np.flatnonzero(lengths))
    rows, lengths = whole.rows, whole.lengths

    if groups is not None:
        kept = fit_groups(rows, lengths, groups, options, prefixes)
        return Pieces.shortened(rows, lengths, kept, options).take(np.flatnonzero(kept))
    if options.strategy == "wrapped":
        offsets = offsets_of(options.aligned(lengths))[:-1] + tokens_before
        return _split(whole, limit, offsets % limit)
    if lengths.max(initial=0) <= limit:
        return whole
    if options.refuses_overflow:
        first = np.argmax(lengths > limit)
        raise RowError(
            "The sequence in",
            rows[first],
            f" has {lengths[first]:,} tokens, but a pack holds {limit:,}.",
            *overflow_advice(lengths > limit, options),
            *(" Or raise ", Arg("seq_length"), "."),
        )
    match options.overflow:
        case "split":
            return _split(whole, limit, whole.starts)
        case "drop":
            return whole.take(np.flatnonzero(lengths <= limit))
    return Pieces.shortened(rows, lengths, np.minimum(lengths, limit), options)


def _split(whole: Pieces, limit: int, leads: Ints) -> Pieces:
    """Cut every `limit` tokens, as if `leads` tokens came before each sequence."""
    counts = (leads + whole.lengths + limit - 1) // limit
    edges = ranges(whole.starts, counts) * limit - np.repeat(leads, counts)
    starts = np.maximum(edges, 0)
    stops = np.minimum(edges + limit, np.repeat(whole.lengths, counts))
    return Pieces(np.repeat(whole.rows, counts), starts, stops - starts)


def count_cuts(
    lengths: Ints, pieces: Pieces, options: Options, budgets: Budgets | None = None
) -> Report:
    """What cutting did to these sequences. The pieces may be in any order."""
    non_empty, uses = int(np.count_nonzero(lengths)), {}
    if budgets is not None and pieces.budgets is not None:
        non_empty = int(np.count_nonzero(budgets.beside(lengths).any(axis=1)))
        for (name, capacity), given, kept in zip(
            options.budgets, budgets.sizes.T, pieces.budgets.sizes.T, strict=True
        ):
            cuts = int(np.count_nonzero(kept < given[pieces.rows]))
            uses[name] = BudgetUse(capacity, int(given.sum()), int(kept.sum()), cuts)
    shortened = pieces.lengths < lengths[pieces.rows]
    if options.overflow == "split":
        split, truncated, dropped = int(np.count_nonzero(shortened & (pieces.starts == 0))), 0, 0
    else:
        split, truncated, dropped = (
            0,
            int(np.count_nonzero(shortened)),
            non_empty - len(pieces.rows),
        )
    return Report(
        seq_length=options.seq_length,
        sequences=len(lengths),
        tokens_in=int(lengths.sum()),
        tokens_out=int(pieces.lengths.sum()),
        sequences_empty=len(lengths) - non_empty,
        sequences_truncated=truncated,
        sequences_split=split,
        sequences_dropped=dropped,
        budgets=uses,
    )
