"""`pack`: validate, cut into pieces, plan, gather."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex

import numpy as np
import pyarrow as pa

from arrowpack.core.batches import through_arrow
from arrowpack.core.columns.assemble import Assembly
from arrowpack.core.columns.digest import digest_rows
from arrowpack.core.columns.schema import has_pairs
from arrowpack.core.columns.sequences import Sequences
from arrowpack.core.columns.tokens import refuse_batch_dimension
from arrowpack.core.columns.trained import count_trained, has_target, untrained_pieces
from arrowpack.core.planning.pack_plan import PackPlan
from arrowpack.core.planning.pieces import Pieces, count_cuts
from arrowpack.errors import Arg, InvalidValueError, counting_rows_from
from arrowpack.options import PACKING_OPTIONS, Keywords, Options, Strategy
from arrowpack.report import (
    EQUAL_PAIRS,
    LEFT_OUT_PACKS,
    PADDING,
    UNTRAINED_PACKS,
    OnReport,
    Report,
    deliver_report,
)
from arrowpack.util.declare import with_options
from arrowpack.util.fingerprint import versioned
from arrowpack.util.in_map import is_in_map

if TYPE_CHECKING:
    from typing_extensions import Unpack


@versioned
@with_options(PACKING_OPTIONS)
def pack(
    table: Any,
    seq_length: SupportsIndex,
    strategy: Strategy = "bfd",
    *,
    on_report: OnReport | None = None,
    **options: Unpack[Keywords],
) -> Any:
    """Pack the rows of a table into rows of at most `seq_length` tokens.

    Each output row is a pack. A pack holds several pieces: whole sequences, or parts of long ones.
    List columns are joined end to end. Every other column becomes a list with one value for each
    piece. The new columns `seq_lengths` and `position_ids` tell the pieces apart.

    >>> rows = {"input_ids": [[1, 2], [3, 4, 5], [6]], "id": ["a", "b", "c"]}
    >>> for name, packs in pack(rows, seq_length=4).items():
    ...     print(name, packs)
    input_ids [[3, 4, 5, 6], [1, 2]]
    id [['b', 'c'], ['a']]
    seq_lengths [[3, 1], [2]]
    position_ids [[0, 1, 2, 0], [0, 1]]

    Args:
        table: A pyarrow `Table` or `RecordBatch`, a data frame, a dict of columns, a list of row
            dicts, or the batch that `Dataset.map` passes.
        on_report: A function to call with the `Report`.

    Returns:
        A dict for a plain dict, and a pyarrow `Table` for anything else.
    """
    parsed = Options.parse(seq_length, strategy, options)

    def pack_rows(rows: pa.Table) -> pa.Table:
        _refuse_in_map(rows.schema, parsed)
        return pack_table(rows, parsed, on_report)

    return through_arrow(table, pack_rows, parsed.carry)


def _refuse_in_map(schema: pa.Schema, options: Options) -> None:
    """A batch shows neither where it starts in the dataset, nor whether its last group goes on."""
    are_pairs = options.group_by == "pair" and has_pairs(schema)  # a cut pair is found later
    if options.group_by is not None and not are_pairs:
        harm = "it would cut groups apart"
        option = Arg("group_by", options.group_by)
    elif options.row_index is not None:
        harm = "the row numbers would start again in each batch"
        option = Arg("row_index", options.row_index)
    else:
        return
    if is_in_map():
        raise InvalidValueError(
            f"map cuts a dataset into batches by rows, so {harm}. Call "
            "arrowpack.pack_dataset(dataset, seq_length, ",
            option,
            ") instead of map.",
        )


def pack_table(
    table: pa.Table, options: Options, on_report: OnReport | None = None, first_row: int = 0
) -> pa.Table:
    with counting_rows_from(first_row):
        sequences = Sequences(table, options)
        refuse_batch_dimension(table, sequences.roles.column)
        plan = sequences.plan()
    assembly = Assembly(sequences, plan, first_row)
    report_if_needed(assembly, on_report)
    return assembly.table()


def report_if_needed(assembly: Assembly, on_report: OnReport | None) -> None:
    """A report reads the loss masks, so make one only for a callback or a warning."""
    sequences, plan, options = assembly.sequences, assembly.plan, assembly.sequences.options
    truncated = options.overflow is None and plan.pieces.lengths.sum() < sequences.lengths.sum()
    may_spoil = options.group_by is not None or options.overflow == "split"
    if on_report or truncated or may_spoil or options.budgets:
        deliver_report(full_report(sequences, plan, bool(on_report)), options, on_report)


def full_report(sequences: Sequences, plan: PackPlan, exact: bool = True) -> Report:
    """Without `exact`, the report has only what a warning needs, which is faster."""
    bound = plan.lower_bound() if plan.lower_bound and exact else None
    report = cutting_report(sequences, plan.pieces, exact=exact)
    return replace(report, packs=len(plan), tokens_shared=plan.tokens_shared, lower_bound=bound)


def cutting_report(
    sequences: Sequences, pieces: Pieces, from_row: int = 0, exact: bool = True
) -> Report:
    """What cutting did to the sequences from `from_row` on."""
    renumbered = pieces
    budgets = sequences.budgets and sequences.budgets.take(slice(from_row, None))
    if from_row:
        pieces = pieces.take(np.flatnonzero(pieces.rows >= from_row))
        renumbered = pieces._replace(rows=pieces.rows - from_row)
    options, untrained = sequences.options, untrained_pieces(sequences, pieces)
    notes = Counter(
        {EQUAL_PAIRS: _count_equal_pairs(sequences, pieces), PADDING: sequences.padding}
    )
    if options.overflow == "split" and len(untrained) and not options.needs_targets:
        rows, lengths = pieces.rows[untrained], pieces.lengths[untrained]
        fills_pack = (lengths == options.max_piece_length) & (lengths < sequences.lengths[rows])
        notes[UNTRAINED_PACKS] = int(fills_pack.sum())
    return replace(
        count_cuts(sequences.lengths[from_row:], renumbered, options, budgets),
        column=sequences.roles.column,
        sequences_untrained=len(untrained),
        tokens_trained=count_trained(sequences, pieces) if exact else None,
        notes=dict(+notes),
    )


def _count_equal_pairs(sequences: Sequences, pieces: Pieces) -> int:
    """The neighbours in a group that are equal only because they were cut."""
    if sequences.groups is None:
        return 0
    rows, lengths = pieces.rows, pieces.lengths
    is_cut = lengths < sequences.lengths[rows]
    groups = sequences.groups.ids[rows]
    firsts = np.flatnonzero(
        (groups[:-1] == groups[1:]) & (lengths[:-1] == lengths[1:]) & (is_cut[:-1] | is_cut[1:])
    )
    if not len(firsts):
        return 0
    count = 0
    column = [sequences.roles.column]
    for batch in sequences.in_batches(pieces.take(firsts)):
        sides = (sequences.extract(pieces.take(firsts[batch] + side)) for side in (0, 1))
        count += int(np.equal(*(digest_rows(side.select(column)) for side in sides)).sum())
    return count


class LeftOut(NamedTuple):
    """The packs of a plan that have no trained token, and are not written."""

    packs: int = 0
    tokens: int = 0
    tokens_shared: int = 0
    tokens_trained: int = 0
    """A piece's first token may be marked as trained, but nothing predicts it."""

    def applied_to(self, report: Report) -> Report:
        """From the report of the whole plan, that of the packs which are written."""
        if not self.packs:
            return report
        trained = report.tokens_trained
        return replace(
            report,
            packs=report.packs - self.packs,
            tokens_out=report.tokens_out - self.tokens,
            tokens_shared=report.tokens_shared - self.tokens_shared,
            tokens_trained=None if trained is None else trained - self.tokens_trained,
            notes=report.notes | {LEFT_OUT_PACKS: self.packs},
            lower_bound=None,
        )


def without_untrained_packs(sequences: Sequences, plan: PackPlan) -> tuple[PackPlan, LeftOut]:
    """The packs that give a loss, and the counts of the others."""
    if not sequences.options.needs_targets:
        return plan, LeftOut()
    is_kept = plan.totals(has_target(sequences, plan.pieces).astype(np.int64)) > 0
    if is_kept.all():
        return plan, LeftOut()
    others = plan.take(np.flatnonzero(~is_kept))
    pieces = plan.pieces.take(others.order)
    trained = count_trained(sequences, pieces)
    left_out = LeftOut(len(others), int(pieces.lengths.sum()), others.tokens_shared, trained)
    return plan.take(np.flatnonzero(is_kept)), left_out
