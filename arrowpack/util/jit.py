"""How inner loops are compiled."""

import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock as _lock

unsigned = np.uint64
"""With an index of this type, numba skips its test for a negative index."""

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
