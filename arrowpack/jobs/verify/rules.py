"""Checking packs against the options that they are said to follow."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from arrowpack.core.columns.assemble import Assembly
from arrowpack.core.columns.digest import digest_rows
from arrowpack.core.columns.packs import Packs
from arrowpack.core.columns.schema import SEQ_LENGTHS
from arrowpack.core.columns.sequences import Sequences
from arrowpack.core.columns.unpadding import ATTENTION_MASK
from arrowpack.core.planning.pack_plan import PackPlan
from arrowpack.util.arrays import offsets_of


def broken_rules(table: pa.Table, packs: Packs, sequences: Sequences) -> Iterator[tuple[str, int]]:
    """Each broken rule, in words that follow "row 3", with the first pack that breaks it.

    `sequences` has a row for each piece of the packs.
    """
    roles, options = sequences.roles, sequences.options
    plan = PackPlan(sequences.whole(), np.arange(len(sequences.lengths)), packs.offsets)
    sizes, capacities = options.sizes(packs.lengths)[:, None], [options.capacity_units]
    if sequences.budgets is not None:
        sizes, in_units = sequences.budgets.in_units(packs.lengths, options)
        capacities = in_units.tolist()
    filled, *totals = (
        np.diff(offsets_of(amounts)[packs.offsets])
        for amounts in (np.minimum(sizes.sum(axis=1), 1), *sizes.T)
    )
    rules = [f"is longer than {options.seq_length:,} tokens"]
    rules += [f"is over the budget of {size:,} for {name!r}" for name, size in options.budgets]
    limits = {
        "is empty, or has an empty piece": (filled == 0) | (filled < packs.counts),
        **{rule: total > most for rule, total, most in zip(rules, totals, capacities, strict=True)},
        f"has more than {options.max_pieces:,} pieces": packs.counts > options.max_pieces,
    }
    if sequences.padding:
        padded = plan.totals(packs.lengths - sequences.lengths)
        limits[f"holds padding that {ATTENTION_MASK!r} marks"] = padded > 0
    broken = [(rule, int(where.argmax())) for rule, where in limits.items() if where.any()]
    yield from broken
    if broken:
        return

    # Padding and the added columns follow from the pieces, so build them again and compare.
    expected = Assembly(sequences, plan).table()
    for name in [*packs.added, *((*roles.tokens, *roles.streams) if options.pads else ())]:
        if name != SEQ_LENGTHS and not table[name].equals(expected[name]):
            # Unlike `equals`, digests treat NaN as equal to NaN.
            differs = digest_rows(table.select([name])) != digest_rows(expected.select([name]))
            if differs.any():
                what = name if name in packs.added else f"padding in {name}"
                yield f"has wrong {what}", int(differs.argmax())
