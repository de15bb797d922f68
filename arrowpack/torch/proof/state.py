"""Changing a model for a trial, and leaving no trace of it."""

from __future__ import annotations

import random
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from arrowpack.torch import internals

_SMALL_BUFFER = 1 << 20


class _RunningTrials(threading.local):
    trials = 0


_thread = _RunningTrials()


def is_on_trial() -> bool:
    """Whether this thread is running a trial, in which a model's patch does nothing."""
    return _thread.trials > 0


@contextmanager
def without_patches() -> Iterator[None]:
    """In this thread, each model runs as if arrowpack had not changed it."""
    _thread.trials += 1
    try:
        yield
    finally:
        _thread.trials -= 1


@contextmanager
def on_trial(model: torch.nn.Module, config: Any) -> Iterator[None]:
    """Evaluation mode, without compiling. Then the model and the random state are restored."""
    devices = {
        weight.device for weight in model.parameters() if weight.device.type not in ("cpu", "meta")
    }
    kind = next((device.type for device in devices), "cuda")
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(
            torch.random.fork_rng([device.index for device in devices], device_type=kind)
        )
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(restoring(model))
        stack.enter_context(_restoring_weights(model))
        stack.enter_context(without_patches())
        # RWKV would rescale its weights in place.
        stack.enter_context(changed(model, config, {"rescale_every": 0}))
        # `eval` may install kernels, or merge an adapter into the weights.
        for module in model.modules():
            vars(module)["training"] = False
            internals.remove_peft_hooks(module)
        internals.skip_running_autocast(model, kind if devices else "cpu")
        _copy_buffers(model)
        _vary_constants(model)
        yield


@contextmanager
def without_noise(model: torch.nn.Module) -> Iterator[None]:
    """Inside, dropout and each other setting of noise is 0."""
    with ExitStack() as stack:
        for settings, name in list(internals.noise_settings(model)):
            stack.callback(settings.__setitem__, name, settings[name])
            settings[name] = 0.0
        yield


@contextmanager
def in_training(model: torch.nn.Module, training: bool = True) -> Iterator[None]:
    """Training mode, without noise or checkpoints, and on copies of the running statistics."""
    with restoring(model), without_noise(model):
        for module in model.modules():
            vars(module)["training"] = training
            for name, value in vars(module).items():
                if name.endswith("checkpointing") and value is True:
                    vars(module)[name] = False
        _copy_buffers(model)
        yield


def _copy_buffers(model: torch.nn.Module) -> None:
    """A call may write running statistics in place. `restoring` puts the originals back."""
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.numel() <= _SMALL_BUFFER:
                setattr(module, name, buffer.clone())


@contextmanager
def restoring(model: torch.nn.Module) -> Iterator[None]:
    """A call may add hooks, replace buffers or layers, and store values in a module."""
    saved = [
        (values, dict(values))
        for attributes in map(vars, model.modules())
        for values in [attributes, *attributes.values()]
        if isinstance(values, dict)
    ]
    try:
        yield
    finally:
        torch.clear_autocast_cache()  # a weight that was cast without a gradient would get none
        for now, before in saved:
            _restore(now, before)


@contextmanager
def _restoring_weights(model: torch.nn.Module) -> Iterator[None]:
    """A call may give a weight other data: bitsandbytes repacks it, and changes its state."""
    weights = [(weight, weight.data) for weight in model.parameters()]
    owners = [*model.modules(), *model.parameters()]
    states = [value for owner in owners for value in vars(owner).values() if _is_state(value)]
    saved = [(vars(owner), dict(vars(owner))) for owner in [*model.parameters(), *states]]
    try:
        yield
    finally:
        for weight, data in weights:
            if type(data) is torch.Tensor and not weight.is_meta and not weight.is_set_to(data):
                weight.data = data
        for now, before in saved:
            _restore(now, before)


def _is_state(value: Any) -> bool:
    """Whether it is a plain object, such as the scales of a quantised weight."""
    return type(getattr(value, "__dict__", None)) is dict and not callable(value)


def _restore(now: dict[Any, Any], before: dict[Any, Any]) -> None:
    if list(now) != list(before) or any(now[name] is not before[name] for name in before):
        now.clear()
        now.update(before)


def _vary_constants(model: torch.nn.Module) -> None:
    """Replace each new norm, bias and gate. All 1 or all 0, they hide what training will show."""
    generator = torch.Generator().manual_seed(0)
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            is_vector = (
                weight.ndim < 2
                and weight.numel()
                and weight.is_floating_point()
                and not weight.is_meta
            )
            if is_vector and type(weight) is torch.nn.Parameter and weight.min() == weight.max():
                noise = 0.1 * torch.randn(weight.shape, generator=generator, device="cpu")
                module.register_parameter(
                    name, torch.nn.Parameter(weight.data + noise.to(weight), False)
                )


@contextmanager
def changed(model: torch.nn.Module, config: Any, values: Mapping[str, int]) -> Iterator[None]:
    """Set these values in the config, and in each layer that copied them."""
    settings = getattr(config, "__dict__", {})
    owners = [settings, *map(vars, model.modules())]
    saved = [
        (owner, name, settings[name])
        for name in values.keys() & settings.keys()
        for owner in owners
        if type(owner.get(name)) is int and owner[name] == settings[name]
    ]
    try:
        for owner, name, _ in saved:
            owner[name] = values[name]
        yield
    finally:
        for owner, name, value in saved:
            owner[name] = value
