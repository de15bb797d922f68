"""The model's own flash kernel, through transformers, on all sequences at once."""

from __future__ import annotations

from torch import Tensor

from arrowpack.torch import internals
from arrowpack.torch.collate.batching.forms import BOUNDARIES
from arrowpack.torch.engine.kernels.base import Kernel, Layer
from arrowpack.torch.engine.layout import Layout


def _call(layer: Layer, layout: Layout, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    options = layer.options | dict(zip(BOUNDARIES, layout.boundaries(query.device), strict=True))
    options["is_causal"] = layer.causal
    options["sliding_window"] = None if layer.reach is None else layer.reach + 1
    rows = (row[None].transpose(1, 2) for row in (query, layout.paths(key), layout.paths(value)))
    function = internals.attention_function(layer.backend)
    output: Tensor = function(layer.module, *rows, None, **options)[0]
    return output[0]


FLASH = Kernel("flash attention", lambda layer, *_: internals.is_flash(layer.backend), _call)
