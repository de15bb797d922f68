"""sdpa, or the model's eager attention, on each of a few buckets. It runs anywhere."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from arrowpack.torch import internals
from arrowpack.torch.engine.buckets import Bucket, buckets_of
from arrowpack.torch.engine.gather import gather_paths, recomputed, widened
from arrowpack.torch.engine.kernels.base import Kernel, Layer
from arrowpack.torch.engine.layout import Layout

_PER_SCORE = 14
"""The operations of a training step, for each score and each dimension of each head."""


def _call(layer: Layer, layout: Layout, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    _, heads, width = query.shape
    buckets = buckets_of(layout, query.device, _PER_SCORE * heads * width, attends=True)

    def make_masks() -> list[Tensor | None]:
        aheads: Sequence[Tensor | None] = [None] * len(buckets.buckets)
        if layer.has_blocks:
            aheads = buckets.queries(layout.on(query.device)["ahead"])
        pairs = zip(buckets.buckets, aheads, strict=True)
        return [_mask(layer, bucket, query.dtype, ahead) for bucket, ahead in pairs]

    # All layers share their masks, since the backward pass keeps them.
    name = id(buckets), layer.reach, layer.chunk, layer.has_blocks, layer.uses_sdpa, query.dtype
    masks = layout.once(name, make_masks)
    queries = buckets.queries(query)
    if layout.is_tree:  # only one bucket's paths exist at a time
        rows = widened(key), widened(value)
        parts = zip(masks, queries, buckets.path_places(), strict=True)
        return buckets.join([_attend_to_paths(layer, *part, *rows) for part in parts])
    inputs = zip(masks, queries, buckets.paths(key), buckets.paths(value), strict=True)
    return buckets.join([_attend(layer, *tensors) for tensors in inputs])


def _attend_to_paths(
    layer: Layer, mask: Tensor | None, query: Tensor, places: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """`key` and `value` are whole rows. Only a fused kernel saves no copy of their paths."""

    def attend(query: Tensor, *rows: Tensor) -> Tensor:
        paths = (gather_paths(row, places.to(row.device), query.dtype) for row in rows)
        return _attend(layer, mask, query, *paths)

    if layer.uses_sdpa and not layer.dropout and internals.sdpa_takes_groups(query, value, mask):
        return attend(query, key, value)
    return recomputed(attend, query, key, value)


def _mask(
    layer: Layer, bucket: Bucket, dtype: torch.dtype, ahead: Tensor | None = None
) -> Tensor | None:
    """An additive mask, unless sdpa is right without one."""
    width = bucket.keys.shape[1]
    reach = layer.reach if layer.reach is not None and layer.reach < width - 1 else None
    chunk = layer.chunk if layer.chunk and layer.chunk < width else None
    is_whole = bucket.queries is bucket.keys and ahead is None
    is_alike = is_whole and (layer.causal or not bucket.is_padded)
    if is_alike and layer.uses_sdpa and reach is None and chunk is None:
        return None
    keys = torch.arange(width, device=bucket.keys.device)
    queries = keys[None, :, None] if is_alike else bucket.queries[:, :, None]
    if layer.causal:
        is_hidden = keys > (queries if ahead is None else queries + ahead[:, :, None])
    else:
        is_hidden = keys > bucket.keys[: len(queries), -1:, None]
    if reach is not None:
        is_hidden = is_hidden | ((queries - keys if layer.causal else abs(queries - keys)) > reach)
    if chunk is not None:
        is_hidden = is_hidden | (keys // chunk != queries // chunk)
    mask = torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -torch.inf)
    return mask[:, None]


def _attend(layer: Layer, mask: Tensor | None, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The inputs and the result are `(sequences, cells, heads, dim)`."""
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    if not layer.uses_sdpa:
        output: Tensor = layer.eager(layer.module, query, key, value, mask, **layer.options)[0]
        return output
    repeats = query.shape[1] // key.shape[1]
    if repeats > 1 and not internals.sdpa_takes_groups(query, value, mask):
        key = key.repeat_interleave(repeats, 1)
        value = value.repeat_interleave(repeats, 1)
    return torch.nn.functional.scaled_dot_product_attention(
        query,
        key,
        value,
        mask,
        dropout_p=layer.dropout,
        is_causal=layer.causal and mask is None,
        scale=layer.options.get("scaling"),
        enable_gqa=query.shape[1] > key.shape[1],
    ).transpose(1, 2)


BUCKETS = Kernel("attention in buckets", lambda *_: True, _call)
