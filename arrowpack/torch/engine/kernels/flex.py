"""The model's own flex attention, on all sequences at once. It has softcap and sinks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from arrowpack.torch import internals
from arrowpack.torch.engine.buckets import spans
from arrowpack.torch.engine.kernels.base import Kernel, Layer
from arrowpack.torch.engine.layout import Layout


def _supports(layer: Layer, query: Tensor, _value: Tensor) -> bool:
    return layer.backend == "flex_attention" and internals.has_flex_backward(query.device)


def _call(layer: Layer, layout: Layout, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    device = query.device
    mask = layout.once(("flex", layer.reach, device), lambda: _block_mask(layer, layout, device))
    rows = (row[None].transpose(1, 2) for row in (query, layout.paths(key), layout.paths(value)))
    function = internals.attention_function(layer.backend)
    output: Tensor = function(layer.module, *rows, mask, **layer.options)[0]
    return output[0]


def _block_mask(layer: Layer, layout: Layout, device: torch.device) -> Any:
    """Each query sees one run of the paths."""
    from torch.nn.attention.flex_attention import create_block_mask

    offsets, edges = (layout.on(device)[name] for name in ("own_offsets", "path_offsets"))
    counts = offsets.diff()
    places = spans(edges[1:] - counts, offsets, layout.size)
    first = edges[:-1].repeat_interleave(counts, output_size=layout.size)
    last = edges[1:].repeat_interleave(counts, output_size=layout.size) - 1
    if layer.causal:
        last = places
    if layer.reach is not None:
        first = first.maximum(places - layer.reach)
        last = last.minimum(places + layer.reach)

    def sees(_row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first[query] <= key) & (key <= last[query])

    # Unless it is compiled, it makes the whole mask first.
    create = create_block_mask if device.type == "cpu" else torch.compile(create_block_mask)
    return create(sees, None, None, layout.size, int(layout.lengths.sum()), device=device)


FLEX = Kernel("flex attention", _supports, _call)
