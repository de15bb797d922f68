"""Running a trial under another attention back end than the model's own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from arrowpack.torch import internals

LIKE_FLASH = "arrowpack_flash"
"""A back end that reads what flash attention reads, on any device and in any precision."""


def can_switch(model: torch.nn.Module) -> bool:
    return any(map(internals.uses_attention_interface, model.modules()))


@contextmanager
def using_backend(model: torch.nn.Module, name: str) -> Iterator[None]:
    """It affects only the modules that use `AttentionInterface`."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import flash_attention_mask

    AttentionInterface.register(LIKE_FLASH, _like_flash)
    AttentionMaskInterface.register(LIKE_FLASH, flash_attention_mask)
    configs: list[Any] = [vars(module).get("config") for module in model.modules()]
    # Outermost first, because a config passes the setting on to those inside it.
    saved = [
        (config, getattr(config, internals.BACKEND))
        for config in configs
        if hasattr(config, "sub_configs")
    ]
    try:
        for config, _ in saved:
            setattr(config, internals.BACKEND, name)
        yield
    finally:
        for config, backend in saved:
            setattr(config, internals.BACKEND, backend)


def _like_flash(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """It finds the sequences in the order in which transformers' flash function does."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    rows, _, width, _ = key.shape
    cells = torch.arange(rows * width, device=key.device).view(rows, width)
    edges, positions = options.get("cu_seq_lens_k"), options.get("position_ids")
    numbers = torch.zeros_like(cells)
    if attention_mask is not None:
        numbers = attention_mask.view(rows, width)
    elif edges is not None:
        numbers = torch.bucketize(cells, edges.long(), right=True)
    elif positions is not None and rows == 1:
        numbers = (positions == positions.min()).view(1, width).cumsum(1)
    seen = numbers[:, :, None] == numbers[:, None, :]
    if query.shape[2] != width:  # attention to an encoder
        seen = seen[:, :1]
    elif module.is_causal if options.get("is_causal") is None else options["is_causal"]:
        seen = seen.tril()
    if window := options.get("sliding_window"):
        seen = seen.triu(1 - window).tril(window - 1)
    scaling = options.get("scaling")
    return sdpa_attention_forward(module, query, key, value, seen[:, None], scaling=scaling)
