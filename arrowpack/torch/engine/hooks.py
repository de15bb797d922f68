"""The user's hooks. Any may watch a packed call. One may edit it only if the proof saw it edit."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Set
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from arrowpack.torch import internals
from arrowpack.torch.engine.sequences import CantPackError


class Hook(NamedTuple):
    layer: str
    hooks: dict[int, Any]
    """The dict that has this hook under `key`."""
    key: int
    editing: set[int]
    """The keys of all hooks that were seen to edit."""

    def refusal(self) -> CantPackError:
        return CantPackError(
            f"a hook on {self.layer} that edits its values",
            "If it treats each token alone, call enable_packing again to prove that.",
        )

    def watched(self) -> AbstractContextManager[None]:
        """Inside this context, the hook raises if it gives a new value, or writes to one."""

        def watch(hook: Any, module: torch.nn.Module, *values: Any) -> Any:
            before = internals.leaves_and_versions(values)
            result = hook(module, *values)
            after = internals.leaves_and_versions([values, result])
            known = {(id(leaf), version) for leaf, version in [*before, (None, None)]}
            if any((id(leaf), version) not in known for leaf, version in after):
                self.editing.add(self.key)
                raise self.refusal()
            return result

        return self._wrapped(watch)

    def compared(self) -> AbstractContextManager[None]:
        """Note whether the hook changes a number. A hook that adds 0 is not proved by a trial."""

        def compare(hook: Any, module: torch.nn.Module, *values: Any) -> Any:
            before = [tensor.clone() for tensor in _tensors(values)]
            result = hook(module, *values)
            for tensor in _tensors([values, result]):
                if not any(torch.equal(tensor, old) for old in before):
                    self.editing.add(self.key)
            return result

        return self._wrapped(compare)

    def silenced(self) -> AbstractContextManager[None]:
        return self._wrapped(lambda *_: None)

    @contextmanager
    def _wrapped(self, wrapper: Callable[..., Any]) -> Iterator[None]:
        hook = self.hooks[self.key]
        thread = threading.get_ident()

        def wrapped(*args: Any) -> Any:
            return wrapper(hook, *args) if threading.get_ident() == thread else hook(*args)

        wrapped.__module__ = internals.origin(hook)  # it is still the user's hook
        self.hooks[self.key] = wrapped
        try:
            yield
        finally:
            if self.hooks.get(self.key) is wrapped:
                self.hooks[self.key] = hook


class HookWatch:
    """The hooks of one model, as `find` last saw them."""

    def __init__(self) -> None:
        self.sees_head = False
        """Whether a hook of the user is on the backbone as a whole, or on a layer after it."""
        self._hooks: list[Hook] = []
        self._editing: set[int] = set()
        self._obstacle: str | None = None

    def find(self, model: torch.nn.Module, backbone: torch.nn.Module) -> None:
        layers = set(backbone.modules()) - {backbone}
        others = set(model.modules()) - layers - {model}
        self.sees_head = any(_users_hooks(internals.hooks_of(module)) for module in others)
        self._hooks = list(_forward_hooks(backbone, self._editing))
        self._obstacle = None
        forward_hooks = (hook.hooks[hook.key] for hook in self._hooks)
        if any(map(internals.is_peft_hook, forward_hooks)):
            self._obstacle = "adapters that differ by row or by token"
        if any(_users_hooks(internals.backward_hooks(layer)) for layer in layers):
            self._obstacle = "a backward hook, which would get the packed row"

    def unproved(self, proved: Set[int]) -> list[Hook]:
        """The hooks that may only watch. It raises if a hook is known to need the caller's rows."""
        if self._obstacle is not None:
            raise CantPackError(self._obstacle)
        hooks = [hook for hook in self._hooks if hook.key not in proved]
        for hook in hooks:
            if hook.key in self._editing:
                raise hook.refusal()
        return hooks


def hook_keys(model: torch.nn.Module) -> frozenset[int]:
    """The keys of the user's forward hooks on the layers of a model."""
    return frozenset(hook.key for hook in _forward_hooks(model, set()))


def editing_hooks(backbone: torch.nn.Module, run: Callable[[], object]) -> frozenset[int]:
    """The keys of the hooks that change a value during `run`, which is skipped without hooks."""
    editing: set[int] = set()
    hooks = list(_forward_hooks(backbone, editing))
    with ExitStack() as stack:
        for hook in hooks:
            stack.enter_context(hook.compared())
        if hooks:
            run()
    return frozenset(editing)


@contextmanager
def only_hooks(model: torch.nn.Module, keys: Set[int]) -> Iterator[None]:
    """The user's other hooks don't run, so a trial that the user didn't ask for records nothing."""
    with ExitStack() as stack:
        for hook in _forward_hooks(model, set()):
            if hook.key not in keys:
                stack.enter_context(hook.silenced())
        yield


def _forward_hooks(model: torch.nn.Module, editing: set[int]) -> Iterator[Hook]:
    """The user's forward hooks on the layers inside a model, and on all modules."""
    places = [("every module", internals.global_hooks())]
    places += [(name, internals.forward_hooks(layer)) for name, layer in model.named_modules()]
    for name, dicts in places:
        if name:
            for hooks, key in _users_hooks(dicts):
                yield Hook(name, hooks, key, editing)


def _users_hooks(dicts: tuple[dict[int, Any], ...]) -> list[tuple[dict[int, Any], int]]:
    return [
        (hooks, key)
        for hooks in dicts
        for key, function in hooks.items()
        if not internals.is_library_hook(function)
    ]


def _tensors(values: Any) -> list[torch.Tensor]:
    leaves = internals.leaves_and_versions(values)
    return [leaf for leaf, _ in leaves if isinstance(leaf, torch.Tensor)]
