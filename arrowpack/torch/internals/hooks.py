"""The hooks of a module, and what libraries put in place of its `forward`."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from arrowpack.torch.internals.origins import HOOK_LIBRARIES, home_of_code, origin

REPLICATE = "_replicate_for_data_parallel"
UNHOOKED_FORWARD = "_old_forward"
"""accelerate's hooks call this, and put it back as `forward` when they are removed."""
HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
"""The attributes in which a module keeps its hooks."""
NEFTUNE_ALPHA = "neftune_noise_alpha"


def embedding_with_neftune(model: Any) -> Any:
    """The input embedding, if a trainer has switched NEFTune on for it."""
    try:
        embedding = model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return None
    return embedding if getattr(embedding, NEFTUNE_ALPHA, None) is not None else None


def neftune_hooks(embedding: torch.nn.Module) -> dict[int, Any]:
    """The hooks that read the size of the noise, by their keys."""
    codes = {key: getattr(hook, "__code__", None) for key, hook in embedding._forward_hooks.items()}
    keys = [key for key, code in codes.items() if code and NEFTUNE_ALPHA in code.co_names]
    return {key: embedding._forward_hooks[key] for key in keys}


def forward_hooks(module: torch.nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The hooks that run before the module, and those that run after it."""
    return module._forward_pre_hooks, module._forward_hooks


def backward_hooks(module: torch.nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    return module._backward_pre_hooks, module._backward_hooks


def hooks_of(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    return *forward_hooks(module), *backward_hooks(module)


def global_hooks() -> tuple[dict[int, Any], dict[int, Any]]:
    """The hooks that run before every module, and those that run after it."""
    home = torch.nn.modules.module
    return home._global_forward_pre_hooks, home._global_forward_hooks


def has_hook(module: torch.nn.Module, kind: type) -> bool:
    return any(isinstance(hook, kind) for hooks in forward_hooks(module) for hook in hooks.values())


def remove_hooks(module: torch.nn.Module, kind: type) -> None:
    """Remove the forward hooks of that class, which were registered `with_kwargs`."""
    flags = module._forward_pre_hooks_with_kwargs, module._forward_hooks_with_kwargs
    for hooks, with_kwargs in zip(forward_hooks(module), flags, strict=True):
        for key in [key for key, hook in hooks.items() if isinstance(hook, kind)]:
            del hooks[key], with_kwargs[key]


def is_library_hook(hook: Any) -> bool:
    """Whether a hook is from a library whose hooks treat each token alone."""
    return origin(hook).startswith(HOOK_LIBRARIES)


def is_peft_hook(hook: Any) -> bool:
    """PEFT's hooks give a layer `adapter_names` or aLoRA's offsets, for the caller's rows."""
    return origin(hook).startswith("peft.")


def remove_peft_hooks(module: torch.nn.Module) -> None:
    """A proof may run inside the call whose rows these hooks describe."""
    hooks = module._forward_pre_hooks
    for key in [key for key, hook in hooks.items() if is_peft_hook(hook)]:
        del hooks[key]


def is_accelerate_forward(forward: Any) -> bool:
    """Whether it runs accelerate's hook around `UNHOOKED_FORWARD`."""
    return home_of_code(forward).startswith("accelerate.hooks")


def leaves_and_versions(values: Any) -> list[tuple[Any, Any]]:
    """Each value in nested containers, with what changes when it is edited in place."""
    return [(leaf, _version(leaf)) for leaf in tree_leaves(values)]


def _version(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return None
    return value.double().nansum().item() if value.is_inference() else value._version
