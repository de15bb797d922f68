"""Measuring what rounding explains, on the unchanged model and the user's batch.

Some values in the output of each layer are moved to the next number of their type, as if they had
been rounded the other way. All later roundings then fall differently too, and a router's near ties
may flip. That needs no higher precision, so it works with any kernel and in the same memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


@contextmanager
def other_rounding(models: Sequence[torch.nn.Module], draw: int) -> Iterator[None]:
    """Each number `draw` rounds in another way."""
    modules = dict.fromkeys(module for model in models for module in model.modules())
    layers = [module for module in modules if list(module.parameters(recurse=False))]
    with ExitStack() as stack:
        for seed, layer in enumerate(layers, draw * len(layers)):
            stack.enter_context(layer.register_forward_hook(partial(_round_again, seed)))
        if any(map(_sums_in_half_precision, layers)):
            stack.enter_context(_ExactEmbeddings())
        yield


def _sums_in_half_precision(layer: torch.nn.Module) -> bool:
    if not isinstance(layer, torch.nn.Embedding):
        return False
    return layer.weight.requires_grad and layer.weight.is_cpu and layer.weight.element_size() < 4


class _ExactEmbeddings(TorchFunctionMode):
    """A CPU sums an embedding's gradient in the weight's type, which drops small terms.

    That error is the same in any rounding, so only a sum in float32 shows it.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.nn.functional.embedding:
            return func(*args, **kwargs or {})
        ids, weight, *more = args
        return func(ids, weight.float(), *more, **kwargs or {}).to(weight.dtype)


def _round_again(seed: int, _layer: Any, _inputs: Any, output: Any) -> Any:
    if type(output) is not Tensor or not output.is_floating_point():
        return output
    # A checkpoint's second pass gets the same values. A policy that is its own reference doesn't.
    generator = torch.Generator(output.device).manual_seed(2 * seed + torch.is_grad_enabled())
    limit = torch.finfo(output.dtype).eps / 2
    error = torch.empty_like(output).uniform_(-limit, limit, generator=generator)
    return output + error.mul_(output.detach()).nan_to_num_(0, 0, 0)
