"""How inner loops are compiled."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

unsigned = np.uint64
"""With an index of this type, numba skips its test for a negative index."""

_F = TypeVar("_F", bound=Callable[..., Any])


class _Cache(FunctionCache):  # type: ignore[misc]
    """A cache that is damaged or can't be written costs time, but never stops a call."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        # numba would first load all that it can compile, for 0.3 s. Stored code needs the runtime.
        rtsys.initialize(context)
        try:
            return self._load_overload(signature, context)
        except Exception:  # unpickling can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *args: Any) -> None:
        with suppress(Exception):
            super().save_overload(*args)


def kernel(function: _F) -> _F:
    """Compile on first call, to run without the GIL. Kernels check no bounds: callers do."""
    compiled = numba.njit(nogil=True)(function)
    with suppress(RuntimeError):  # numba found no folder to cache in, as on a read-only system
        compiled._cache = _Cache(function)
    return cast(_F, compiled)


def inlined(function: _F) -> _F:
    """A helper that is compiled into the kernels that call it."""
    return cast(_F, numba.njit(inline="always")(function))
