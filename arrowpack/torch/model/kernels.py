"""GPU kernels that take all sequences in one call. Each is checked before its first use."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from arrowpack.errors import warn
from arrowpack.torch.model.attention import SOFTMAX_OPTIONS, Layer, by_sequence
from arrowpack.torch.model.layout import Layout
from arrowpack.torch.model.sequences import packed_sequences

Kernel = Callable[[Layer, Layout, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]

_VARLEN = "torch.nn.attention.varlen"
_HALF = (torch.float16, torch.bfloat16)
_CHECKED = ((0, 24), (20, 3), (2, 15), (9, 1))
"""The shared and the own tokens of each sequence in the check."""
_verdicts: dict[Any, bool] = {}


def attend(layer: Layer, layout: Layout, *rows: torch.Tensor) -> torch.Tensor:
    """Attention on queries, keys and values, with the fastest kernel that is right."""
    device = rows[0].device
    if torch.is_autocast_enabled(device.type):
        rows = tuple(row.to(torch.get_autocast_dtype(device.type)) for row in rows)
    kernel = _candidate(layer, rows[0])
    if kernel is None or not _is_right(kernel, layer, rows):
        kernel = by_sequence
    return kernel(layer, layout, *rows)


def _candidate(layer: Layer, query: torch.Tensor) -> Kernel | None:
    if "flash" in layer.backend:
        return flash_attention
    is_suited = layer.is_plain and not layer.options.get("dropout") and query.dtype in _HALF
    if is_suited and layer.backend != "eager" and has_varlen(query.device):
        takes_window = "window_size" in _parameters(import_module(_VARLEN).varlen_attn)
        return varlen_attn if layer.reach is None or takes_window else None
    return None


@cache
def has_varlen(device: torch.device) -> bool:
    is_ampere = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return is_ampere and find_spec(_VARLEN) is not None


@cache
def _parameters(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def varlen_attn(
    layer: Layer, layout: Layout, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> torch.Tensor:
    """torch 2.10 has `is_causal`. 2.11 has `window_size` and `scale`, and 2.12 `enable_gqa`."""
    function, scale = import_module(_VARLEN).varlen_attn, layer.options.get("scaling")
    known, reach = _parameters(function), -1 if layer.reach is None else layer.reach
    key, value, repeats = layout.paths(key), layout.paths(value), query.shape[1] // key.shape[1]
    if "enable_gqa" not in known and repeats > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    if "scale" not in known and scale is not None:
        query = query * (scale * query.shape[-1] ** 0.5)
    options = {
        "is_causal": layer.causal,
        "window_size": (reach, 0 if layer.causal else reach),
        "scale": scale,
        "enable_gqa": repeats > 1,
    }
    options = {name: options[name] for name in known & options.keys()}
    output: torch.Tensor = function(query, key, value, *_boundaries(layout, query), **options)
    return output


def flash_attention(
    layer: Layer, layout: Layout, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> torch.Tensor:
    """The model's own kernel, through transformers."""
    names = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"
    options = layer.options | dict(zip(names, _boundaries(layout, query), strict=True))
    options["is_causal"] = layer.causal
    options["sliding_window"] = None if layer.reach is None else layer.reach + 1
    rows = (row[None].transpose(1, 2) for row in (query, layout.paths(key), layout.paths(value)))
    function = ALL_ATTENTION_FUNCTIONS[layer.backend]
    output: torch.Tensor = function(layer.module, *rows, None, **options)[0]
    return output[0]


def _boundaries(layout: Layout, like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, int, int]:
    queries, keys, *longest = layout.boundaries
    return queries.to(like.device), keys.to(like.device), longest[0], longest[1]


def _is_right(kernel: Kernel, layer: Layer, rows: tuple[torch.Tensor, ...]) -> bool:
    features = [layer.options.get(name) is None for name in SOFTMAX_OPTIONS]
    tensors = [(row.shape[1:], row.dtype, row.device) for row in rows]
    case = kernel, layer.backend, layer.causal, layer.reach is None, *features, *tensors
    if case not in _verdicts:
        # A new thread has none of the caller's autograd state, such as a checkpoint's hooks.
        with ThreadPoolExecutor(1) as pool:
            fault = pool.submit(_fault, kernel, layer, rows).result()
        _verdicts[case] = fault is None
        if fault:
            name = layer.backend if kernel is flash_attention else "torch's varlen_attn"
            warn(
                f"On {rows[0].device}, {name} {fault}. Attention now takes one call per sequence, "
                "which is right but slower."
            )
    return _verdicts[case]


def _fault(kernel: Kernel, layer: Layer, like: tuple[torch.Tensor, ...]) -> str | None:
    """Compare outputs and gradients with sdpa's, on random rows with shared prefixes."""
    sequences = [np.r_[0:shared, 100 * shared + np.arange(own)] for shared, own in _CHECKED]
    positions = np.concatenate([np.arange(len(one)) for one in sequences])[None]
    ids, device = np.concatenate(sequences)[None], like[0].device
    layout = Layout(ids, packed_sequences(positions), layer.causal, device)
    reach = None if layer.reach is None else 5
    layer = replace(layer, reach=reach, options=layer.options | {"dropout": 0.0})
    generator = torch.Generator().manual_seed(0)
    # Scores of about 1 give a softmax that is neither flat nor sensitive to rounding.
    scale = (layer.options.get("scaling") or 0) * like[0].shape[-1] ** 0.5 or 1

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(layout.size, *shape, generator=generator).to(device, like[0].dtype)

    rows = [random(*row.shape[1:]) for row in like]
    rows = [row.requires_grad_() for row in (rows[0] / scale, *rows[1:])]
    weights = random(like[0].shape[1], like[2].shape[2])

    def results(function: Kernel) -> list[torch.Tensor]:
        output = function(layer, layout, *rows)
        return [one.float() for one in (output, *torch.autograd.grad(output, rows, weights))]

    try:
        pairs = list(zip(results(kernel), results(by_sequence), strict=True))
        gap = torch.stack([(ours - right).norm() / right.norm() for ours, right in pairs]).max()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"fails: {type(error).__name__}: {str(error).rstrip('.'):.200}"
    return None if gap < 0.03 else f"differs from sdpa by {100 * gap:.2g}%"
