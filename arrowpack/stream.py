"""`pack_stream`: packing a window at a time, and carrying loose packs from one to the next."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex

import numpy as np
import pyarrow as pa

from arrowpack.columns.assemble import Assembly
from arrowpack.columns.schema import roles_of
from arrowpack.columns.sequences import Sequences
from arrowpack.errors import InvalidTypeError, InvalidValueError, counting_rows_from
from arrowpack.jit import Ints
from arrowpack.options import ALL, Keywords, Options, Strategy
from arrowpack.planning.layout import Layout, place, shuffled
from arrowpack.planning.pieces import Pieces, cut
from arrowpack.report import OnReport, Report, announce
from arrowpack.table import report_of, report_on
from arrowpack.windows import DEFAULT_WINDOW, parse_window, row_limit, windows

if TYPE_CHECKING:
    from typing_extensions import Unpack


def pack_stream(
    batches: Iterable[pa.RecordBatch | pa.Table],
    seq_length: SupportsIndex,
    strategy: Strategy = "bfd",
    *,
    window: SupportsIndex | Literal["all"] = DEFAULT_WINDOW,
    on_report: OnReport | None = None,
    **options: Unpack[Keywords],
) -> Iterator[pa.RecordBatch]:
    """Pack a stream of record batches in bounded memory.

    The packs depend on the rows alone, not on how they were cut into batches.

    >>> batches = [pa.record_batch({"input_ids": [row]}) for row in ([1, 2], [3, 4, 5], [6])]
    >>> pa.Table.from_batches(pack_stream(batches, seq_length=4))["input_ids"].to_pylist()
    [[3, 4, 5, 6], [1, 2]]

    Args:
        batches: Record batches or tables of one schema.
        seq_length: The capacity of a pack, from 1 to 2^24.
        strategy: How sequences are assigned to packs.
        window: How many tokens are read and planned at a time. `"all"` holds the whole stream.
        on_report: Called with the `Report` when the stream ends.
        **options: See docs/reference.md.
    """
    parsed = Options.parse(seq_length, strategy, options)
    return _announced(_tables(batches), parsed, parse_window(window) or ALL, on_report)


def packed_schema(
    schema: pa.Schema,
    seq_length: SupportsIndex,
    strategy: Strategy = "bfd",
    **options: Unpack[Keywords],
) -> pa.Schema:
    """The schema that packing gives to input of this schema, for engines that ask for it first.

    >>> packed_schema(pa.schema({"input_ids": pa.list_(pa.int32()), "id": pa.string()}), 512).names
    ['input_ids', 'id', 'seq_lengths', 'position_ids']
    """
    if not isinstance(schema, pa.Schema):
        raise InvalidTypeError(f"Expected a pyarrow Schema, not {type(schema).__name__}.")
    return roles_of(schema, Options.parse(seq_length, strategy, options)).packed


def pack_windows(
    tables: Iterable[pa.Table],
    options: Options,
    window: int,
    on_report: OnReport,
    first_row: int = 0,
) -> Iterator[pa.RecordBatch]:
    """The packs of all `tables`. `on_report` gets a report for each window; their sum is true."""
    carried: list[pa.Table] = []
    numbers: Ints = np.empty(0, np.int64)  # the input row of each carried piece
    group_ids = numbers  # and its group
    for rows, is_last in windows(tables, options, window):
        # Carried pieces come first, as sequences of their own. They fit, so they aren't cut again.
        old = len(numbers)
        with counting_rows_from(first_row - old):
            sequences = Sequences(pa.concat_tables([*carried, _plain(rows, options)]), options)
            groups = sequences.groups
            if groups is not None:  # carried groups that now lie side by side may have equal keys
                groups = groups._replace(ids=np.append(group_ids, groups.ids[old:] + old))
            layout = place(cut(sequences.lengths, options, groups), options, groups)
        numbers = np.concatenate([numbers, np.arange(first_row, first_row + len(rows))])
        first_row += len(rows)

        loose = np.empty(0, np.int64) if is_last else _loose_packs(layout, options, window)
        done = shuffled(layout.take(np.delete(np.arange(len(layout)), loose)), options)
        if is_last and not carried:
            on_report(report_of(sequences, layout))
        else:
            on_report(replace(report_on(sequences, layout.pieces, from_row=old), packs=len(done)))
        yield from Assembly(sequences, done, numbers).batches()
        if is_last:
            return

        pieces = layout.pieces.take(np.sort(layout.take(loose).order))
        carried, numbers = [sequences.extract(pieces)], numbers[pieces.rows]
        if groups is not None:
            group_ids = np.unique(groups.ids[pieces.rows], return_inverse=True)[1]
        del rows, sequences, groups  # before the next window is read


def _loose_packs(layout: Layout, options: Options, window: int) -> Ints:
    """The packs that the next window may fill better: the emptiest, up to a budget of tokens."""
    fills = layout.fills(options)
    loose = np.flatnonzero(fills < options.room)
    if options.keeps_order:
        return loose[np.flatnonzero(loose == len(layout) - 1)]
    loose = loose[np.argsort(fills[loose], kind="stable")]
    # Small windows need much carried over to do well; large ones don't, and it costs them memory.
    budget = max(window // 4, min(window, 1 << 21), options.seq_length)
    # Long lists of tiny pieces are bounded like a window's rows.
    pieces = np.cumsum(np.diff(layout.offsets)[loose])
    return loose[(np.cumsum(fills[loose]) <= budget) & (pieces <= row_limit(window))]


def _plain(table: pa.Table, options: Options) -> pa.Table:
    """With the list types that carried pieces have, so that the two can be joined."""
    if table.schema == roles_of(table.schema, options).pieces:
        return table
    sequences = Sequences(table, options)
    return sequences.extract(Pieces.whole(sequences.lengths))


def _announced(
    tables: Iterable[pa.Table], options: Options, window: int, on_report: OnReport | None
) -> Iterator[pa.RecordBatch]:
    total, warned = Report(seq_length=options.seq_length), 0

    def add(report: Report) -> None:
        nonlocal total, warned
        total += report
        if total.tokens_dropped and not warned:  # at once, since a stream may never end
            announce(total, options, None)
            warned = total.tokens_dropped

    yield from pack_windows(tables, options, window, add)
    if total.tokens_dropped > warned:
        announce(total, options, None)
    if on_report is not None:
        on_report(total)


def _tables(batches: Any) -> Iterator[pa.Table]:
    schema, row = None, 0
    for batch in [batches] if isinstance(batches, pa.Table | pa.RecordBatch) else batches:
        if not isinstance(batch, pa.Table | pa.RecordBatch):
            raise InvalidTypeError(
                f"pack_stream takes pyarrow record batches or tables, not {type(batch).__name__}."
            )
        if schema is None:
            schema = batch.schema
        elif batch.schema != schema:
            raise InvalidValueError(
                f"The batch that starts at row {row} has the columns {_columns(batch.schema)}, but "
                f"the first has {_columns(schema)}. Cast all batches to one schema."
            )
        row += len(batch)
        yield batch if isinstance(batch, pa.Table) else pa.Table.from_batches([batch])


def _columns(schema: pa.Schema) -> str:
    return ", ".join(f"{field.name!r} ({field.type})" for field in schema)
