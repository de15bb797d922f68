"""The noise of a packed call: dropout, and NEFTune's noise on the embeddings."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from arrowpack.torch import internals
from arrowpack.torch.engine.layout import Layout


def has_noise(backbone: torch.nn.Module) -> bool:
    """Each module has its own mode: a new LoRA trains inside a model in evaluation mode."""
    is_any_training = any(module.training for module in backbone.modules())
    if not is_any_training:
        return False
    # A rate in the config has no mode, and may belong to any module.
    return any(settings.get("training", True) for settings, _ in internals.noise_settings(backbone))


@contextmanager
def same_neftune(backbone: Any, layout: Layout) -> Iterator[None]:
    """`Trainer`'s NEFTune divides its noise by the square root of the row's width."""
    embedding = backbone.get_input_embeddings()
    alpha = getattr(embedding, "neftune_noise_alpha", None)
    if alpha is not None:
        embedding.neftune_noise_alpha = alpha * (layout.size / layout.shape[1]) ** 0.5
    try:
        yield
    finally:
        if alpha is not None:
            embedding.neftune_noise_alpha = alpha
