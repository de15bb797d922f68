"""Fitting groups of sequences, which must share a pack, into one."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from arrowpack.errors import RowError
from arrowpack.jit import Ints, offsets_of
from arrowpack.options import Options


class Groups(NamedTuple):
    ids: Ints
    """The group of each row. It never falls from one row to the next."""
    label: Callable[[int], object] = lambda row: "?"
    """The value that a row is grouped by, for errors."""


def runs_of(ids: Ints) -> Ints:
    """The offsets of the runs of equal ids."""
    return np.append(np.flatnonzero(np.diff(ids, prepend=-1)), len(ids))


def fit_groups(rows: Ints, lengths: Ints, groups: Groups, options: Options) -> Ints:
    """How many tokens each of these non-empty rows keeps: 0 if its group is dropped."""
    offsets = runs_of(groups.ids[rows])
    members, sizes = np.diff(offsets), options.sizes(lengths)
    totals = np.diff(offsets_of(sizes)[offsets])
    crowded = members > min(options.slots, options.capacity)
    unfit = crowded | (totals > options.capacity)
    if not unfit.any():
        return lengths
    if options.overflow == "drop":
        return np.where(np.repeat(unfit, members), 0, lengths)

    if (refused := unfit if options.overflow == "error" else crowded).any():
        group = int(refused.argmax())
        first = int(rows[offsets[group]])
        needs = f"{members[group]:,} sequences and {totals[group] * options.align:,} tokens"
        most = f"{min(options.slots, options.capacity):,} sequences and {options.room:,} tokens"
        raise RowError(
            f"The group with {options.group_by!r} = {groups.label(first)!r:.80} that starts in",
            first,
            f" has {needs}, but a pack holds at most {most}. Raise the limit that it passes, or "
            "pass overflow='drop'.",
        )
    return np.minimum(lengths, _levelled(sizes, offsets, options.capacity) * options.align)


def _levelled(sizes: Ints, offsets: Ints, capacity: int) -> Ints:
    """Shorten the longest members of each group, all to one level, until the group fits."""
    members, firsts = np.diff(offsets), offsets[:-1]
    level = np.zeros_like(members)
    for bit in reversed(range(capacity.bit_length())):
        trial = level | 1 << bit
        fits = np.add.reduceat(np.minimum(sizes, np.repeat(trial, members)), firsts) <= capacity
        level = np.where(fits, trial, level)
    kept = np.minimum(sizes, np.repeat(level, members))

    # What room is left goes to the first members that were shortened, a unit each.
    spare = np.repeat(capacity - np.add.reduceat(kept, firsts), members)
    shortened = offsets_of((kept < sizes).astype(np.int64))
    rank = shortened[:-1] - np.repeat(shortened[firsts], members)
    levelled: Ints = kept + ((kept < sizes) & (rank < spare))
    return levelled
