"""Attention masks that keep sequences apart, and honour a model's windows and chunks."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import torch

MaskEncoding = Literal["additive", "boolean", "3d"]


class LayerType(NamedTuple):
    """Layers that share a mask. A token sees no further than `reach`, or than its `chunk`."""

    name: str
    reach: int | None = None
    chunk: int | None = None


class Attention(NamedTuple):
    """What a mask must express."""

    causal: bool
    layers: tuple[LayerType, ...]
    dtype: torch.dtype


def layer_types(config: Any, causal: bool) -> tuple[LayerType, ...]:
    """The model's types of layer, or nothing if every token sees its whole sequence."""
    window, chunk = (
        getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")
    )
    # Causal windows count the token itself. Others are a distance on each side.
    reach = window - causal if isinstance(window, int) and window > 0 else None
    names = getattr(config, "layer_types", None) or [
        "sliding_attention" if reach else "full_attention"
    ]
    types = tuple(
        LayerType(name, reach if "sliding" in name else None, chunk if "chunked" in name else None)
        for name in dict.fromkeys(map(str, names))
    )
    return types if any(kind.reach is not None or kind.chunk for kind in types) else ()


def attention_mask(
    queries: torch.Tensor,
    keys: torch.Tensor,
    positions: torch.Tensor,
    attention: Attention,
    encoding: MaskEncoding,
) -> torch.Tensor | dict[str, torch.Tensor]:
    """A mask in which a cell sees those whose number in `keys` is its own in `queries`."""
    same = queries[:, :, None] == keys[:, None, :]
    return _for_layers(same.tril() if attention.causal else same, positions, attention, encoding)


def ancestor_mask(
    lasts: torch.Tensor, positions: torch.Tensor, attention: Attention
) -> torch.Tensor | dict[str, torch.Tensor]:
    """An additive mask for trees. Each cell is seen from itself up to its cell in `lasts`."""
    cells = torch.arange(lasts.shape[1], device=lasts.device)
    is_ancestor = (cells[:, None] <= lasts[:, None, :]).tril()
    return _for_layers(is_ancestor, positions, attention, "additive")


def _for_layers(
    visible: torch.Tensor, positions: torch.Tensor, attention: Attention, encoding: MaskEncoding
) -> torch.Tensor | dict[str, torch.Tensor]:
    """transformers uses a given mask unchanged in every layer, or a dict by the layer's type."""
    _, layers, dtype = attention
    queries = positions[:, :, None]
    keys = positions[:, None, :]

    def mask(layer: LayerType) -> torch.Tensor:
        seen = visible
        if layer.reach is not None:
            seen = seen & (keys >= queries - layer.reach) & (keys <= queries + layer.reach)
        if layer.chunk:
            seen = seen & (keys // layer.chunk == queries // layer.chunk)
        if encoding == "additive":  # the only one that both `eager` and `sdpa` read correctly
            hidden = torch.full_like(seen, torch.finfo(dtype).min, dtype=dtype)
            return hidden.masked_fill_(seen, 0)[:, None]
        return seen[:, None] if encoding == "boolean" else seen.long()

    if len(layers) > 1:
        return {layer.name: mask(layer) for layer in layers}
    return mask(layers[0] if layers else LayerType("full_attention"))


def encoding_of(mask: Any) -> MaskEncoding:
    first = next(iter(mask.values())) if isinstance(mask, dict) else mask
    if getattr(first, "ndim", 4) == 3:
        return "3d"
    return "boolean" if getattr(first, "dtype", None) == torch.bool else "additive"


def with_dtype(mask: Any, dtype: torch.dtype | None) -> Any:
    """An additive mask in the model's precision, which may have changed since it was made."""
    if isinstance(mask, dict):
        return {name: with_dtype(layer_mask, dtype) for name, layer_mask in mask.items()}
    if dtype is None or not (isinstance(mask, torch.Tensor) and mask.is_floating_point()):
        return mask
    return mask if mask.dtype == dtype else mask.to(dtype).clamp(min=torch.finfo(dtype).min)
