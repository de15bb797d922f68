"""Making each group of sequences fit into one pack."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrowpack.core.planning.overflow import overflow_advice
from arrowpack.core.planning.prefixes import Prefixes
from arrowpack.errors import Arg, RowError
from arrowpack.options import Options
from arrowpack.util.arrays import Ints, offsets_of


class Groups(NamedTuple):
    ids: Ints
    """The group of each row. Ids never decrease."""
    label: Callable[[int], object] = lambda row: "?"
    """The value that a row is grouped by, for errors."""
    are_pairs: bool = False
    """Whether the rows are the sides of preference pairs."""


def run_offsets(ids: Ints) -> Ints:
    """The offsets of the runs of equal ids."""
    return np.append(np.flatnonzero(np.diff(ids, prepend=-1)), len(ids))


def in_whole_groups(
    is_empty: NDArray[np.bool_], groups: Groups, options: Options
) -> NDArray[np.bool_]:
    """For each row, False if its group lacks a member. That is an error, except under `drop`."""
    offsets = run_offsets(groups.ids)
    members = np.diff(offsets)
    empty = np.diff(offsets_of(is_empty.astype(np.int64))[offsets])
    lacks_side = groups.are_pairs & (members % 2 == 1)
    is_torn = (empty < members) & ((empty > 0) | lacks_side)
    if is_torn.any() and options.overflow != "drop":
        group = int(is_torn.argmax())
        first = int(offsets[group])
        problem = (
            "has only one side of a pair. Don't shuffle the sides or cut them into batches"
            if lacks_side[group]
            else "has an empty or skipped sequence, and would be packed without it. Fix the group"
        )
        raise RowError(
            f"The group with {options.group_by!r} = {groups.label(first)!r:.80} that starts in",
            first,
            f" {problem}. To leave out such groups, pass ",
            Arg("overflow", "drop"),
            ".",
        )
    return np.repeat(~is_torn, members)


def fit_groups(
    rows: Ints, lengths: Ints, groups: Groups, options: Options, prefixes: Prefixes | None
) -> Ints:
    """How many tokens each of these non-empty rows keeps: 0 if its group is dropped."""
    offsets = run_offsets(groups.ids[rows])
    members, sizes = np.diff(offsets), options.sizes(lengths)
    shared = np.zeros_like(sizes) if prefixes is None else prefixes.shared(rows, lengths, offsets)
    totals = np.diff(offsets_of(sizes - shared)[offsets])
    limit = min(options.max_pieces, options.capacity_units)
    too_many = members > limit
    unfit = too_many | (totals > options.capacity_units)
    if not unfit.any():
        return lengths
    if options.overflow == "drop":
        return np.where(np.repeat(unfit, members), 0, lengths)

    if (refused := unfit if options.refuses_overflow else too_many).any():
        group = int(refused.argmax())
        first = int(rows[offsets[group]])
        needs = f"{members[group]:,} sequences and {totals[group] * options.align:,} tokens"
        most = f"{limit:,} sequences and {options.max_piece_length:,} tokens"
        raise RowError(
            f"The group with {options.group_by!r} = {groups.label(first)!r:.80} that starts in",
            first,
            f" has {needs}, but a pack holds at most {most}.",
            *overflow_advice(unfit, options, can_truncate=not too_many.any()),
            " Or raise that limit.",
        )
    if options.overflow == "truncate_left":  # which cuts off the prefix
        shared = np.where(np.repeat(unfit, members), 0, shared)
    kept = shorten_longest(sizes, offsets, options.capacity_units, shared)
    return np.minimum(lengths, kept * options.align)


def shorten_longest(sizes: Ints, offsets: Ints, capacity: int, shared: Ints | int = 0) -> Ints:
    """Shorten the longest members of each group, all to the same length, until the group fits.

    The first `shared` tokens of a member take no room, but its last token always does.
    """
    members, firsts = np.diff(offsets), offsets[:-1]

    def room_left(kept: Ints) -> Ints:
        stored = np.maximum(kept - shared, np.minimum(kept, 1))
        room: Ints = capacity - np.add.reduceat(stored, firsts)
        return room

    level = np.zeros_like(members)
    for bit in reversed(range(capacity.bit_length())):
        trial = level | 1 << bit
        fits = room_left(np.minimum(sizes, np.repeat(trial, members))) >= 0
        level = np.where(fits, trial, level)
    kept = np.minimum(sizes, np.repeat(level, members))

    # The remaining room goes to the first members that were shortened, one unit each.
    spare = np.repeat(room_left(kept), members)
    shortened = offsets_of((kept < sizes).astype(np.int64))
    rank = shortened[:-1] - np.repeat(shortened[firsts], members)
    shortened_sizes: Ints = kept + ((kept < sizes) & (rank < spare))
    return shortened_sizes
