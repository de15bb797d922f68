"""`pack_stream`: packing a window at a time. Unfilled packs are planned again with the next."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, SupportsIndex

import numpy as np
import pyarrow as pa

from arrowpack.core.columns.assemble import Assembly
from arrowpack.core.columns.schema import roles_of
from arrowpack.core.columns.sequences import Sequences
from arrowpack.core.pack import cutting_report, full_report, without_untrained_packs
from arrowpack.core.planning.pack_plan import PackPlan, assign, shuffled
from arrowpack.core.planning.pieces import cut
from arrowpack.core.stream_input import ArrowStream, tables_of
from arrowpack.core.windows import byte_limit, row_limit, windows
from arrowpack.errors import InvalidTypeError, counting_rows_from
from arrowpack.options import (
    DEFAULT_WINDOW,
    NO_LIMIT,
    PACKING_OPTIONS,
    WINDOW,
    Keywords,
    Options,
    Strategy,
    parse_window,
)
from arrowpack.report import EQUAL_PAIRS, UNTRAINED_PACKS, OnReport, Report, deliver_report, summed
from arrowpack.util.arrays import Ints
from arrowpack.util.declare import with_options

if TYPE_CHECKING:
    from typing_extensions import Unpack


@with_options(PACKING_OPTIONS | {"window": WINDOW})
def pack_stream(
    batches: ArrowStream | Iterable[pa.RecordBatch | ArrowStream],
    seq_length: SupportsIndex,
    strategy: Strategy = "bfd",
    *,
    window: SupportsIndex | str = DEFAULT_WINDOW,
    on_report: OnReport | None = None,
    **options: Unpack[Keywords],
) -> Iterator[pa.RecordBatch]:
    """Pack a stream of record batches in bounded memory.

    The packs depend only on the rows, not on how the rows were cut into batches. The packs of each
    window are shuffled, unless `seed=None`.

    >>> batches = [pa.record_batch({"input_ids": [row]}) for row in ([1, 2], [3, 4, 5], [6])]
    >>> pa.Table.from_batches(pack_stream(batches, 4, seed=None))["input_ids"].to_pylist()
    [[3, 4, 5, 6], [1, 2]]

    Args:
        batches: Record batches, tables or data frames of one schema. Or one object with the Arrow
            stream protocol, such as a DuckDB relation.
        on_report: A function to call with the `Report`, when the stream ends.

    Returns:
        An iterator of pyarrow `RecordBatch`.
    """
    parsed = Options.for_reading_in_order(seq_length, strategy, options)
    tokens = parse_window("window", window)
    parsed.require_one_plan(tokens)
    return _pack_and_report(tables_of(batches), parsed, tokens or NO_LIMIT, on_report)


@with_options(PACKING_OPTIONS)
def packed_schema(
    schema: pa.Schema,
    seq_length: SupportsIndex,
    strategy: Strategy = "bfd",
    **options: Unpack[Keywords],
) -> pa.Schema:
    """Return the schema of the packs, without packing anything.

    Engines such as Spark ask for the schema of the output first.

    >>> packed_schema(pa.schema({"input_ids": pa.list_(pa.int32()), "id": pa.string()}), 512).names
    ['input_ids', 'id', 'seq_lengths', 'position_ids']

    Args:
        schema: The pyarrow `Schema` of the input.

    Returns:
        The pyarrow `Schema` of the output.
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
    is_only: bool = True,
    exact: bool = True,
) -> Iterator[pa.RecordBatch]:
    """The packs of all `tables`. `on_report` gets a report per window; only the sum is exact.

    `is_only` is False if the tables are one of several shards.
    """
    leftover: list[pa.Table] = []
    numbers: Ints = np.empty(0, np.int64)  # the input row of each leftover piece
    group_ids = numbers  # and its group
    for rows, is_last in windows(tables, options, window):
        # Leftover pieces come first, as whole sequences. They fit, so they aren't cut again.
        old = len(numbers)
        with counting_rows_from(first_row - old):
            sequences = Sequences(
                pa.concat_tables([*leftover, _with_plain_lists(rows, options)]), options
            )
            groups = sequences.groups
            if groups is not None:  # leftover groups that are now adjacent may have equal keys
                groups = groups._replace(ids=np.append(group_ids, groups.ids[old:] + old))
            pieces = cut(sequences.lengths, options, groups, sequences.budgets, sequences.prefixes)
            plan = assign(pieces, options, groups, sequences.prefixes, not (is_only and is_last))
        numbers = np.concatenate([numbers, np.arange(first_row, first_row + len(rows))])
        first_row += len(rows)

        unfilled = (
            np.empty(0, np.int64) if is_last else _packs_to_plan_again(sequences, plan, window)
        )
        done = shuffled(plan.take(np.delete(np.arange(len(plan)), unfilled)), options)
        if is_last and not leftover:
            report = full_report(sequences, plan, exact)
        else:
            report = cutting_report(sequences, plan.pieces, old, exact)
            report = replace(report, packs=len(done), tokens_shared=done.tokens_shared)
        done, left_out = without_untrained_packs(sequences, done)
        on_report(left_out.applied_to(report))
        yield from Assembly(sequences, done, numbers).batches()
        if is_last:
            return
        is_only = False

        pieces = plan.pieces.take(np.sort(plan.take(unfilled).order))
        leftover, numbers = [sequences.extract(pieces)], numbers[pieces.rows]
        if groups is not None:
            group_ids = np.unique(groups.ids[pieces.rows], return_inverse=True)[1]
        del rows, sequences, groups  # before the next window is read


def _packs_to_plan_again(sequences: Sequences, plan: PackPlan, window: int) -> Ints:
    """The packs that the next window may fill better: the emptiest, up to a budget of tokens."""
    options = sequences.options
    fills = plan.fills(options)
    shares, budgets = fills / options.max_piece_length, plan.pieces.budgets
    if budgets is not None:
        sizes, capacities = budgets.in_units(plan.pieces.lengths, options)
        # A pack that is full in one budget may still take a sequence that is empty in it.
        shares = (plan.totals(sizes) / capacities).mean(axis=1)
        fills = fills + plan.totals(budgets.tokens())
    if plan.shared is not None:  # leftover pieces are held as whole sequences
        fills = fills + plan.totals(plan.shared)
    unfilled = np.flatnonzero(shares < 1)
    if options.keeps_order:
        return unfilled[np.flatnonzero(unfilled == len(plan) - 1)]
    unfilled = unfilled[np.argsort(shares[unfilled], kind="stable")]
    # Small windows need a large leftover to pack well. For large ones it only costs memory.
    budget = max(window // 4, min(window, 1 << 21), options.seq_length)
    # The number of leftover pieces has the same limit as a window's rows.
    pieces = np.cumsum(np.diff(plan.offsets)[unfilled])
    extra = plan.totals(sequences.extra_bytes(plan.pieces))
    fits = (np.cumsum(fills[unfilled]) <= budget) & (pieces <= row_limit(window))
    return unfilled[fits & (np.cumsum(extra[unfilled]) <= byte_limit(window) // 2)]


def _with_plain_lists(table: pa.Table, options: Options) -> pa.Table:
    """Convert to the list types of leftover pieces, so that the two can be concatenated."""
    if table.schema == roles_of(table.schema, options).pieces:
        return table
    sequences = Sequences(table, options)
    return sequences.extract(sequences.whole())


def _pack_and_report(
    tables: Iterable[pa.Table], options: Options, window: int, on_report: OnReport | None
) -> Iterator[pa.RecordBatch]:
    total, warned = summed([], options), (0, 0, 0)

    def warn_of_new_losses() -> None:
        nonlocal warned
        dropped = total.tokens_dropped + sum(use.total_dropped for use in total.budgets.values())
        losses = dropped, total.notes.get(EQUAL_PAIRS, 0), total.notes.get(UNTRAINED_PACKS, 0)
        if losses != warned:
            deliver_report(total, options, None)
            warned = losses

    def add(report: Report) -> None:
        nonlocal total
        total += report
        if not any(warned):  # at once, since a stream may never end
            warn_of_new_losses()

    yield from pack_windows(tables, options, window, add, exact=on_report is not None)
    warn_of_new_losses()
    if on_report is not None:
        on_report(total)
