"""`pack`: validate, cut into pieces, plan, gather."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np
import pyarrow as pa

from arrowpack.batches import through_arrow
from arrowpack.columns.assemble import Assembly
from arrowpack.columns.sequences import Sequences
from arrowpack.columns.trained import count_untrained
from arrowpack.errors import counting_rows_from
from arrowpack.fingerprint import versioned
from arrowpack.options import Keywords, Options, Strategy
from arrowpack.planning.layout import Layout, lay_out
from arrowpack.planning.pieces import Pieces, account
from arrowpack.report import OnReport, Report, announce

if TYPE_CHECKING:
    from typing_extensions import Unpack


@versioned
def pack(
    table: Any,
    seq_length: SupportsIndex,
    strategy: Strategy = "bfd",
    *,
    on_report: OnReport | None = None,
    **options: Unpack[Keywords],
) -> Any:
    """Pack the rows of a table into rows of at most `seq_length` tokens.

    List columns are concatenated. Every other column becomes a list with a value for each piece.
    `seq_lengths` and `position_ids` are added, to tell the pieces apart.

    >>> rows = {"input_ids": [[1, 2], [3, 4, 5], [6]], "id": ["a", "b", "c"]}
    >>> for name, packs in pack(rows, seq_length=4).items():
    ...     print(name, packs)
    input_ids [[3, 4, 5, 6], [1, 2]]
    id [['b', 'c'], ['a']]
    seq_lengths [[3, 1], [2]]
    position_ids [[0, 1, 2, 0], [0, 1]]

    Args:
        table: A pyarrow `Table` or `RecordBatch`, a data frame, a dict of columns, or the batch
            that `Dataset.map` passes.
        seq_length: The capacity of a pack, from 1 to 2^24.
        strategy: How sequences are assigned to packs.
        on_report: Called with the `Report`.
        **options: See docs/reference.md.

    Returns:
        A dict for a plain dict, and a pyarrow `Table` for anything else.
    """
    parsed = Options.parse(seq_length, strategy, options)
    return through_arrow(table, lambda rows: pack_table(rows, parsed, on_report), parsed.carry)


def pack_table(
    table: pa.Table, options: Options, on_report: OnReport | None = None, first_row: int = 0
) -> pa.Table:
    with counting_rows_from(first_row):
        sequences = Sequences(table, options)
        layout = lay_out(sequences.lengths, options, sequences.groups)
    assembly = Assembly(sequences, layout, first_row)
    announce_if_due(assembly, on_report)
    return assembly.table()


def announce_if_due(assembly: Assembly, on_report: OnReport | None) -> None:
    """The report takes a look at the loss masks, so it is made only if someone will get it."""
    sequences, layout, options = assembly.sequences, assembly.layout, assembly.sequences.options
    if on_report or (options.overflow is None and layout.tokens < sequences.lengths.sum()):
        announce(report_of(sequences, layout), options, on_report)


def report_of(sequences: Sequences, layout: Layout) -> Report:
    bound = layout.lower_bound() if layout.lower_bound else None
    return replace(report_on(sequences, layout.pieces), packs=len(layout), lower_bound=bound)


def report_on(sequences: Sequences, pieces: Pieces, from_row: int = 0) -> Report:
    """What cutting did to the sequences from `from_row` on."""
    own = pieces
    if from_row:
        pieces = pieces.take(np.flatnonzero(pieces.rows >= from_row))
        own = pieces._replace(rows=pieces.rows - from_row)
    report = account(sequences.lengths[from_row:], own, sequences.options)
    return replace(report, sequences_untrained=count_untrained(sequences, pieces))
