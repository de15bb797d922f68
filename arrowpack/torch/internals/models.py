"""The parts of a transformers model, its wrappers and weights, and the quirks of families."""

from __future__ import annotations

import dataclasses
import inspect
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from arrowpack.torch.internals.origins import LAYER_LIBRARIES, home_of_code, origin

CACHES = ("cache", "past_key_values")
"""The name of the argument that holds a cache, now and in earlier releases."""
_POOLING_HEAD = re.compile("For(SequenceClassification|MultipleChoice|NextSentence|PreTraining)")
_NOISE = re.compile("drop|jitter|noise")


def pretrained_in(model: torch.nn.Module) -> Any:
    """The outermost transformers model, if there is one."""
    return next(filter(_is_pretrained, model.modules()), None)


def outermost_models(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    if _is_pretrained(module):
        yield module
        return
    for child in module.children():
        yield from outermost_models(child)


def backbone_of(model: torch.nn.Module) -> Any:
    """The module from `input_ids` to hidden states, if any. `base_model` may include the head."""
    candidates: Any = filter(_is_pretrained, model.modules())
    for module in candidates:
        if (
            module.base_model is module
            and "input_ids" in inspect.signature(type(module).forward).parameters
            and module.get_output_embeddings() is None
            and [*dict(module.named_children())] != ["decoder"]  # OPT's head skips such a wrapper
        ):
            return module
    return None


def _is_pretrained(module: torch.nn.Module) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """The model inside the wrappers of DDP, DeepSpeed and `torch.compile`."""
    children = dict(model.named_children())
    inner = children.get("module", children.get("_orig_mod"))
    is_wrapper = type(model).__module__.startswith(("torch.", "deepspeed."))
    return unwrapped(inner) if is_wrapper and inner is not None else model


def is_sharded(model: torch.nn.Module) -> bool:
    """Whether a call needs other ranks, or only the first rank has loaded the weights."""
    classes = {base.__name__ for module in model.modules() for base in type(module).__mro__}
    marks = "device_mesh", "ds_id"
    switches = "ACCELERATE_USE_FSDP", "FSDP_CPU_RAM_EFFICIENT_LOADING"
    return (
        bool(classes & {"FSDPModule", "FullyShardedDataParallel"})
        or any(getattr(module, "_is_fsdp_managed_module", False) for module in model.modules())
        or any(hasattr(weight, mark) for weight in model.parameters() for mark in marks)
        or all(os.environ.get(name, "").lower() in ("1", "true") for name in switches)
    )


def has_sharded_parts(module: torch.nn.Module) -> bool:
    """Whether each call of the module's `forward` gathers weights from other ranks."""
    parts = (part for child in module.children() for part in child.modules())
    has_units = any(type(part).__name__.startswith(("FSDP", "FullySharded")) for part in parts)
    return has_units or any(hasattr(weight, "ds_id") for weight in module.parameters())


def is_layer(module: torch.nn.Module) -> bool:
    """False for a container, and for a part of the model that holds all its layers."""
    is_container = isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict)
    return not is_container and not _is_pretrained(module)


def has_weights(model: torch.nn.Module) -> bool:
    is_offloaded = any(hasattr(module, "_hf_hook") for module in model.modules())
    return is_offloaded or not any(weight.is_meta for weight in model.parameters())


def text_config(model: Any) -> Any:
    """The config of the text part of a model, or of a config."""
    config = getattr(model, "config", model)
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def hidden_size(backbone: Any) -> int:
    return int(getattr(text_config(backbone), "hidden_size", 1024))


def cache_field(output: Any) -> str | None:
    """The name under which a `ModelOutput` of this class has its cache."""
    names = {field.name for field in dataclasses.fields(output)}
    return next((name for name in CACHES if name in names), None)


def weights_and_adapters(model: torch.nn.Module) -> tuple[list[Tensor], list[Any]]:
    """The model's weights, and which of PEFT's adapters are on in each layer."""
    weights: list[Tensor] = []
    adapters = []
    for settings in map(vars, model.modules()):
        weights += (weight for weight in settings["_parameters"].values() if weight is not None)
        if "_active_adapter" in settings:
            is_off = settings.get("_disable_adapters", False)
            adapters.append(None if is_off else str(settings["_active_adapter"]))
    return weights, adapters


def is_own_forward(module: torch.nn.Module, forward: Any) -> bool:
    """Whether `forward` is that of the module's class, with no wrapper."""
    return getattr(forward, "func", getattr(forward, "__func__", None)) is type(module).forward


def has_stock_head(model: torch.nn.Module, forward: Any) -> bool:
    """False if a trainer has replaced its `forward` or its loss."""
    return (
        is_own_forward(model, forward)
        and origin(type(model).forward).startswith("transformers")
        and "_loss_function" not in vars(model)
    )


def is_plumbing(module: torch.nn.Module) -> bool:
    """Whether it only wraps a layer, to shard, checkpoint or compile it."""
    home = home_of_code(type(module).forward)
    return (
        home.startswith(("torch.distributed.", "torch._dynamo.")) or "_orig_mod" in module._modules
    )


def is_library_forward(module: torch.nn.Module, forward: Any) -> bool:
    """Whether that `forward` of the module is from a library that keeps a layer's meaning."""
    is_hub_kernel = "_kernel_repo" in vars(module)
    is_quantised_layer = not module._modules and _has_quantised_weight(module)
    # A decorator such as `torch.no_grad` may stand around the user's function.
    homes = home_of_code(forward), home_of_code(inspect.unwrap(forward))
    is_known = all(home.startswith(LAYER_LIBRARIES) for home in homes)
    return is_known or is_hub_kernel or is_quantised_layer


def is_quantised(model: torch.nn.Module) -> bool:
    return any(map(_has_quantised_weight, model.modules()))


def _has_quantised_weight(module: torch.nn.Module) -> bool:
    if "qweight" in module._buffers:  # GPTQ and AWQ
        return True
    return any(
        not weight.is_floating_point()
        or weight.element_size() == 1
        or hasattr(weight, "quant_state")  # bitsandbytes can store 4 bits in any type
        or type(weight).__module__.startswith("torchao.")
        for weight in module.parameters(recurse=False)
    )


def has_mixed_precision(model: torch.nn.Module) -> bool:
    """Whether accelerate has wrapped its `forward` in autocast."""
    return hasattr(model, "_original_forward")


def skip_running_autocast(model: Any, device_type: str) -> None:
    """If autocast is on, take accelerate's autocast off the model's `forward`.

    That is one object for all calls. Entered twice, it would leave autocast on for good.
    """
    if has_mixed_precision(model) and torch.is_autocast_enabled(device_type):
        model.forward = model._original_forward


def adds_router_loss(model: Any, given: Mapping[str, Any]) -> bool:
    """Whether a call adds the router's loss, which reads the `attention_mask`."""
    wanted = given.get("output_router_logits")
    if wanted is None:
        wanted = getattr(text_config(model), "output_router_logits", False)
    return bool(wanted)


def has_pooling_head(model: torch.nn.Module) -> bool:
    """Whether its head reads one cell of a row, which it chooses without the mask."""
    return any(_POOLING_HEAD.search(base.__name__) for base in type(model).__mro__)


def classifies_tokens(model: torch.nn.Module) -> bool:
    return any("ForTokenClassification" in base.__name__ for base in type(model).__mro__)


def gives_only_scores(model: Any, given: Mapping[str, Any]) -> bool:
    """Whether it is transformers' own sequence classifier, and gives no value per token."""
    if not type(model).__name__.endswith("ForSequenceClassification"):
        return False
    head = [model, *(child for child in model.children() if child is not model.base_model)]
    homes = ("torch.", "transformers.", "peft.")
    names = "output_hidden_states", "output_router_logits"
    has_more = any(given.get(name) or getattr(model.config, name, False) for name in names)
    return not has_more and all(type(module).__module__.startswith(homes) for module in head)


def pooler_output(backbone: Any, hidden: torch.Tensor) -> Any:
    if hasattr(backbone, "pooler_activation"):  # ALBERT
        return backbone.pooler_activation(backbone.pooler(hidden[:, 0]))
    return backbone.pooler(hidden)


def rotary_limits(model: torch.nn.Module) -> tuple[int, bool]:
    """Up to which width rotary positions are relative, and whether a wider row rescales them."""
    if not any("Rotary" in type(module).__name__ for module in model.modules()):
        return 0, False
    settings = str(text_config(model).to_dict())  # they may be nested by the type of layer
    limits = map(int, re.findall(r"max_position_embeddings': (\d+)", settings))
    return min(limits, default=0), bool(re.search("'(dynamic|longrope)'", settings))


def multi_axis_positions(backbone: Any, given: Mapping[str, Any]) -> Tensor | None:
    """The positions that a model such as Qwen-VL makes for a batch with images."""
    if not hasattr(backbone, "compute_3d_position_ids"):
        return None
    names = inspect.signature(backbone.compute_3d_position_ids).parameters
    arguments = {name: given.get(name) for name in names}
    return cast(Tensor, backbone.compute_3d_position_ids(**arguments))


def noise_settings(model: torch.nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """Each rate of dropout or other noise that is above 0: the dict that has it, and its key."""
    for module in model.modules():
        if isinstance(module, torch.nn.modules.dropout._DropoutNd) and module.p:
            yield vars(module), "p"
    for settings in map(vars, [*model.modules(), text_config(model)]):
        for name, value in settings.items():
            if type(value) is float and value > 0 and _NOISE.search(name):
                yield settings, name
