"""Reading a shard window by window, with its rows checked, numbered and cut into pieces."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from arrowpack.core.columns.sequences import Sequences
from arrowpack.core.planning.pieces import Pieces
from arrowpack.core.windows import SMALL_WINDOW, windows
from arrowpack.errors import counting_rows_from
from arrowpack.jobs.reading.shard_reader import Reader
from arrowpack.options import Options


class Window(NamedTuple):
    first_row: int
    """The number of its first row in the corpus. `pieces` count rows from there."""
    table: pa.Table
    sequences: Sequences
    pieces: Pieces


def scan(
    reader: Reader, options: Options, window: int = SMALL_WINDOW, tokens_before: int = 0
) -> Iterator[Window]:
    """An error in a row names its file. See `cut` for `tokens_before`."""
    first_row = reader.first_row
    with reader:
        for table, _ in windows(reader, options, window):
            with counting_rows_from(first_row):
                sequences = Sequences(table, options)
                pieces = sequences.cut(tokens_before)
            yield Window(first_row, table, sequences, pieces)
            first_row += len(table)
            tokens_before += int(options.aligned(sequences.lengths).sum())
