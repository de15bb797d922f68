"""torch's own variable-length flash kernel, on all sequences at once."""

from __future__ import annotations

from torch import Tensor
from torch.nn.functional import pad

from arrowpack.torch import internals
from arrowpack.torch.engine.kernels.base import Kernel, Layer
from arrowpack.torch.engine.layout import Layout


def _supports(layer: Layer, query: Tensor, value: Tensor) -> bool:
    is_narrow = value.shape[-1] <= query.shape[-1]
    has_kernel = internals.has_flash_kernel(query)
    has_backward = internals.has_flash_backward(query, layer.dropout)
    return layer.uses_sdpa and is_narrow and has_kernel and has_backward


def _call(layer: Layer, layout: Layout, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    width = value.shape[-1]
    if width < query.shape[-1]:  # as DeepSeek's values are
        value = pad(value, (0, query.shape[-1] - width))
    output = internals.variable_length_attention(
        query,
        layout.paths(key),
        layout.paths(value),
        *layout.boundaries(query.device),
        layer.dropout,
        layer.causal,
        return_debug_mask=False,
        scale=layer.options.get("scaling"),
        window_size_left=layer.reach,
        window_size_right=0 if layer.causal else layer.reach,
    )
    return output[..., :width]


VARLEN = Kernel("torch's variable-length attention", _supports, _call)
