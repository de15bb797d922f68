"""Regrouping a stream of tables into windows whose edges depend on the rows alone."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from arrowpack.columns.index import check_buffers, lengths_of
from arrowpack.columns.schema import roles_of
from arrowpack.errors import InvalidValueError
from arrowpack.jit import offsets_of
from arrowpack.options import Options, integer

DEFAULT_WINDOW = 1 << 23


def parse_window(window: Any) -> int | None:
    """A number of tokens, or None for `"all"`."""
    if not isinstance(window, str):
        return integer("window", window, 1, 1 << 60)
    if window != "all":
        raise InvalidValueError(f"window must be a number of tokens or 'all', not {window!r}.")
    return None


def row_limit(tokens: int) -> int:
    """Rows cost memory too, so very short or empty ones end a window early."""
    return max(tokens // 16, 1 << 16)


def windows(
    tables: Iterable[pa.Table], options: Options, tokens: int, rows: int
) -> Iterator[tuple[pa.Table, bool]]:
    """A window ends with the row that brings it to `tokens` tokens or to `rows` rows.

    Each comes with whether it is the last. It is yielded while the table with its next row is the
    latest one read.
    """
    held: list[pa.Table] = []
    tokens_left, rows_left = tokens, rows
    for table in tables:
        check_buffers(table)
        column = roles_of(table.schema, options).column
        ends = offsets_of(lengths_of(column, table.column(column)))
        start = 0
        while True:
            by_tokens = int(np.searchsorted(ends, int(ends[start]) + tokens_left))
            stop = max(start, min(by_tokens, start + rows_left))
            if stop >= len(table):
                break
            held.append(table.slice(start, stop - start))
            yield _drained(held), False
            start, tokens_left, rows_left = stop, tokens, rows
        if start < len(table):
            held.append(table.slice(start))
            tokens_left -= int(ends[-1] - ends[start])
            rows_left -= len(table) - start
    if held:
        yield _drained(held), True


def _drained(tables: list[pa.Table]) -> pa.Table:
    # Types that were inferred from Python values differ where a batch had only empty lists.
    joined = pa.concat_tables(tables, promote_options="permissive")
    tables.clear()
    return joined
