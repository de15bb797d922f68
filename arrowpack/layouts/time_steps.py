"""The layout of PyTorch's `PackedSequence`: all first steps, then all second steps, and so on.

In a time step, the longest sequence is first. `batch_sizes[t]` counts those with a step `t`.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from arrowpack.errors import InvalidValueError
from arrowpack.util.arrays import Ints, integers, offsets_of
from arrowpack.util.jit import kernel, memcpy, unsigned


def lengths_from_batch_sizes(batch_sizes: ArrayLike) -> Ints:
    """Return the length of each sequence of a `PackedSequence`, longest first.

    >>> lengths_from_batch_sizes([3, 2, 2, 1])
    array([4, 3, 1])

    Args:
        batch_sizes: The `batch_sizes` of the `PackedSequence`. A list works too, without torch.
    """
    sizes = integers("batch_sizes", batch_sizes).astype(np.int64)
    if (sizes < 1).any() or (np.diff(sizes) > 0).any():
        raise InvalidValueError(
            "Expected batch_sizes that are positive and never increase, but found "
            f"{np.array2string(sizes, threshold=8)}."
        )
    return transposed(sizes)


def transposed(descending: Ints) -> Ints:
    """How many are above 0, above 1, and so on. It turns lengths into batch sizes, and back."""
    return np.searchsorted(-descending, -np.arange(descending.max(initial=0)))


def reordered(steps: NDArray[Any], lengths: Ints, order: Ints, to_time: bool) -> NDArray[Any]:
    """From sequence by sequence to time step by time step, or back. `order` is longest first."""
    steps = np.ascontiguousarray(steps)
    result, width = np.empty_like(steps), steps.itemsize * math.prod(steps.shape[1:])
    by_row, by_time = (steps, result) if to_time else (result, steps)
    descending, starts = lengths[order], offsets_of(lengths)[order]
    times = offsets_of(transposed(descending))
    _reorder(by_row.ctypes.data, by_time.ctypes.data, width, starts, descending, times, to_time)
    return result


@kernel
def _reorder(
    by_row: int, by_time: int, width: int, starts: Ints, lengths: Ints, times: Ints, to_time: bool
) -> None:
    for rank in range(len(lengths)):
        for time in range(lengths[rank]):
            in_row = by_row + (starts[rank] + time) * width
            in_time = by_time + (times[unsigned(time)] + rank) * width
            target, source = (in_time, in_row) if to_time else (in_row, in_time)
            # With a constant size, the copy of a single number needs no call.
            if width == 4:
                memcpy(target, source, 4)
            elif width == 8:
                memcpy(target, source, 8)
            else:
                memcpy(target, source, width)
