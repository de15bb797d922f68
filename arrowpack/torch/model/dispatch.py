"""Sending a packed call of an attention module to our attention, and any other call to its own.

A module looks its function up by the name in its config. That config is shared with other threads
and models, and is saved with the model, so it is never changed. The module gets a view of it.
"""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle
from transformers import AttentionInterface

from arrowpack.torch.batching.link import backend_of, is_flash
from arrowpack.torch.batching.masks import layer_types
from arrowpack.torch.checking.backends import LIKE_FLASH
from arrowpack.torch.model.attention import Layer
from arrowpack.torch.model.kernels import attend
from arrowpack.torch.model.layout import Layout
from arrowpack.torch.model.sequences import CantPackError

PACKED = "arrowpack"
"""The name of our attention function, and of the keyword argument that takes the layout to it. As
an argument, the layout is also there when gradient checkpointing runs a layer again."""


class Packed:
    def __init__(self, layout: Layout, causal: bool) -> None:
        self.layout, self.causal = layout, causal


class _Thread(threading.local):
    is_packed = False


_thread = _Thread()


class _ConfigView:
    def __init__(self, config: Any) -> None:
        vars(self)["viewed"] = config

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "_attn_implementation" and _thread.is_packed:
            return PACKED
        return getattr(self.viewed, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.viewed, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ConfigView, (self.viewed,)


class Route(NamedTuple):
    module: Any
    hook: RemovableHandle

    def remove(self) -> None:
        self.hook.remove()
        self.module.config = getattr(self.module.config, "viewed", self.module.config)


def route(module: Any) -> Route:
    module.config = _ConfigView(module.config)
    return Route(module, module.register_forward_pre_hook(_note_call, with_kwargs=True))


def known_backend(module: Any) -> str:
    """Sequence parallelism, for one, replaces transformers' function."""
    name = backend_of(getattr(module.config, "viewed", module.config))
    if not (name in ("sdpa", "eager", "flex_attention") or is_flash(name)):
        raise CantPackError(f"the attention function {name}")
    return "sdpa" if name == LIKE_FLASH else name


def _note_call(_module: Any, _args: Any, kwargs: dict[str, Any]) -> None:
    _thread.is_packed = PACKED in kwargs


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    _thread.is_packed = False
    packed: Packed = options.pop(PACKED)
    options.pop("position_ids", None)
    for name, one in {**options, "mask": attention_mask}.items():
        if isinstance(one, torch.Tensor) and one.ndim > 2 and one.numel():
            raise CantPackError(f"attention with a {name} of its own")
    if not query.shape[2] == key.shape[2] == packed.layout.size:
        raise CantPackError("attention to other keys than its tokens")
    layer = Layer(module, known_backend(module), packed.causal, _reach(module, packed), options)
    rows = (one.squeeze(0).transpose(0, 1) for one in (query, key, value))
    return attend(layer, packed.layout, *rows)[None], None


def _reach(module: Any, packed: Packed) -> int | None:
    """The window that the layer's mask would have had."""
    types = layer_types(module.config, packed.causal)
    if len(types) > 1:
        name = module.config.layer_types[module.layer_idx]
        types = tuple(one for one in types if one.name == name)
    return types[0].reach if types else None


AttentionInterface.register(PACKED, _attention)
