"""Compiling, autograd and the dispatcher of torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils._python_dispatch import TorchDispatchMode

Function = TypeVar("Function", bound=Callable[..., Any])
DispatchMode: Any = TorchDispatchMode


def is_in_place(operation: Any) -> bool:
    return bool(operation._schema.is_mutable)


def version_of(tensor: Tensor) -> int:
    """autograd's count of the writes to a tensor."""
    return tensor._version


def set_version(tensor: Tensor, version: int) -> None:
    """Only for a tensor that has the values of that version again."""
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def is_in_function_transform() -> bool:
    """Whether `vmap`, `grad` or another function of `torch.func` led to this call."""
    return bool(torch._C._are_functorch_transforms_active())


def uncompiled(function: Function) -> Function:
    """Like `torch.compiler.disable`, which would take a second to import the compiler."""
    return cast(Function, _disable_dynamo(function))


def is_recording_graph() -> bool:
    """Whether torch traces or exports a graph, which would keep the layout of its one example.

    It reads the flag, because torch 2.11 and older compile `is_exporting()` to True.
    """
    is_tracing = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return bool(is_tracing or torch.compiler._is_exporting_flag)


@contextmanager
def autograd_in_operator() -> Iterator[None]:
    """The body of a custom operator runs below autograd."""
    keys = torch._C.DispatchKey
    with ExitStack() as stack:
        for name in ("AutogradFunctionality", "ADInplaceOrView"):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(getattr(keys, name), False))
        stack.enter_context(torch.enable_grad())
        yield


def real_tensors() -> AbstractContextManager[Any]:
    """Inside, new tensors have values, even while the compiler traces with fake ones."""
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    return unset_fake_temporarily()


def assert_on_device(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def is_in_backward_pass() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def saved_tensors_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    """The innermost hooks that pack and unpack what a backward pass keeps, if there are any."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def unchanged_base(tensor: Tensor) -> Tensor | None:
    """The tensor of which this is a view, or itself. None if it has been changed in place."""
    if tensor._version:
        return None
    return tensor if tensor._base is None else tensor._base
