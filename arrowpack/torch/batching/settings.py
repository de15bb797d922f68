"""What decides a collator's batches: the user's settings, and the traits of the model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from arrowpack.errors import InvalidValueError
from arrowpack.options import IGNORE_INDEX, MAX_SEQ_LENGTH
from arrowpack.torch.batching.forms import Form, PaddedRows, form_with
from arrowpack.torch.batching.masks import LayerType
from arrowpack.torch.batching.vision import Vision
from arrowpack.util.arrays import Ints, offsets_of
from arrowpack.util.checks import column_names, integer


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of `Collator`, which describes them."""

    keep: Sequence[str] = ()
    sequence_ids: bool = False
    seq_length: int | None = None
    pad_token_id: int = 0
    packed: bool = True
    flatten: bool = True
    causal: bool = True
    mask: bool | None = None
    flash_attention: bool = False
    seq_idx: bool = False
    position_start: int | None = None
    mask_dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        object.__setattr__(self, "keep", column_names("keep", self.keep))
        if self.position_start is not None:
            integer("position_start", self.position_start, 0)
        if self.seq_length is not None:
            integer("seq_length", self.seq_length, 1, MAX_SEQ_LENGTH)
            if self.flatten and self.packed:
                raise InvalidValueError("seq_length is the width of a batch with flatten=False.")


@dataclass(frozen=True)
class Decoder:
    """How a model makes its decoder's input from `labels`."""

    start: int | Literal["last"] | None
    """The first input. mBART takes the last label. None if only the model can make the input."""
    pad: int
    """Replaces -100."""
    layers: tuple[LayerType, ...]

    def shifted(self, labels: Ints, lengths: Ints) -> Ints:
        """The labels of each sequence, moved one step to the right."""
        tokens = np.where(labels == IGNORE_INDEX, self.pad, labels)
        firsts, inputs = offsets_of(lengths)[:-1][lengths > 0], np.roll(tokens, 1)
        if self.start == "last":
            counts = np.add.reduceat(tokens != self.pad, firsts, dtype=np.int64)
            inputs[firsts] = tokens[firsts + np.maximum(counts - 1, 0)]
        else:
            inputs[firsts] = self.start
        return inputs


@dataclass(frozen=True)
class Traits:
    """What `Collator.for_model` found out about a model."""

    inputs: frozenset[str] | None = None
    """The arguments that it takes. None if no model was checked."""
    layers: tuple[LayerType, ...] = ()
    decoder: Decoder | None = None
    vision: Vision | None = None
    form: Form | None = None
    """The packed form that was proved on it."""
    backends: frozenset[str] = frozenset()
    """The attention back ends under which that form is right. "flash" stands for all versions."""
    spare_boundaries: bool = False
    """Add the boundaries that only flash attention would need."""
    needs_packing: bool = False
    """The form is right only under `enable_packing`."""
    drops_padding: bool = False
    """Leave out the padding that is stored in packs."""
    follows_dtype: bool = False
    """Masks get the type that the model has when the batch is made."""


def form_of(settings: Settings, traits: Traits) -> Form:
    flatten, flash = settings.flatten, bool(settings.flash_attention)
    mask = not (flatten and settings.causal) if settings.mask is None else bool(settings.mask)
    if flash and (mask or not settings.packed):
        raise InvalidValueError(
            "flash_attention takes boundaries, not a mask, so it needs flatten=True and "
            "causal=True."
        )
    if not settings.packed:
        return PaddedRows()
    if traits.decoder and (settings.seq_idx or not mask):
        raise InvalidValueError("An encoder-decoder model can be packed only with masks.")
    return form_with(mask, flash, flatten, settings.seq_idx, traits.form)
