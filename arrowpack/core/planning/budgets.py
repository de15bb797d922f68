"""Making each sequence, or each group, fit several budgets. Nothing is split."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrowpack.core.planning.groups import Groups, run_offsets, shorten_longest
from arrowpack.core.planning.overflow import overflow_advice
from arrowpack.errors import Arg, RowError
from arrowpack.options import Options
from arrowpack.util.arrays import Ints


class Budgets(NamedTuple):
    """The size of each row, or of each piece, in each of `Options.budgets`."""

    sizes: Ints
    are_counts: tuple[bool, ...]
    """Whether each is a count, such as of images. The others are token streams."""

    def take(self, which: Ints | slice) -> Budgets:
        return Budgets(self.sizes[which], self.are_counts)

    @classmethod
    def join(cls, parts: list[Budgets | None]) -> Budgets | None:
        found = [part for part in parts if part is not None]
        return (
            cls(np.concatenate([part.sizes for part in found]), found[0].are_counts)
            if found
            else None
        )

    def beside(self, lengths: Ints) -> Ints:
        """With the first stream as one more column, before the others."""
        return np.column_stack([lengths, self.sizes])

    def tokens(self) -> Ints:
        """In all the other streams together."""
        total: Ints = self.sizes[:, ~np.array(self.are_counts)].sum(axis=1)
        return total

    def in_units(self, lengths: Ints, options: Options) -> tuple[Ints, Ints]:
        """`beside`, and the capacities. Tokens are in units of `align`."""
        steps = np.where([False, *self.are_counts], 1, options.align)
        capacities = np.array([options.seq_length, *dict(options.budgets).values()])
        sizes = self.beside(lengths)
        return sizes if options.align == 1 else -(-sizes // steps), capacities // steps


def fit_budgets(
    lengths: Ints, budgets: Budgets, options: Options, groups: Groups | None
) -> tuple[Ints, Ints]:
    """The rows that are packed, and what each keeps in every budget, as `beside` gives it."""
    sizes = budgets.beside(lengths)
    rows = np.flatnonzero(sizes.any(axis=1))
    units, capacities = budgets.take(rows).in_units(lengths[rows], options)
    runs = np.arange(len(rows) + 1) if groups is None else run_offsets(groups.ids[rows])
    totals = units if groups is None or not len(rows) else np.add.reduceat(units, runs[:-1])
    over, too_many = totals > capacities, np.diff(runs) > options.max_pieces
    kept, unfit = sizes[rows], over.any(axis=1) | too_many
    if not unfit.any():
        return rows, kept
    if options.overflow == "drop":
        fits = np.repeat(~unfit, np.diff(runs))
        return rows[fits], kept[fits]

    has_count = totals[:, np.array([False, *budgets.are_counts])].sum(axis=1) > 0
    too_many |= (np.add.reduceat(np.minimum(units, 1), runs[:-1]) > capacities).any(axis=1)
    cannot_cut = unfit & (has_count | too_many)
    refused = unfit if options.refuses_overflow else cannot_cut
    if refused.any():
        item = int(refused.argmax())
        members = kept[runs[item] : runs[item + 1]]
        advice = overflow_advice(unfit, options, can_truncate=not cannot_cut.any())
        raise _too_large(
            int(rows[runs[item]]), members, over[item], has_count[item], options, advice
        )
    for budget in np.flatnonzero(over.any(axis=0)):
        limits = capacities[budget]
        if groups is not None:
            limits = shorten_longest(units[:, budget], runs, int(limits))
        kept[:, budget] = np.minimum(kept[:, budget], limits * options.align)
    return rows, kept


def _too_large(
    row: int,
    sizes: Ints,
    over: NDArray[np.bool_],
    has_count: bool,
    options: Options,
    advice: list[str | Arg],
) -> RowError:
    limits = [Arg("seq_length", options.seq_length)]
    limits += [Arg("budgets", {name: capacity}) for name, capacity in options.budgets]
    size, limit = len(sizes), Arg("max_sequences", options.max_sequences)
    if over.any():
        size, limit = int(sizes[:, over.argmax()].sum()), limits[over.argmax()]
    reason = " It has a count, such as of images, so it is never cut." if has_count else ""
    return RowError(
        "The sequence in" if options.group_by is None else "The group that starts in",
        row,
        *(f" has a size of {size:,}, which doesn't fit ", limit, f".{reason}"),
        *advice,
        " Or raise that limit.",
    )
