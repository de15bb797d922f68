"""Arrays of integers: offsets, ranges, and a check of what callers pass."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrowpack.errors import InvalidTypeError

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
    values: Ints = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
    return values


def integers(name: str, values: Any) -> NDArray[np.integer[Any]]:
    """A flat array of integers, in their own type."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise InvalidTypeError(f"Expected {name} to be flat, but found nested lists.") from None
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InvalidTypeError(
            f"Expected {name} to be a flat array of integers without nulls, but found "
            f"{array.dtype} of shape {array.shape}."
        )
    return np.ascontiguousarray(array if array.dtype.kind in "iu" else array.astype(np.int64))
