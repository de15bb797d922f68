"""How inner loops are compiled, and the machine operations that numba doesn't offer them.

The operations can be called only from kernels. Their addresses are plain int64 values, so one
kernel can read any number of Arrow buffers of any type. The caller keeps those buffers alive, and
has checked every range.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import intrinsic

unsigned = np.uint64
"""With an index of this type, numba skips its test for a negative index."""

_F = TypeVar("_F", bound=Callable[..., Any])
_BYTE, _INT32, _INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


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


def _operation(arity: int, result: Any) -> Callable[[Callable[..., Any]], Callable[..., int]]:
    """Turn `emit(builder, *int64 values)` into a function that kernels can call."""

    def decorate(emit: Callable[..., Any]) -> Callable[..., int]:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            value = emit(builder, *values)
            return context.get_dummy_value() if result is types.void else value

        typed = result(*[types.int64] * arity), lower
        declare = [
            lambda _: typed,
            lambda _, a: typed,
            lambda _, a, b: typed,
            lambda _, a, b, c: typed,
        ][arity]
        return cast(Callable[..., int], intrinsic(declare))

    return decorate


def _load(builder: Any, address: Any, llvm_type: Any) -> Any:
    return builder.load(builder.inttoptr(address, llvm_type.as_pointer()), align=1)


@_operation(1, types.int64)
def load_byte(builder: Any, address: Any) -> Any:
    return builder.zext(_load(builder, address, _BYTE), _INT64)


@_operation(1, types.int64)
def load_int32(builder: Any, address: Any) -> Any:
    return builder.sext(_load(builder, address, _INT32), _INT64)


@_operation(1, types.int64)
def load_int64(builder: Any, address: Any) -> Any:
    return _load(builder, address, _INT64)


@_operation(3, types.void)
def memcpy(builder: Any, target: Any, source: Any, size: Any) -> None:
    pointers = [builder.inttoptr(address, cgutils.voidptr_t) for address in (target, source)]
    cgutils.raw_memcpy(builder, *pointers, size, 1)


@_operation(2, types.void)
def copy_line(builder: Any, target: Any, source: Any) -> None:
    """Copy 64 bytes, without a call or a branch."""
    line = ir.VectorType(_INT64, 8)
    pointer = builder.inttoptr(target, line.as_pointer())
    builder.store(_load(builder, source, line), pointer, align=1)


@_operation(2, types.void)
def stream_line(builder: Any, target: Any, source: Any) -> None:
    """Copy 64 bytes to an aligned target, bypassing the caches, so the target isn't read first.

    Other threads see such stores only after a `fence`.
    """
    line = ir.VectorType(_INT64, 8)
    pointer = builder.inttoptr(target, line.as_pointer())
    store = builder.store(_load(builder, source, line), pointer, align=64)
    store.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))


@_operation(0, types.void)
def fence(builder: Any) -> None:
    builder.fence("seq_cst")


@_operation(1, types.void)
def prefetch(builder: Any, address: Any) -> None:
    """Start loading a cache line. Any address is safe."""
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    for_reading, into_every_cache, as_data = _INT32(0), _INT32(3), _INT32(1)
    pointer = builder.inttoptr(address, cgutils.voidptr_t)
    builder.call(function, [pointer, for_reading, into_every_cache, as_data])


@_operation(1, types.int64)
def lowest_bit(builder: Any, word: Any) -> Any:
    """The index of the lowest set bit."""
    return builder.cttz(word, cgutils.false_bit)
