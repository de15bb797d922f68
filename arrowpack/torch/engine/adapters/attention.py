"""Sending a packed call of an attention module to our attention, and any other call to its own.

A module looks its function up by the name in its config. That config is shared with other threads
and models, and is saved with the model, so it is never changed. The module gets a view of it.
"""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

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
    options.pop(PACKED, None)
    options.pop("position_ids", None)
    for name, given in (*options.items(), ("mask", attention_mask)):
        if isinstance(given, torch.Tensor) and given.ndim > 2 and given.numel():
            raise CantPackError(f"attention with a {name} of its own")
    layer = _layer(module, packed, options)
    rows = [row.squeeze(0).transpose(0, 1) for row in (query, key, value)]
    device_type = query.device.type
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        rows = [row.to(dtype) for row in rows]
    if torch.compiler.is_compiling() and can_compile(layer):
        return compiled_attention(layer, packed.handle, *rows).unsqueeze(0), None
    return _uncompiled_attention(layer, packed.layout, *rows).unsqueeze(0), None


_uncompiled_attention = internals.uncompiled(attention)


def _layer(module: Any, packed: Packed, options: dict[str, Any]) -> Layer:
    view = module.config
    config = view.viewed
    if torch.compiler.is_compiling():
        settings = _Settings.of(config, packed.causal)
    else:  # a config is slow to read
        key = _Settings, id(config)
        settings = packed.layout.once(key, lambda: _Settings.of(config, packed.causal))
    _, reach, chunk = settings.type_of(module)
    has_blocks = packed.images == "blocks" or (packed.images is not None and reach is not None)
    return Layer(
        module, view.home, settings.backend, packed.causal, reach, options, chunk, has_blocks
    )


class _Settings(NamedTuple):
    """What a config says about attention."""

    backend: str
    types: tuple[LayerType, ...]
    """One for all layers, or one for each."""

    @staticmethod
    def of(config: Any, causal: bool) -> _Settings:
        types = layer_types(config, causal) or (LayerType("full_attention"),)
        if len(types) > 1:
            by_name = {kind.name: kind for kind in types}
            types = tuple(by_name[str(name)] for name in config.layer_types)
        return _Settings(internals.backend_name(config), types)

    def type_of(self, module: Any) -> LayerType:
        return self.types[module.layer_idx if len(self.types) > 1 else 0]


def type_of_layer(module: Any, causal: bool) -> LayerType:
    """The window or the chunks that an attention module's mask would have had."""
    return _Settings.of(module.config, causal).type_of(module)
