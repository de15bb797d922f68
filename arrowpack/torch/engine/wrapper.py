"""`Forward`: what stands in for the `forward` of one module.

It is no hook, because PEFT and sentence-transformers call `forward` directly. It holds its module
weakly, so that `del model` frees the weights at once.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import torch

from arrowpack.torch import internals
from arrowpack.torch.pickles import restore


class Call(NamedTuple):
    """One call of a module's `forward`."""

    module: Any
    given: dict[str, Any]
    """All arguments, by name."""
    ordinary: Callable[..., Any]
    """The module's own `forward`."""
    original: Any
    """The module, or the one of which it is a replica of `DataParallel`."""
    is_positional: bool = False
    """Whether the first argument came by position."""


class Handler(Protocol):
    @property
    def columns(self) -> Sequence[str]:
        """Names to add to the signature, by which `Trainer` chooses the columns to keep."""

    @property
    def is_active(self) -> bool: ...

    def handle(self, call: Call) -> Any: ...


@internals.uncompiled
def argument_names(module: torch.nn.Module) -> tuple[str, ...]:
    return _names_after_self(type(module).forward)


@cache
def _names_after_self(method: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(method).parameters)[1:]


class Forward:
    def __init__(self, module: Any, handler: Handler, previous: Any, original: Any = None) -> None:
        """`previous` is what was assigned to the module's `forward`, if anything."""
        self.handler = handler
        self.previous = previous
        self._module = weakref.ref(module)
        self._original = weakref.ref(module if original is None else original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._module(), args, kwargs)

    @property
    def __func__(self) -> Callable[..., Any]:
        """As in a bound method. accelerate wraps this, and binds the result again."""

        def forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._call(module, args, kwargs)

        signature = self.__signature__
        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        vars(forward)["__signature__"] = signature.replace(
            parameters=[first, *signature.parameters.values()]
        )
        return forward

    def _call(self, module: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        ordinary = self.previous or partial(type(module).forward, module)
        if not self.handler.is_active or internals.is_recording_graph():
            return ordinary(*args, **kwargs)
        names = argument_names(module)[: len(args)] if args else ()
        if len(names) < len(args) or "args" in names:  # a subclass that only passes them on
            return ordinary(*args, **kwargs)
        given = dict(zip(names, args, strict=True)) | kwargs
        return self.handler.handle(Call(module, given, ordinary, self._original(), bool(args)))

    @property
    def __signature__(self) -> inspect.Signature:
        module: Any = self._module()
        signature = inspect.signature(self.previous or partial(type(module).forward, module))
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
            for name in self.handler.columns
            if name.isidentifier() and name not in signature.parameters
        ]
        by_kind = sorted(
            [*signature.parameters.values(), *added], key=lambda parameter: parameter.kind
        )
        return signature.replace(parameters=by_kind)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, ("forward", self._module(), self.handler, self.previous)


class Replicator:
    """Gives each replica of `DataParallel` a `Forward`. A copy would call the original module."""

    def __init__(self, module: Any, handler: Handler) -> None:
        self._module = weakref.ref(module)
        self.handler = handler

    def __call__(self) -> Any:
        module = self._module()
        replica = getattr(type(module), internals.REPLICATE)(module)
        replica.forward = Forward(replica, self.handler, None, module)
        return replica

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, ("replicator", self._module(), self.handler)


def handler_of(module: torch.nn.Module) -> Handler | None:
    replicator = vars(module).get(internals.REPLICATE)
    return replicator.handler if isinstance(replicator, Replicator) else None


def assigned_forward(module: torch.nn.Module) -> Any:
    """What others have assigned to the module's `forward`, if anything. A method is unbound."""
    forward = vars(module).get(_slot(module))
    if isinstance(forward, Forward):
        forward = forward.previous
    if getattr(forward, "__self__", None) is module:
        forward = forward.__func__  # type: ignore[union-attr]
    return None if forward is type(module).forward else forward


def is_installed(module: torch.nn.Module) -> bool:
    """Whether a call of the module goes to a `Forward` first."""
    return isinstance(vars(module).get(_slot(module)), Forward)


def install(module: torch.nn.Module, handler: Handler) -> None:
    attributes = vars(module)
    name = _slot(module)
    attributes[name] = Forward(module, handler, attributes.get(name))
    attributes[internals.REPLICATE] = Replicator(module, handler)


def _slot(module: torch.nn.Module) -> str:
    """The attribute that has the module's `forward`, inside accelerate's hook if it has one."""
    is_hooked = internals.is_accelerate_forward(vars(module).get("forward"))
    return internals.UNHOOKED_FORWARD if is_hooked else "forward"


def uninstall(module: torch.nn.Module) -> None:
    """If a later wrapper holds the `Forward`, it stays there, and its handler must be inactive."""
    attributes = vars(module)
    del attributes[internals.REPLICATE]
    for name in ("forward", internals.UNHOOKED_FORWARD):
        forward = attributes.get(name)
        if isinstance(forward, Forward) and (forward.previous or name == "forward"):
            del attributes[name]
            if forward.previous:
                attributes[name] = forward.previous
