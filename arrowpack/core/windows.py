"""Regrouping a stream of tables into windows whose edges depend on the rows alone."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from arrowpack.core.columns.digest import NULL, keys_of, starts_group
from arrowpack.core.columns.index import lengths_of
from arrowpack.core.columns.schema import roles_of
from arrowpack.core.columns.sizes import extra_bytes, is_wide
from arrowpack.core.columns.tokens import refuse_batch_dimension
from arrowpack.core.columns.validity import check_buffers
from arrowpack.errors import Arg, InvalidValueError
from arrowpack.options import NO_LIMIT, Options
from arrowpack.util.arrays import offsets_of

SMALL_WINDOW = 1 << 20  # for work that doesn't need a large window
_MAX_OVERRUN = 1 << 26


def row_limit(tokens: int) -> int:
    """Rows cost memory too, so very short or empty ones end a window early."""
    return max(tokens // 16, 1 << 16)


def byte_limit(tokens: int) -> int:
    """So do wide rows, such as those that carry images. See `extra_bytes`."""
    return min(max(4 * tokens, 1 << 24), NO_LIMIT)


def windows(
    tables: Iterable[pa.Table], options: Options, tokens: int, rows: int | None = None
) -> Iterator[tuple[pa.Table, bool]]:
    """A window ends with the row that brings it to `tokens` tokens, `rows` rows or the
    `byte_limit`, or with the last row of that row's group. `rows` is the `row_limit` by default.

    Yields each window, and whether it is the last. At that moment, the last table read is the one
    that holds the first row of the next window.
    """
    is_first = True
    for window, is_last in _windows(tables, options, tokens, rows):
        if is_first:
            refuse_batch_dimension(window, roles_of(window.schema, options).column)
        is_first = False
        yield window, is_last
        del window  # before the next is read


def _windows(
    tables: Iterable[pa.Table], options: Options, tokens: int, rows: int | None
) -> Iterator[tuple[pa.Table, bool]]:
    held: list[pa.Table] = []
    rows = rows or row_limit(tokens)
    tokens_left, rows_left, bytes_left = tokens, rows, byte_limit(tokens)
    last_key = NULL
    for table in tables:
        check_buffers(table)
        roles = roles_of(table.schema, options)
        lengths = lengths_of(roles.column, table.column(roles.column))
        in_streams = sum(lengths_of(name, table.column(name)) for name in roles.streams)
        ends, byte_ends = offsets_of(lengths + in_streams), np.zeros(len(table) + 1, np.int64)
        if tokens < NO_LIMIT and is_wide(table.schema, roles):
            check_buffers(table, full=True)
            per_row, per_token = extra_bytes(table, roles, lengths)
            byte_ends = offsets_of(per_row + per_token * lengths)
        start, may_start = 0, None
        if options.group_by is not None and len(table):
            keys = keys_of(table, options.group_by)
            may_start = np.append(np.flatnonzero(starts_group(keys, last_key)), len(table))
            last_key = int(keys[-1])
        while True:
            by_tokens = int(np.searchsorted(ends, int(ends[start]) + tokens_left))
            by_bytes = int(np.searchsorted(byte_ends, int(byte_ends[start]) + bytes_left))
            stop = max(start, min(by_tokens, by_bytes, start + rows_left))
            if may_start is not None and stop < len(table):
                stop = int(may_start[np.searchsorted(may_start, stop)])
            if stop >= len(table):
                break
            held.append(table.slice(start, stop - start))
            yield _join_and_clear(held), False
            start, tokens_left, rows_left, bytes_left = stop, tokens, rows, byte_limit(tokens)
        if start < len(table):
            held.append(table.slice(start))
            tokens_left -= int(ends[-1] - ends[start])
            rows_left -= len(table) - start
            bytes_left -= int(byte_ends[-1] - byte_ends[start])
        if options.group_by is not None and -tokens_left > _MAX_OVERRUN:
            raise InvalidValueError(
                f"A group of adjacent rows with the same {options.group_by!r} has over "
                f"{_MAX_OVERRUN:,} tokens. Is that the right column for ",
                Arg("group_by"),
                "?",
            )
    if held:
        yield _join_and_clear(held), True


def _join_and_clear(tables: list[pa.Table]) -> pa.Table:
    # Types that were inferred from Python values differ where a batch had only empty lists.
    joined = pa.concat_tables(tables, promote_options="permissive")
    tables.clear()
    return joined
