"""The ways to run attention on a layout, one module each. To add one, list it here."""

from __future__ import annotations

from contextlib import nullcontext

from torch import Tensor

from arrowpack.torch.engine.gather import keeping_places
from arrowpack.torch.engine.kernels.base import Layer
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
    if not len(query) == len(key) == layout.size:
        raise CantPackError("attention to other keys than its tokens")
    needs_mask = layer.has_blocks or (layer.chunk and layer.chunk < layout.lengths.max())
    able = (kernel for kernel in KERNELS if kernel.supports(layer, query, value))
    kernel = BUCKETS if needs_mask else next(able)
    if kernel is not BUCKETS and not is_right(kernel, layer, (query, key, value)):
        kernel = BUCKETS
    layout.kernels.add(kernel.name)
    with keeping_places() if layout.is_tree else nullcontext():
        return kernel.call(layer, layout, query, key, value)
