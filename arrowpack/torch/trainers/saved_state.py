"""Saving what a trainer's loss may change, so that an extra call of it leaves no trace.

A loss draws random numbers, records metrics, counts its calls, or fills a queue. Saving starts
at the trainer. It follows containers, the objects of the user's own code, and the variables that
the user's functions name. It doesn't look into the objects of other libraries.
"""

from __future__ import annotations

import copy
import inspect
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from arrowpack.torch import internals
from arrowpack.torch.trainers.methods import method_of

_DEPTH = 5
_THOROUGH_ITEMS = 1_000_000
_QUICK_ITEMS = 2000
"""How many values are looked at. Those near the trainer come first."""
_ELEMENTS = 1 << 26
"""How many elements of tensors and arrays are copied, if saving is thorough."""
_MANY_ITEMS = 1000
"""A longer container is data or a history. Only the end of a list is saved then."""
_CONSTANTS = {bool, float, int, str, type(None)}
_NOT_STATE = ("train_dataset", "eval_dataset", "data_collator", "processing_class")
_FRAMEWORKS = {"arrowpack", "builtins", "peft", "torch", "transformers"}
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class RandomState:
    """The global random states of Python, NumPy and torch."""

    def __init__(self, device: torch.device) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state()  # noqa: NPY002
        self._cpu = torch.get_rng_state()
        self._backend = torch.get_device_module(device)
        self._by_device = {
            used: self._backend.get_rng_state(used) for used in _accelerators(device)
        }

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)  # noqa: NPY002
        torch.set_rng_state(self._cpu)
        for device, state in self._by_device.items():
            self._backend.set_rng_state(state, device)


def _accelerators(device: torch.device) -> list[torch.device]:
    """Those that this process uses. A single process may run its model on all GPUs."""
    if device.type == "cpu":
        return []
    if device.type == "cuda" and not torch.distributed.is_initialized():
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [device]


class SavedState:
    """The random state and the trainer's own state. `restore` can be called several times.

    Without `is_thorough`, it is quick enough for each step, and skips modules and tensors.
    """

    def __init__(self, trainer: Any, is_thorough: bool) -> None:
        self.has_iterator = False
        """Whether the state has an iterator, which can't be put back."""
        self._is_thorough = is_thorough
        self._elements_left = _ELEMENTS if is_thorough else 0
        self._packages = {_package_of(base) for base in type(trainer).__mro__}
        self._steps: list[Callable[[], object]] = []
        self._seen = {id(trainer), *(id(getattr(trainer, name, None)) for name in _NOT_STATE)}
        self._on_restore(RandomState(trainer.accelerator.device).restore)
        methods = [method_of(trainer, name) for name in ("compute_loss", "training_step")]
        self._save([vars(trainer), *methods])

    def restore(self) -> None:
        with torch.no_grad():
            for step in self._steps:
                step()

    def _on_restore(self, step: Callable[..., object], *arguments: Any) -> None:
        self._steps.append(partial(step, *arguments))

    def _save(self, roots: list[Any]) -> None:
        items_left = _THOROUGH_ITEMS if self._is_thorough else _QUICK_ITEMS
        waiting = deque((root, _DEPTH) for root in roots)
        while waiting and items_left > 0:
            value, depth = waiting.popleft()
            if id(value) in self._seen:
                continue
            self._seen.add(id(value))
            parts = self._save_value(value)
            items_left -= len(parts)
            if depth:
                waiting.extend((part, depth - 1) for part in parts if type(part) not in _CONSTANTS)

    def _save_value(self, value: Any) -> list[Any]:
        """Save the value itself, and give the values that it holds."""
        match value:
            case dict() | list() | deque() | set() | tuple():
                return self._save_container(value)
            case torch.nn.Module():
                return self._save_modules(value) if self._is_thorough else []
            case Tensor():
                self._save_tensor(value)
            case np.ndarray() if value.flags.writeable and self._has_room(value.size):
                self._on_restore(np.copyto, value, value.copy())
            case torch.Generator() | np.random.RandomState():
                self._on_restore(value.set_state, value.get_state())
            case np.random.Generator():
                self._on_restore(setattr, value.bit_generator, "state", value.bit_generator.state)
            case random.Random() if not isinstance(value, random.SystemRandom):
                self._on_restore(value.setstate, value.getstate())
            case MethodType():
                return [value.__func__, value.__self__]
            case partial():
                return [value.func, value.args, value.keywords]
            case FunctionType() if not _is_installed(value.__module__):
                return self._save_variables(value)
            case Iterator() if not hasattr(value, "write"):  # a file is an iterator too
                self.has_iterator = True
            case _ if self._is_looked_into(type(value)) and hasattr(value, "__dict__"):
                return [vars(value)]
        return []

    def _has_room(self, elements: int) -> bool:
        if elements >= self._elements_left:
            return False
        self._elements_left -= elements
        return True

    def _is_looked_into(self, kind: type) -> bool:
        """Whether the class is the user's, or is from the library of the trainer's subclass."""
        package = _package_of(kind)
        if package in _FRAMEWORKS:
            return False
        return package in self._packages or not _is_installed(kind.__module__)

    def _save_container(self, values: Any) -> list[Any]:
        if len(values) > _MANY_ITEMS and not isinstance(values, deque):
            if isinstance(values, list):
                end = slice(len(values) - _MANY_ITEMS, None)
                self._on_restore(values.__setitem__, end, values[end])
            return []
        if isinstance(values, dict):
            self._on_restore(_refill_dict, values, dict(values))
            return list(values.values())
        items = list(values)
        if not isinstance(values, tuple):
            self._on_restore(_refill, values, items)
        return items[:_MANY_ITEMS]

    def _save_tensor(self, tensor: Tensor) -> None:
        is_plain = type(tensor) is Tensor and not tensor.is_meta and not tensor.is_inference()
        is_state = is_plain and not tensor.requires_grad and tensor.layout == torch.strided
        if not is_state:
            return
        if self._has_room(tensor.numel()):
            self._on_restore(_refill_tensor, tensor, tensor.clone())
        # A graph that has saved the tensor refuses it after a write, even of the same values.
        if self._is_thorough:
            self._on_restore(internals.set_version, tensor, internals.version_of(tensor))

    def _save_modules(self, root: torch.nn.Module) -> list[Any]:
        """Save buffers and attributes. Sharding replaces weights and `forward` within a call."""
        held: list[Any] = []
        for module in root.modules():
            buffers = dict(module.named_buffers(recurse=False))
            held += buffers.values()
            for hooks in internals.forward_hooks(module):
                held += hooks.values()
            if not any(map(self._is_looked_into, type(module).__mro__)):
                continue
            data = {name: value for name, value in vars(module).items() if _is_data(name, value)}
            self._on_restore(_refill_module, module, data | buffers)
            held += data.values()
            held.append(inspect.unwrap(type(module).forward))
        return held

    def _save_variables(self, function: FunctionType) -> list[Any]:
        """Save the variables of enclosing functions, and the globals that the function names."""
        held = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # the variable has no value yet
                held.append(cell.cell_contents)
                self._on_restore(setattr, cell, "cell_contents", cell.cell_contents)
        variables = function.__globals__
        named = {name: variables[name] for name in function.__code__.co_names if name in variables}
        self._on_restore(variables.update, named)
        return [*held, *named.values()]


@contextmanager
def without_trace(trainer: Any, saved: SavedState) -> Iterator[None]:
    """What the body changes is put back, and what it gives to `trainer.log` is dropped."""
    trainer.log = lambda *_, **__: None
    try:
        yield
    finally:
        saved.restore()


def copied(value: Any, of_tensor: Callable[[Tensor], Tensor] | None = None) -> Any:
    """A copy of nested containers, because a loss may take the labels out of its batch."""
    if isinstance(value, Tensor):
        return of_tensor(value) if of_tensor else value
    if type(value) in (list, tuple):
        return type(value)(copied(part, of_tensor) for part in value)
    if isinstance(value, MutableMapping):
        twin = copy.copy(value)
        for name, part in value.items():
            twin[name] = copied(part, of_tensor)
        return twin
    return value


def _package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


@cache
def _is_installed(module: str) -> bool:
    """False for the user's own code."""
    if module == "__main__":
        return False
    file = getattr(sys.modules.get(module), "__file__", None)
    return file is None or file.startswith(_INSTALLED) or module.startswith("arrowpack.")


def _is_data(name: str, value: Any) -> bool:
    is_of_torch = name in _attributes_of_any_module()
    is_weight = isinstance(value, Tensor) and value.requires_grad
    return not (is_of_torch or is_weight or callable(value) or name.startswith("arrowpack"))


@cache
def _attributes_of_any_module() -> frozenset[str]:
    return frozenset(vars(torch.nn.Module()))


def _refill_dict(values: dict[Any, Any], saved: dict[Any, Any]) -> None:
    for key in values.keys() - saved.keys():
        del values[key]
    for key, value in saved.items():
        if key not in values or values[key] is not value:
            values[key] = value


def _refill(values: Any, saved: list[Any]) -> None:
    if list(map(id, values)) == list(map(id, saved)):
        return
    values.clear()
    if isinstance(values, set):
        values.update(saved)
    else:
        values.extend(saved)


def _refill_tensor(tensor: Tensor, saved: Tensor) -> None:
    if tensor.shape == saved.shape and not torch.equal(tensor, saved):  # it may be read-only
        tensor.copy_(saved)


def _refill_module(module: torch.nn.Module, saved: dict[str, Any]) -> None:
    for name, value in list(vars(module).items()):
        # FSDP and DeepSpeed add private attributes in the first call.
        if name not in saved and _is_data(name, value) and not name.startswith("_"):
            delattr(module, name)
    for name, value in saved.items():
        if getattr(module, name, None) is not value:
            setattr(module, name, value)
