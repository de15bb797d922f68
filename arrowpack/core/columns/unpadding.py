"""Finding the real tokens of rows that a tokenizer has padded."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arrowpack.core.columns.copying.blocks import block_ranges
from arrowpack.core.columns.copying.gather import Runs
from arrowpack.core.columns.index import Column, as_numpy
from arrowpack.errors import RowError, counting_rows_from
from arrowpack.util.arrays import Ints, offsets_of
from arrowpack.util.threads import map_in_order

ATTENTION_MASK = "attention_mask"
_CACHE_FACTOR = 16.0  # overstates a block's bytes, which keeps it small enough for the CPU cache


def is_all_ones(mask: pa.ChunkedArray) -> bool:
    """A quick test for the usual case. It reads the values in place, and may give a false no."""
    if not (pa.types.is_list(mask.type) or pa.types.is_large_list(mask.type)):
        return False
    for chunk in filter(len, mask.chunks):
        offsets = as_numpy(chunk.offsets)
        values = chunk.values[offsets[0] : offsets[-1]]
        if values.null_count or not pa.types.is_integer(values.type):
            return False
        numbers = as_numpy(values)
        if not numbers.min(initial=1) == numbers.max(initial=1) == 1:
            return False
    return True


def real_ranges(mask: Column, lengths: Ints) -> tuple[Ints, Ints]:
    """Where the run of ones starts in each row of an attention mask, and how long it is."""
    starts = np.zeros_like(lengths)
    counts = lengths.copy()

    def read(row_range: tuple[int, int]) -> None:
        rows = slice(*row_range)
        runs = Runs(mask.locations[rows], lengths[rows], int(lengths[rows].sum()))
        values = as_numpy(mask.gatherer.gather(runs))
        if not (values == 1).all():
            with counting_rows_from(rows.start):
                starts[rows], counts[rows] = _runs_of_ones(values, offsets_of(lengths[rows]))

    blocks = block_ranges(lengths * (mask.gatherer.value_bytes * _CACHE_FACTOR))
    list(map_in_order(read, blocks))
    return starts, counts


def _runs_of_ones(values: NDArray[Any], offsets: Ints) -> tuple[Ints, Ints]:
    is_real = values == 1
    is_other = ~is_real & (values != 0)
    if is_other.any():
        row = np.searchsorted(offsets, is_other.argmax(), "right") - 1
        raise _not_padding(row, f"the value {values[is_other][0]}")

    is_edge = np.ones(len(values) + 1, np.bool_)
    is_edge[1:-1] = is_real[1:] != is_real[:-1]
    is_edge[offsets] = True
    edges = np.flatnonzero(is_edge)
    real_runs = np.flatnonzero(is_real[edges[:-1]])
    rows = np.searchsorted(offsets, edges[real_runs], "right") - 1
    repeated = rows[1:][rows[1:] == rows[:-1]]
    if len(repeated):
        raise _not_padding(repeated[0], "a 0 between real tokens")

    starts = np.zeros(len(offsets) - 1, np.int64)
    counts = np.zeros_like(starts)
    starts[rows] = edges[real_runs] - offsets[rows]
    counts[rows] = np.diff(edges)[real_runs]
    return starts, counts


def _not_padding(row: Any, found: str) -> RowError:
    return RowError(
        f"Column {ATTENTION_MASK!r} has {found} in",
        row,
        ". It must have 1 on tokens, and 0 on padding at either end. Fix the row, or rename the "
        "column if it means something else.",
    )
