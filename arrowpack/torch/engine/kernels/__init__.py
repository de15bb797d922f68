"""The ways to run attention on a layout, one module each. To add one, list it here."""

from __future__ import annotations

from contextlib import nullcontext

from torch import Tensor

from arrowpack.torch.engine.gather import keeping_places
from arrowpack.torch.engine.kernels.base import Kernel, Layer
from arrowpack.torch.engine.kernels.check import is_right
from arrowpack.torch.engine.kernels.flash import FLASH
from arrowpack.torch.engine.kernels.flex import FLEX
from arrowpack.torch.engine.kernels.in_buckets import BUCKETS
from arrowpack.torch.engine.kernels.varlen import VARLEN
from arrowpack.torch.engine.layout import Layout
from arrowpack.torch.engine.sequences import CantPackError

KERNELS = (FLASH, VARLEN, FLEX, BUCKETS)
"""The first that supports a layer gets it. If it fails its check, the last one does."""


def attention(layer: Layer, layout: Layout, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    rows = query, key, value
    if not query.shape[0] == key.shape[0] == layout.size:
        raise CantPackError("attention to other keys than its tokens")
    # Like layers share one choice, since a small batch on a GPU takes as long as the host does.
    case = layer.kind, query.device, query.requires_grad, *[(row.shape, row.dtype) for row in rows]
    kernel = layout.once(case, lambda: _choose(layer, layout, rows))
    layout.kernels.add(kernel.name)
    with keeping_places() if layout.is_tree else nullcontext():
        return kernel.call(layer, layout, query, key, value)


def _choose(layer: Layer, layout: Layout, rows: tuple[Tensor, Tensor, Tensor]) -> Kernel:
    needs_mask = layer.has_blocks or (layer.chunk and layer.chunk < layout.lengths.max())
    if needs_mask:
        return BUCKETS
    query, _, value = rows
    kernel = next(kernel for kernel in KERNELS if kernel.supports(layer, query, value))
    return kernel if kernel is BUCKETS or is_right(kernel, layer, rows) else BUCKETS
