"""Attention back ends of transformers, and torch's kernels."""

from __future__ import annotations

import inspect
import re
import sys
from functools import cache
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor

from arrowpack.torch.internals.models import text_config
from arrowpack.torch.internals.origins import origin

BACKEND = "_attn_implementation"


def uses_attention_interface(module: torch.nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return bool(code and hasattr(module, "config") and "ALL_ATTENTION_FUNCTIONS" in code.co_names)


def has_attention(module: torch.nn.Module) -> bool:
    """Whether a part of it attends, through `AttentionInterface` or in another way."""
    names = (type(part).__name__ for part in module.modules())
    is_named = any(re.search("(?<!Linear)(?<!Delta)Attention", name) for name in names)
    return is_named or any(map(uses_attention_interface, module.modules()))


def home_of(module: torch.nn.Module) -> str:
    """The name of the Python module that has its `forward`."""
    return str(inspect.unwrap(type(module).forward).__globals__["__name__"])


def eager_attention_in(home: str) -> Any:
    return sys.modules[home].eager_attention_forward


def attention_stand_in(backend: str, causal: bool, query: Tensor, key: Tensor, sinks: Any) -> Any:
    """All that attention functions read from their module. Their dropout is an argument."""
    return SimpleNamespace(
        config=SimpleNamespace(**{BACKEND: backend}),
        is_causal=causal,
        training=True,
        num_key_value_groups=query.shape[1] // key.shape[1],
        head_dim=query.shape[2],
        sinks=sinks,
    )


@cache
def _is_ampere(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0)


def has_flash_kernel(query: Tensor) -> bool:
    """Whether torch's own flash kernel takes these queries, in training too."""
    is_half = query.dtype in (torch.float16, torch.bfloat16)
    width = query.shape[-1]
    return is_half and width % 8 == 0 and width <= 256 and _is_ampere(query.device)


def has_flash_backward(query: Tensor, dropout: float) -> bool:
    """Whether torch's flash kernel can train heads this wide on this card."""
    width = query.shape[-1]
    is_too_wide = width > 192 and (width <= 224 or dropout > 0)
    return not (query.requires_grad and is_too_wide and _has_little_shared_memory(query.device))


def _has_little_shared_memory(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    capability = torch.cuda.get_device_capability(device)
    return (8, 6) <= capability <= (8, 9) or capability[0] == 12


def variable_length_attention(*args: Any, **kwargs: Any) -> Tensor:
    """The operator below `varlen_attn`. It takes dropout too, and is the same since torch 2.6."""
    return cast(Tensor, torch.ops.aten._flash_attention_forward(*args, **kwargs)[0])


def sdpa_takes_groups(query: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether sdpa stays fast with grouped keys. Its math kernel needs quadratic memory."""
    is_flash = query.is_cpu or (mask is None and has_flash_kernel(query))
    return is_flash and query.shape[-1] == value.shape[-1]


def has_flex_backward(device: torch.device) -> bool:
    return device.type == "cuda"


def attention_function(backend: str) -> Any:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling and modeling.ALL_ATTENTION_FUNCTIONS.get(backend)


def backend_name(config: Any) -> str:
    return getattr(config, BACKEND, None) or "eager"


def backend_of(model: Any) -> str:
    """The name of the attention back end, and its origin if that isn't transformers."""
    name = str(backend_name(text_config(model)))
    function = attention_function(name)
    home = origin(function) if function else "transformers."
    return name if home.startswith(("transformers.", "arrowpack.")) else f"{name} from {home}"


def is_foreign(backend: str) -> bool:
    return " from " in backend


def is_flash(backend: str) -> bool:
    return "flash" in backend and not is_foreign(backend)


def plain_backend(model: Any) -> str:
    return "sdpa" if getattr(model, "_supports_sdpa", False) else "eager"
