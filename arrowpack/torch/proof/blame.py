"""Finding the layer at which a packed call goes wrong. Layers are given by their names."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

Record = dict[str, tuple[torch.Tensor | None, torch.Tensor | None]]
"""The first input and output of each layer, in the order in which the layers ended."""


def failing_layer(backbone: torch.nn.Module, error: Exception) -> str:
    names = {id(module): name for name, module in backbone.named_modules()}
    owners: list[Any] = [
        frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    inside = [owner for owner in owners if id(owner) in names]
    # A projection fails because of what the layer around it gave it.
    parents = [owner for owner in inside if next(owner.children(), None) is not None]
    return names[id(parents[-1])] if parents else ""


def recorded(backbone: torch.nn.Module, run: Callable[[], object]) -> Record:
    record: Record = {}

    def note(name: str, _module: Any, args: Any, kwargs: Any, output: Any) -> None:
        outputs = output if isinstance(output, tuple) else [output]
        record.setdefault(name, (_first([*args, *kwargs.values()]), _first(outputs)))

    with ExitStack() as stack:
        for name, module in backbone.named_modules():
            stack.enter_context(module.register_forward_hook(partial(note, name), with_kwargs=True))
        run()
    return record


def differing_layer(packed: Record, ordinary: Record, differ: Callable[[Any, Any], bool]) -> str:
    """The first layer that gets the right input, and gives another output."""
    for name, (given, output) in packed.items():
        right_input, right_output = ordinary.get(name, (None, None))
        if differ(output, right_output) and not differ(given, right_input):
            return name
    return ""


def _first(values: Any) -> torch.Tensor | None:
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    return next((tensor.detach().clone() for tensor in tensors), None)


def described(backbone: torch.nn.Module, name: str) -> str:
    kind = type(backbone.get_submodule(name)).__name__
    return f"its layer {name} ({kind})" if name else kind
