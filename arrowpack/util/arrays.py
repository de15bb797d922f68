"""Offsets and ranges over arrays of integers."""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
"""Kernels take only contiguous, writable int64 arrays, so that each is compiled once."""


def offsets_of(lengths: Ints) -> Ints:
    """Where each item starts when items of these lengths are concatenated, then the total."""
    offsets = np.empty(len(lengths) + 1, np.int64)
    offsets[0] = 0
    np.add.accumulate(lengths, out=offsets[1:])
    return offsets


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """`range(start, start + length)` for each pair, concatenated."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
