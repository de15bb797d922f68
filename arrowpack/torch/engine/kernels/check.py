"""Checking a kernel before its first use."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from arrowpack.errors import warn
from arrowpack.torch.engine.kernels.base import Kernel, Layer
from arrowpack.torch.engine.kernels.in_buckets import BUCKETS
from arrowpack.torch.engine.layout import Layout, separate_places, shared_places
from arrowpack.torch.engine.sequences import packed_sequences

_CHECKED = ((0, 300), (270, 3), (2, 15), (130, 140), (9, 1))
"""The shared and the own tokens of each sequence. Some libraries change kernels above 128."""
_verdicts: dict[Any, bool] = {}


def is_right(kernel: Kernel, layer: Layer, rows: tuple[torch.Tensor, ...]) -> bool:
    tensors = [(row.shape[1:], row.dtype, row.device) for row in rows]
    has_window = layer.reach is not None
    case = kernel, layer.backend, layer.causal, has_window, *layer.softmax_options, *tensors
    if case not in _verdicts:
        # A new thread has none of the caller's autograd state, such as a checkpoint's hooks.
        with ThreadPoolExecutor(1) as pool:
            fault = pool.submit(_fault, kernel, layer, rows).result()
        _verdicts[case] = fault is None
        if fault:
            warn(
                f"On {rows[0].device}, {kernel.name} {fault}. Attention now runs in buckets, "
                "which is right but slower."
            )
    return _verdicts[case]


def _fault(kernel: Kernel, layer: Layer, like: tuple[torch.Tensor, ...]) -> str | None:
    """Compare outputs and gradients with those of buckets, on random rows with shared prefixes."""
    sequences = [np.r_[0:shared, 1000 * shared + np.arange(own)] for shared, own in _CHECKED]
    positions = np.concatenate([np.arange(len(sequence)) for sequence in sequences])[None]
    ids = np.concatenate(sequences)[None]
    device = like[0].device
    found = packed_sequences(positions)
    places = shared_places(ids, found) if layer.causal else separate_places(ids.size, found)
    layout = Layout(ids.shape, found, places)
    if device.type != "cpu":  # a new thread starts on the first device
        torch.get_device_module(device).set_device(device)
    reach = None if layer.reach is None else 5
    layer = replace(layer, reach=reach, chunk=None, options=layer.options | {"dropout": 0.0})
    generator = torch.Generator().manual_seed(0)
    # Scores of about 1 give a softmax that is neither flat nor sensitive to rounding.
    scale = (layer.options.get("scaling") or 0) * like[0].shape[-1] ** 0.5 or 1

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(layout.size, *shape, generator=generator).to(device, like[0].dtype)

    rows = [random(*row.shape[1:]) for row in like]
    rows = [row.requires_grad_() for row in (rows[0] / scale, *rows[1:])]
    weights = random(like[0].shape[1], like[2].shape[2])

    def results(function: Kernel) -> list[torch.Tensor]:
        output = function.call(layer, layout, *rows)
        return [result.float() for result in (output, *torch.autograd.grad(output, rows, weights))]

    try:
        pairs = list(zip(results(kernel), results(BUCKETS), strict=True))
        gap = torch.stack([(ours - right).norm() / right.norm() for ours, right in pairs]).max()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"fails: {type(error).__name__}: {str(error).rstrip('.'):.200}"
    return None if gap < 0.03 else f"differs from attention in buckets by {100 * gap:.2g}%"
