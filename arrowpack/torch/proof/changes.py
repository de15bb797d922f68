"""Whether a model is still the one that was proved.

A `Snapshot` is quick enough for every call, and notices more than matters. If it has changed, the
`Structure` says whether a proof still holds.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress, count
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from arrowpack.torch import internals
from arrowpack.torch.engine.wrapper import assigned_forward

Copies = Mapping[torch.nn.Module, torch.nn.Module]
"""For each module of a model, the module that stands for it in a deep copy."""
_serials: weakref.WeakKeyDictionary[torch.nn.Module, int] = weakref.WeakKeyDictionary()
_next_serial = count()


class Snapshot:
    """A flat list of a model's modules, with what decides the code that a call of each one runs."""

    def __init__(self, model: torch.nn.Module) -> None:
        modules = list(model.modules())
        self._modules = list(map(weakref.ref, modules))  # so that `del model` frees the weights
        self._types = list(map(type, modules))
        self._classes = list({type(module) for module in modules})
        # For each module, which of its facts there are to read.
        self._can_run = [_can_run(module) for module in modules]
        self._has_config = ["config" in vars(module) for module in modules]
        self._is_custom = [_has_users_class(module) for module in modules]
        self._facts = self._read(modules)

    def is_current(self) -> bool:
        modules: list[Any] = [reference() for reference in self._modules]  # None if it was freed
        return list(map(type, modules)) == self._types and self._read(modules) == self._facts

    def _read(self, modules: Sequence[torch.nn.Module]) -> list[Any]:
        """`map` keeps most loops out of Python: a model with LoRA has thousands of modules."""
        attributes = [module.__dict__ for module in modules]
        layers = list(compress(attributes, self._can_run))
        children = map(dict.values, filter(None, map(itemgetter("_modules"), attributes)))
        hooks = chain.from_iterable(map(itemgetter(*internals.HOOKS), layers))
        forwards = [
            (id(layer), layer["forward"], layer.get(internals.UNHOOKED_FORWARD))
            for layer in layers
            if "forward" in layer
        ]
        return [
            [kind.forward for kind in self._classes],
            forwards,
            [
                (id(owner.get("config")), owner.get("is_causal"))
                for owner in compress(attributes, self._has_config)
            ],
            list(map(id, chain.from_iterable(children))),
            [key for held in filter(None, hooks) for key, hook in held.items() if _matters(hook)],
            list(chain.from_iterable(internals.global_hooks())),
            list(map(_switches, compress(modules, self._is_custom))),
            _precision(modules[0]),
        ]


class Structure(NamedTuple):
    """What a proof depends on. Hooks are not part of it, because each packed call watches them."""

    layers: list[Any]
    is_causal: bool | None
    """As the config sets it."""
    precision: tuple[torch.dtype, torch.device] | None
    """None for a sharded model, on which no other precision could be tried."""

    @classmethod
    def of(cls, model: torch.nn.Module) -> Structure:
        layers = [
            (
                _serial_of(module),
                type(module).forward,
                None if module is model else assigned_forward(module),
                vars(module).get("is_causal"),
                _switches(module) if _has_users_class(module) else None,
            )
            for module in model.modules()
            if not internals.is_plumbing(module)
        ]
        is_causal = getattr(internals.text_config(model), "is_causal", None)
        return cls(layers, is_causal, None if internals.is_sharded(model) else _precision(model))

    def for_copy(self, copies: Copies) -> Structure:
        serials = {_serial_of(module): _serial_of(twin) for module, twin in copies.items()}
        layers = [(serials.get(serial, serial), *facts) for serial, *facts in self.layers]
        return self._replace(layers=layers)

    def covers(self, now: Structure) -> bool:
        is_same = self.layers == now.layers and self.is_causal == now.is_causal
        return is_same and now.precision in (self.precision, None)


def users_parts(model: torch.nn.Module, classes: Iterable[type] = ()) -> Iterator[str]:
    """The names of the layers that run the user's code, except for those of these `classes`."""
    known = {kind.forward for kind in classes}  # type: ignore[attr-defined]
    for name, module in model.named_modules():
        is_custom = _has_users_class(module) and type(module).forward not in known
        forward = None if module is model else assigned_forward(module)
        is_patched = forward is not None and not internals.is_library_forward(module, forward)
        if is_custom or is_patched:
            yield name


def _serial_of(module: torch.nn.Module) -> int:
    """Unlike an `id`, no later module gets it."""
    return _serials.setdefault(module, next(_next_serial))


def _matters(hook: Any) -> bool:
    """Whether a hook is the user's or ours. Libraries add theirs anew, under TRL in each step."""
    return not internals.is_library_hook(hook) or internals.origin(hook).startswith("arrowpack.")


def _can_run(module: torch.nn.Module) -> bool:
    """False for a container such as `ModuleDict`. It has no `forward`, so its hooks never run."""
    return type(module).forward is not torch.nn.Module.forward or "forward" in vars(module)


def _has_users_class(module: torch.nn.Module) -> bool:
    return not internals.is_library_forward(module, type(module).forward)


def _switches(module: torch.nn.Module) -> list[bool]:
    """Whether each plain setting is on. A counter then changes only once."""
    return [
        bool(value)
        for name, value in vars(module).items()
        if name != "training" and (value is None or isinstance(value, bool | int | float))
    ]


def _precision(model: torch.nn.Module) -> tuple[torch.dtype, torch.device] | None:
    weight = next(model.parameters(), None)
    return None if weight is None else (weight.dtype, weight.device)
