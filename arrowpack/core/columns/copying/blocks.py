"""Output is made in blocks of rows: the unit of threading, of memory and of Arrow chunks."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arrowpack.core.columns.copying.gather import OffsetOverflowError
from arrowpack.util.threads import map_in_order

BLOCK_BYTES = 16 << 20

Build = Callable[[int, int], pa.RecordBatch]


def block_count(size: float) -> int:
    """How many equal blocks of about `BLOCK_BYTES` or less these bytes make."""
    count = math.ceil(size / BLOCK_BYTES)
    return count + -count % 4 if count > 1 else count  # divides evenly among 2 or 4 threads


def block_ranges(
    row_bytes: NDArray[np.floating[Any]], edges: Sequence[int] = ()
) -> list[tuple[int, int]]:
    """Divide rows into blocks. A block also ends at each of `edges`."""
    if not len(row_bytes):
        return []
    ends = np.cumsum(row_bytes)
    count = block_count(ends[-1])
    cuts = np.searchsorted(ends, np.arange(1, count) * (ends[-1] / max(count, 1))) + 1
    return list(pairwise(np.unique([0, *cuts, *edges, len(ends)]).tolist()))


def build_blocks(build: Build, row_ranges: list[tuple[int, int]]) -> Iterator[pa.RecordBatch]:
    """`build(start, stop)` for each range, in order, on several threads."""
    return chain.from_iterable(
        map_in_order(lambda row_range: _within_offsets(build, *row_range), row_ranges)
    )


def _within_offsets(build: Build, start: int, stop: int) -> list[pa.RecordBatch]:
    # Blocks are sized by average bytes, so a few huge strings can still overflow one.
    try:
        return [build(start, stop)]
    except OffsetOverflowError:
        if stop - start == 1:
            raise
    middle = (start + stop) // 2
    return _within_offsets(build, start, middle) + _within_offsets(build, middle, stop)
