"""Attention as one operator of a compiled graph, which then depends on no sequence's length.

An operator can't keep a graph of its own, so its backward pass runs the attention again.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from arrowpack.torch import internals
from arrowpack.torch.engine.kernels import attention
from arrowpack.torch.engine.kernels.base import Layer
from arrowpack.torch.engine.packed import layout_of

_NUMBERS = "scaling", "dropout", "softcap"


def can_compile(layer: Layer) -> bool:
    """False if an option other than the sinks needs a gradient, which the operator would lose."""
    tensors = [value for name, value in layer.options.items() if name != "s_aux"]
    return not any(isinstance(value, Tensor) and value.requires_grad for value in tensors)


def compiled_attention(layer: Layer, handle: Tensor, *rows: Tensor) -> Tensor:
    sinks = layer.options.get("s_aux")
    settings = repr(
        (layer.home, layer.backend, layer.causal, layer.reach, layer.chunk, layer.has_blocks)
    )
    numbers = [float(layer.options.get(name) or 0) for name in _NUMBERS]
    tensors = [*rows] if sinks is None else [*rows, sinks]
    output: Tensor = _forward(tensors, handle, settings, numbers)[0]
    return output


def _run(tensors: list[Tensor], handle: Tensor, settings: str, numbers: list[float]) -> Tensor:
    query, key, value, *sinks = tensors
    home, backend, causal, reach, chunk, has_blocks = _parsed(settings)
    options: dict[str, Any] = {"scaling": None, "s_aux": sinks[0] if sinks else None}
    options |= {name: number for name, number in zip(_NUMBERS, numbers, strict=True) if number}
    module = internals.attention_stand_in(backend, causal, query, key, options["s_aux"])
    layer = Layer(module, home, backend, causal, reach, options, chunk, has_blocks)
    with torch.autocast(query.device.type, enabled=False):
        return attention(layer, layout_of(handle), query, key, value).contiguous()


_parsed = cache(ast.literal_eval)
_NO_REPLAY = torch.Tag.cudagraph_unsafe
"""A CUDA graph would replay the boundaries of the batch that it has recorded."""


@torch.library.custom_op(
    "arrowpack::attention", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded, _NO_REPLAY)
)
def _forward(
    tensors: list[Tensor], handle: Tensor, settings: str, numbers: list[float]
) -> tuple[Tensor, Tensor]:
    """The output, and the random state that gives its dropout again."""
    state = _random_state(tensors[0].device)
    return _run(tensors, handle, settings, numbers), state


@torch.library.custom_op("arrowpack::attention_backward", mutates_args=(), tags=(_NO_REPLAY,))
def _backward(
    tensors: list[Tensor],
    handle: Tensor,
    settings: str,
    numbers: list[float],
    state: Tensor,
    gradient: Tensor,
) -> list[Tensor]:
    with internals.autograd_in_operator(), _replaying(state, gradient.device):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        output = _run(leaves, handle, settings, numbers)
        found = torch.autograd.grad(output, leaves, gradient, materialize_grads=True)
    return [tensor.contiguous() for tensor in found]


@_forward.register_fake
def _forward_shapes(tensors: list[Tensor], *_: Any) -> tuple[Tensor, Tensor]:
    query, _key, value, *_sinks = tensors
    with internals.real_tensors():
        state_size = len(_random_state(query.device))
    state = torch.empty(state_size, dtype=torch.uint8, device="cpu")
    return query.new_empty(*query.shape[:2], value.shape[2]), state


@_backward.register_fake
def _backward_shapes(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, handle, *ctx.constants = inputs
    ctx.save_for_backward(handle, output[1], *tensors)


def _gradients(ctx: Any, gradient: Tensor, _state: Any) -> tuple[Any, ...]:
    handle, state, *tensors = ctx.saved_tensors
    return _backward(tensors, handle, *ctx.constants, state, gradient), None, None, None


_forward.register_autograd(_gradients, setup_context=_save)


def _random_state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    state: Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


def _set_random_state(state: Tensor, device: torch.device) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def _replaying(state: Tensor, device: torch.device) -> Iterator[None]:
    now = _random_state(device)
    _set_random_state(state, device)
    try:
        yield
    finally:
        _set_random_state(now, device)
