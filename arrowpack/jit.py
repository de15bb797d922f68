"""How inner loops are compiled."""

import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock as _lock
from numpy.typing import NDArray

Ints = NDArray[np.int64]
"""Kernels take contiguous, writable int64 arrays alone, so that each is compiled once."""

unsigned = np.uint64
"""An index of this type spares a hot loop numba's test for a negative one."""

_F = TypeVar("_F", bound=Callable[..., Any])

if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would wait for that thread for ever.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def kernel(function: _F) -> _F:
    """Compile on first call, to run without the GIL. Kernels check no bounds: callers do."""
    try:
        return cast(_F, numba.njit(nogil=True, cache=True)(function))
    except RuntimeError:  # numba found no folder to cache in, as on a read-only system
        return cast(_F, numba.njit(nogil=True)(function))


def inlined(function: _F) -> _F:
    """A helper that is compiled into the kernels that call it."""
    return cast(_F, numba.njit(inline="always")(function))


def offsets_of(lengths: Ints) -> Ints:
    """Where each of `lengths` starts when they are laid end to end, then their total."""
    offsets = np.empty(len(lengths) + 1, np.int64)
    offsets[0] = 0
    np.add.accumulate(lengths, out=offsets[1:])
    return offsets


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """`range(start, start + length)` for each pair, concatenated."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
