"""Machine operations that numba doesn't offer. They can be called only from kernels.

Addresses are plain int64 values. They let one compiled kernel read any number of Arrow buffers of
any type; the caller keeps those buffers alive and has checked every range.
"""

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_BYTE, _INT32, _INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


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
