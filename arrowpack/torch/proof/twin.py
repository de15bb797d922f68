"""A small random model of the same architecture, for one whose weights a trial can't use."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from arrowpack.torch import internals
from arrowpack.torch.proof.probe import IDS, Probe

_FEED_FORWARD = 64
_FEED_FORWARD_NAME = re.compile("intermediate_size|ffn_hidden_size|^ffn_dim$|^d_ff$")
_MODES = "training", "gradient_checkpointing"
"""Flags that change no result of a trial, or that a trial sets by itself."""


def twin_of(model: Any) -> Any:
    """A small model of the same architecture, on the CPU and in float32.

    It keeps all that relates tokens to each other, and is the same on every rank.
    """
    with torch.random.fork_rng([]), torch.device("cpu"):
        twin = outline_of_twin(model)
        _cap_attention_scales(twin)
        torch.default_generator.manual_seed(0)
        for weight in twin.float().to_empty(device="cpu").parameters():
            torch.nn.init.uniform_(weight, -0.03, 0.03)
        twin.initialize_weights()
    return twin


def outline_of_twin(model: Any) -> Any:
    """The twin on the meta device."""
    twin = _without_weights(model)
    _copy_flags(model, twin)
    config = internals.text_config(twin.config)
    _drop_repeated_layers(twin, config)
    for name, size in vars(config).items():
        if name.startswith("vocab_size") and type(size) is int:
            _cut_vocabulary(twin, size)
    return twin


@contextmanager
def with_sizes_of_head(probe: Probe) -> Iterator[None]:
    """Inside, a twin's vocabulary has the width of its logits, as a loss expects.

    Otherwise it has the model's size, since the pad id and an image's id must be within it.
    """
    sizes = [(owner, "vocab_size") for owner in (probe.config, *probe.whole.modules())]
    with ExitStack() as stack:
        for owner, name in (*sizes, (probe, "vocabulary_size")):
            if probe.is_twin and (size := getattr(owner, name, 0)) > IDS:
                stack.callback(setattr, owner, name, size)
                setattr(owner, name, IDS)
        yield


def classes_of(model: Any) -> set[type]:
    """The classes of the layers that the model's class builds by itself."""
    return {type(module) for module in _without_weights(model).modules()}


def _without_weights(model: Any) -> Any:
    config = copy.deepcopy(model.config)
    _narrow(config)
    internals.use_plain_kernels(config, model)
    # FSDP2 gives a module a new class.
    model_class = next(base for base in type(model).__mro__ if "fsdp" not in base.__module__)
    with torch.random.fork_rng([]), torch.device("meta"), internals.without_zero3():
        return model_class(config)


def _narrow(config: Any) -> None:
    for name, value in list(vars(config).items()):
        if hasattr(value, "sub_configs"):
            _narrow(value)
        elif _FEED_FORWARD_NAME.search(name):
            setattr(config, name, _narrowed(value))


def _narrowed(size: Any) -> Any:
    """A config may have one size for each layer."""
    if isinstance(size, list):
        return list(map(_narrowed, size))
    return min(size, _FEED_FORWARD) if type(size) is int else size


def _copy_flags(model: Any, twin: torch.nn.Module) -> None:
    """The config doesn't show what the user has set on a layer, such as `is_causal = False`."""
    for path, module in twin.named_modules():
        flags = [name for name, value in vars(module).items() if isinstance(value, bool)]
        for name in flags:
            if not name.startswith("_") and name not in _MODES:
                with suppress(AttributeError):  # the model has another layer there
                    vars(module)[name] = bool(getattr(model.get_submodule(path), name))


def _cap_attention_scales(twin: torch.nn.Module) -> None:
    """Trained norms make up for Gemma 4's scale of 1. Random ones would let rounding grow."""
    for attributes in map(vars, twin.modules()):
        if isinstance(attributes.get("scaling"), float) and attributes.get("head_dim"):
            attributes["scaling"] = min(attributes["scaling"], attributes["head_dim"] ** -0.5)


def _drop_repeated_layers(twin: torch.nn.Module, config: Any) -> None:
    """Keep the first layers, until each kind has come. Two show what passes between layers."""
    count = getattr(config, "num_hidden_layers", 0)
    settings = [
        value for value in vars(config).values() if isinstance(value, list) and len(value) == count
    ]
    modules = dict(twin.named_modules())
    for name, layers in modules.items():
        parent, _, attribute = name.rpartition(".")
        owner = getattr(modules[parent], "config", config)
        # An image tower may have as many layers, and is read by their index.
        is_stack = attribute in ("layers", "layer", "h") and type(owner) is type(config)
        if is_stack and isinstance(layers, torch.nn.ModuleList) and len(layers) == count:
            kinds = [
                (repr(layer), _switches(layer), [setting[number] for setting in settings])
                for number, layer in enumerate(layers)
            ]
            del layers[max(1, *map(kinds.index, kinds)) + 1 :]


def _switches(layer: torch.nn.Module) -> list[Any]:
    return [
        value
        for module in layer.modules()
        for name, value in vars(module).items()
        if isinstance(value, bool | str | None) and name != internals.KEEPS_KEYS
    ]


def _cut_vocabulary(twin: torch.nn.Module, size: int) -> None:
    """Trials draw ids below `IDS`. Others, such as the pad id, wrap around."""
    if size <= IDS:
        return
    for module in twin.modules():
        for name, tensor in [*module.named_parameters("", False), *module.named_buffers("", False)]:
            if size in tensor.shape:
                cut = tensor.new_empty(
                    [IDS if length == size else length for length in tensor.shape]
                )
                is_weight = isinstance(tensor, torch.nn.Parameter)
                setattr(module, name, torch.nn.Parameter(cut) if is_weight else cut)
        if isinstance(module, torch.nn.Linear) and module.out_features == size:
            module.out_features = IDS
        if isinstance(module, torch.nn.Embedding) and module.num_embeddings == size:
            module.padding_idx = None
            module.register_forward_pre_hook(lambda _, given: (given[0] % IDS, *given[1:]))
