"""`Rules`: what the proof allows for one model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from arrowpack.torch.collate.batching.recipe import ModelInputs

Counting = Literal["cells", "mask", "ids"]
"""What a model counts when it gets no `position_ids`: all cells of a row (Llama, BERT), those in
the mask (OPT), or those that don't hold the pad id (RoBERTa)."""
ImageAttention = Literal["causal", "blocks", "sliding blocks"]
"""The tokens of an image may see each other in all layers, or in those that have a window."""


@dataclass(frozen=True)
class Rules:
    """How a model's calls can be packed."""

    inputs: ModelInputs
    shares: bool
    counting: Counting = "cells"
    relative_up_to: int = 0
    """In rows up to this width, only the distances between positions matter."""
    scales_with_width: bool = False
    """In wider rows, the highest position of the batch changes all rotary frequencies."""
    caches: bool = True
    """The keys and values of a packed call fill its cache."""
    refills: bool = True
    """The ordinary call can fill the cache later."""
    packs_head: bool = False
    """The head and its loss are right on the packed row."""
    packs_left: bool = True
    """Padding on the left doesn't change a sequence's output, other than by its positions."""
    mixers: tuple[type, ...] = ()
    """The kinds of layer whose own `forward` needs whole sequences."""
    editing_hooks: frozenset[int] = frozenset()
    """The keys of the user's hooks that changed values during the proof."""
    images: ImageAttention | None = None
    """None unless these are the rules for calls with images."""
