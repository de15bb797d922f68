"""Running our code around a method of one trainer, without a subclass."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from arrowpack.torch.internals import LOSS_METHODS


class TrainerReference:
    """A weak reference, so that a model doesn't keep its trainer and the optimiser's state alive.

    In a deep copy of the trainer, it refers to the copy.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = weakref.ref(trainer)

    def __call__(self) -> Any:
        return self._trainer()

    def __deepcopy__(self, memo: dict[int, Any]) -> TrainerReference:
        twin = memo.get(id(self()))
        return self if twin is None else TrainerReference(twin)


class Override:
    """Stands in for a method of one trainer, and calls `around(method, ...)`."""

    def __init__(self, trainer: Any, name: str, around: Callable[..., Any]) -> None:
        self._trainer = TrainerReference(trainer)
        self._name = name
        self._around: Callable[..., Any] | None = around
        self._previous = vars(trainer).get(name)
        setattr(trainer, name, self)

    @property
    def __wrapped__(self) -> Any:
        """The method that the trainer had. `inspect.signature` follows this name."""
        if self._previous is not None:
            return self._previous
        trainer = self._trainer()
        return getattr(type(trainer), self._name).__get__(trainer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._around is None:
            return self.__wrapped__(*args, **kwargs)
        return self._around(self.__wrapped__, *args, **kwargs)

    def remove(self) -> None:
        """If other code has wrapped this since, it stays there and only passes calls on."""
        self._around = None
        attributes = vars(self._trainer())
        if attributes.get(self._name) is not self:
            return
        if self._previous is None:
            del attributes[self._name]
        else:
            attributes[self._name] = self._previous


def method_of(trainer: Any, name: str) -> Any:
    """The trainer's method without our overrides, or None."""
    method = getattr(trainer, name, None)
    while isinstance(method, Override):
        method = method.__wrapped__
    return method


def is_stock(trainer: Any, *names: str) -> bool:
    """Whether each of these methods is missing, or is the one of transformers or TRL."""
    methods = (method_of(trainer, name) for name in names)
    homes = (str(getattr(method, "__module__", "")) for method in methods if method is not None)
    return all(home.startswith(("transformers.", "trl.trainer.")) for home in homes)


def has_stock_loss(trainer: Any) -> bool:
    """Whether all code between the model's layers and the loss is that of a library."""
    has_function = getattr(trainer, "compute_loss_func", None) is not None
    home = type(trainer.model).__module__
    has_stock_model = home.startswith(("transformers.", "peft.", "torch."))
    return has_stock_model and not has_function and is_stock(trainer, *LOSS_METHODS)


def on_any_rank(trainer: Any, *flags: bool) -> list[bool]:
    """For each flag, whether a rank has set it. All ranks must call this together."""
    accelerator = trainer.accelerator
    if accelerator.num_processes == 1:
        return list(flags)
    counts = torch.tensor(flags, dtype=torch.int32, device=accelerator.device)
    return [count > 0 for count in accelerator.reduce(counts, "sum").tolist()]
