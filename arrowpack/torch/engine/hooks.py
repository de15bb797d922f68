"""Hooks that were added after the proof. They may watch a packed call, but not edit it."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from arrowpack.torch import internals
from arrowpack.torch.engine.sequences import CantPackError


class Hook(NamedTuple):
    layer: str
    hooks: dict[int, Any]
    """The module's own dict, which has this hook under `key`."""
    key: int
    editing: set[int]
    """The keys of all hooks that were seen to edit."""

    def refusal(self) -> CantPackError:
        return CantPackError(
            f"a hook on {self.layer} that edits its values",
            "If it treats each token alone, call enable_packing again to prove that.",
        )

    @contextmanager
    def watched(self) -> Iterator[None]:
        hook = self.hooks[self.key]
        thread = threading.get_ident()

        def watch(module: torch.nn.Module, *values: Any) -> Any:
            if threading.get_ident() != thread:
                return hook(module, *values)
            before = internals.leaves_and_versions(values)
            result = hook(module, *values)
            after = internals.leaves_and_versions([values, result])
            known = {(id(leaf), version) for leaf, version in [*before, (None, None)]}
            if any((id(leaf), version) not in known for leaf, version in after):
                self.editing.add(self.key)
                raise self.refusal()
            return result

        self.hooks[self.key] = watch
        try:
            yield
        finally:
            if self.hooks.get(self.key) is watch:
                self.hooks[self.key] = hook


class LaterHooks:
    def __init__(self) -> None:
        self._first_key = internals.next_hook_key()
        self._editing: set[int] = set()

    def found_in(self, backbone: torch.nn.Module) -> list[Hook]:
        """Raises if one of them is known to need the caller's rows."""
        found = []
        for name, module in backbone.named_modules():
            for hooks in internals.forward_hooks(module) if name else ():
                for key, function in hooks.items():
                    if internals.is_peft_hook(function):
                        raise CantPackError("adapters that differ by row or by token")
                    if key >= self._first_key and not internals.is_library_hook(function):
                        found.append(Hook(name, hooks, key, self._editing))
        for hook in found:
            if hook.key in self._editing:
                raise hook.refusal()
        return found
