"""Checking packs against the options that they are said to follow."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arrowpack.core.columns.assemble import Assembly
from arrowpack.core.columns.digest import digest_rows
from arrowpack.core.columns.packs import Packs
from arrowpack.core.columns.schema import SEQ_LENGTHS
from arrowpack.core.columns.sequences import Sequences
from arrowpack.core.columns.unpadding import ATTENTION_MASK
from arrowpack.core.planning.pack_plan import PackPlan
from arrowpack.util.arrays import Ints, offsets_of


def broken_rules(table: pa.Table, packs: Packs, sequences: Sequences) -> Iterator[tuple[str, int]]:
    """Each broken rule, in words that follow "row 3", with the first pack that breaks it.

    `sequences` has a row for each piece of the packs.
    """
    shared = packs.shared if sequences.options.share_prefixes else None
    order = np.arange(len(sequences.lengths))
    plan = PackPlan(sequences.whole(), order, packs.offsets, shared=shared)
    limits = _broken_limits(packs, sequences, plan)
    broken = [(rule, int(where.argmax())) for rule, where in limits.items() if where.any()]
    if broken:
        yield from broken
    else:
        yield from _wrong_columns(table, packs, sequences, plan)


def _broken_limits(
    packs: Packs, sequences: Sequences, plan: PackPlan
) -> dict[str, NDArray[np.bool_]]:
    """For each limit on a pack's content, which packs break it."""
    options = sequences.options
    if sequences.budgets is None:
        sizes = options.sizes(packs.lengths)[:, None]
        capacities = [options.capacity_units]
    else:
        sizes, in_units = sequences.budgets.in_units(packs.lengths, options)
        capacities = in_units.tolist()

    def sum_per_pack(amounts: Ints) -> Ints:
        return np.diff(offsets_of(amounts)[packs.offsets])

    filled_pieces = sum_per_pack(np.minimum(sizes.sum(axis=1), 1))
    limits = {
        "is empty, or has an empty piece": (filled_pieces == 0) | (filled_pieces < packs.counts)
    }
    rules = [f"is longer than {options.seq_length:,} tokens"]
    rules += [f"is over the budget of {size:,} for {name!r}" for name, size in options.budgets]
    for rule, amounts, capacity in zip(rules, sizes.T, capacities, strict=True):
        limits[rule] = sum_per_pack(amounts) > capacity
    limits[f"has more than {options.max_pieces:,} pieces"] = packs.counts > options.max_pieces
    if sequences.padding:
        padded = plan.totals(packs.shared + packs.lengths - sequences.lengths)
        limits[f"holds padding that {ATTENTION_MASK!r} marks"] = padded > 0
    if (prefixes := sequences.prefixes) is not None:
        excess = np.maximum(packs.shared - prefixes.limits, 0)
        limits["shares the token before a piece's first target"] = sum_per_pack(excess) > 0
    return limits


def _wrong_columns(
    table: pa.Table, packs: Packs, sequences: Sequences, plan: PackPlan
) -> Iterator[tuple[str, int]]:
    """Build the padding and the added columns again from the pieces, and compare them."""
    expected = Assembly(sequences, plan).table()
    names = list(packs.added)
    if sequences.options.pads:
        names += [*packs.tokens, *sequences.roles.streams]
    for name in names:
        if name != SEQ_LENGTHS and not table[name].equals(expected[name]):
            # Unlike `equals`, digests treat NaN as equal to NaN.
            differs = digest_rows(table.select([name])) != digest_rows(expected.select([name]))
            if differs.any():
                what = name if name in packs.added else f"padding in {name}"
                yield f"has wrong {what}", int(differs.argmax())
