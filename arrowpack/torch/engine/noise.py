"""The noise of a packed call: dropout, and NEFTune's noise on the embeddings."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from arrowpack.errors import InvalidValueError
from arrowpack.torch import internals
from arrowpack.torch.engine.host import Host
from arrowpack.torch.engine.layout import Layout
from arrowpack.torch.engine.sequences import pack_lengths
from arrowpack.torch.engine.wrapper import Call

_LENGTHS = "arrowpack_sequence_lengths"
"""An embedding has this attribute during a call on packs with NEFTune."""


def has_noise(backbone: torch.nn.Module) -> bool:
    """Whether a call would have dropout or other noise."""
    # Each module has its own mode: a new LoRA trains inside a model in evaluation mode.
    is_any_training = any(module.training for module in backbone.modules())
    if not is_any_training:
        return False
    # A rate in the config has no mode, and may belong to any module.
    return any(settings.get("training", True) for settings, _ in internals.noise_settings(backbone))


def has_neftune(model: torch.nn.Module) -> bool:
    """Whether `Trainer`'s NEFTune is on. It divides its noise by the root of the row's width."""
    embedding = internals.embedding_with_neftune(model)
    return embedding is not None and embedding.training


@contextmanager
def same_neftune(model: Any, layout: Layout) -> Iterator[None]:
    """Each token of the packed row gets the noise that it would get in the caller's batch."""
    embedding = internals.embedding_with_neftune(model)
    if embedding is None:
        yield
        return
    attributes = vars(embedding)
    if _LENGTHS in attributes:
        name = _LENGTHS
        value = layout.pack(attributes[name])
    else:
        name = internals.NEFTUNE_ALPHA
        value = attributes[name] * (layout.size / layout.shape[1]) ** 0.5
    before = attributes[name]
    setattr(embedding, name, value)
    try:
        yield
    finally:
        setattr(embedding, name, before)


@contextmanager
def neftune_for_each_sequence(call: Call) -> Iterator[None]:
    """In a batch of packs, each sequence gets the noise that it would get alone."""
    embedding = internals.embedding_with_neftune(call.module)
    lengths = None if _LENGTHS in vars(embedding) else _lengths_by_cell(call)
    if lengths is None:
        yield
        return
    hooks = internals.forward_hooks(embedding)[1]
    replaced = internals.neftune_hooks(embedding)
    hooks.update(dict.fromkeys(replaced, _add_noise))
    setattr(embedding, _LENGTHS, lengths)
    try:
        yield
    finally:
        delattr(embedding, _LENGTHS)
        hooks.update(replaced)


@internals.uncompiled
def _lengths_by_cell(call: Call) -> torch.Tensor | None:
    """For each cell, the length of its sequence. None if the batch has no packs."""
    decoder_mask = call.given.get("decoder_attention_mask")
    if decoder_mask is not None and getattr(decoder_mask, "ndim", None) != 2:
        raise InvalidValueError(
            "In the packs of an encoder-decoder model, neftune_noise_alpha would give each "
            "sequence the little noise of its whole row. Pass packed=False to the collator."
        )
    lengths = pack_lengths(call.given, Host(call.given))
    if lengths is None:
        return None
    positions = call.given["position_ids"]
    cells = np.repeat(lengths, lengths).reshape(-1, positions.shape[-1])
    return torch.from_numpy(cells).to(positions.device)


def _add_noise(embedding: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
    """NEFTune's hook, with each sequence's length in place of the row's width."""
    if not embedding.training:
        return output
    lengths = getattr(embedding, _LENGTHS, None)
    if lengths is None or lengths.shape[-1] != output.shape[1]:  # a call on other tokens
        lengths = torch.tensor(output.shape[1])
    sizes = lengths.to(output.device)[..., None] * output.shape[2]
    limits: torch.Tensor = getattr(embedding, internals.NEFTUNE_ALPHA) / sizes.sqrt()
    return output + torch.empty_like(output).uniform_(-1, 1) * limits.to(output.dtype)
