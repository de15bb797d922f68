"""Recording the packed outputs of a loss's calls of its models, and giving them again."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from arrowpack.torch.engine.wrapper import Call
from arrowpack.torch.trainers.saved_state import RandomState, copied


class Tape:
    """The calls of the first pass of a loss, in their order."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._calls: list[RecordedCall] = []
        self._passes = 0
        self._position = 0

    def rewind(self) -> None:
        """Call this before each pass."""
        self._passes += 1
        self._position = 0

    def recording_of(self, call: Call) -> RecordedCall | None:
        """None if the first pass made another call at this place."""
        if self._passes == 1:
            self._calls.append(RecordedCall(call, self._device))
            return self._calls[-1]
        position = self._position
        self._position += 1
        if position < len(self._calls) and self._calls[position].is_of(call):
            return self._calls[position]
        return None


class RecordedCall:
    """The `Recording` of one call."""

    def __init__(self, call: Call, device: torch.device) -> None:
        self._module = call.module
        self._given = copied(call.given, Tensor.clone)
        self._device = device
        self._output: Any = None
        self._random_state: RandomState | None = None

    def is_of(self, call: Call) -> bool:
        return call.module is self._module and _is_same_argument(call.given, self._given)

    def keep(self, output: Any) -> None:
        if self._random_state is None:
            self._output = copied(output, _detached)
            self._random_state = RandomState(self._device)

    def replay(self) -> Any:
        if self._random_state is None:
            return None
        self._random_state.restore()  # as if the model had drawn its dropout again
        return copied(self._output, _detached)


def _detached(tensor: Tensor) -> Tensor:
    """A trainer scales the loss in place. It gets the values of tokens only as unpacked copies."""
    return tensor.detach().clone() if tensor.ndim == 0 else tensor.detach()


def _is_same_argument(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.device == second.device and torch.equal(first, second)
    if isinstance(first, dict) and isinstance(second, dict):
        return _is_same_argument(list(first.items()), list(second.items()))
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_is_same_argument, first, second))
    if isinstance(first, int | float | str) and isinstance(second, int | float | str):
        return first == second
    return first is second
