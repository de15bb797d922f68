"""Sending a packed call of an attention module to our attention, and any other call to its own.

A module looks its function up by the name in its config. That config is shared with other threads
and models, and is saved with the model, so it is never changed. The module gets a view of it.
"""

from __future__ import annotations

import threading
from typing import Any

import torch

from arrowpack.torch import internals
from arrowpack.torch.collate.batching.masks import LayerType, layer_types
from arrowpack.torch.engine.kernels import attention
from arrowpack.torch.engine.kernels.base import Layer
from arrowpack.torch.engine.kernels.compiled import can_compile, compiled_attention
from arrowpack.torch.engine.packed import PACKED, Packed, packed_for, packed_in
from arrowpack.torch.engine.rules import Rules
from arrowpack.torch.engine.sequences import CantPackError
from arrowpack.torch.pickles import restore


class AttentionAdapter:
    """For the attention modules that take their function from `AttentionInterface`."""

    def matches(self, module: torch.nn.Module, rules: Rules) -> bool:
        return internals.uses_attention_interface(module)

    def attach(self, module: Any) -> None:
        if not isinstance(module.config, ConfigView):
            module.config = ConfigView(module.config, internals.home_of(module))
        if not internals.has_hook(module, CallNote):
            module.register_forward_pre_hook(CallNote(), with_kwargs=True)

    def detach(self, module: Any) -> None:
        if isinstance(vars(module).get("config"), ConfigView):
            module.config = module.config.viewed
        internals.remove_hooks(module, CallNote)


class _RunningAttention(threading.local):
    is_packed = False


_thread = _RunningAttention()


class ConfigView:
    def __init__(self, config: Any, home: str = "") -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(PACKED, _attention)
        vars(self).update(viewed=config, home=home)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name == internals.BACKEND and _thread.is_packed:
            return PACKED
        return getattr(self.viewed, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.viewed, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, ("config view", self.viewed, self.home)


class CallNote:
    """A hook that tells the `ConfigView` whether this thread's call of the module is packed."""

    def __call__(self, module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        _thread.is_packed = packed_for(module, args, kwargs) is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, ("call note",)


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    _thread.is_packed = False
    packed = packed_in([attention_mask], options)
    if packed is None:
        raise CantPackError("attention that gets neither its mask nor its keyword arguments")
    options = {
        name: value for name, value in options.items() if name not in (PACKED, "position_ids")
    }
    for name, given in {**options, "mask": attention_mask}.items():
        if isinstance(given, torch.Tensor) and given.ndim > 2 and given.numel():
            raise CantPackError(f"attention with a {name} of its own")
    layer = _layer(module, packed, options)
    rows = tuple(row.squeeze(0).transpose(0, 1) for row in (query, key, value))
    if torch.is_autocast_enabled(query.device.type):
        rows = tuple(row.to(torch.get_autocast_dtype(query.device.type)) for row in rows)
    if torch.compiler.is_compiling() and can_compile(layer):
        return compiled_attention(layer, packed.handle, *rows)[None], None
    return _uncompiled_attention(layer, packed.layout, *rows)[None], None


_uncompiled_attention = internals.uncompiled(attention)


def _layer(module: Any, packed: Packed, options: dict[str, Any]) -> Layer:
    view = module.config
    _, reach, chunk = type_of_layer(module, packed.causal)
    has_blocks = packed.images == "blocks" or (packed.images is not None and reach is not None)
    backend = internals.backend_name(view.viewed)
    return Layer(module, view.home, backend, packed.causal, reach, options, chunk, has_blocks)


def type_of_layer(module: Any, causal: bool) -> LayerType:
    """The window or the chunks that an attention module's mask would have had."""
    types = layer_types(module.config, causal)
    if len(types) > 1:
        name = module.config.layer_types[module.layer_idx]
        types = tuple(kind for kind in types if kind.name == name)
    return types[0] if types else LayerType("full_attention")
