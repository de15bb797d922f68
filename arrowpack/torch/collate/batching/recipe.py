"""What decides a collator's batches: the user's settings, the form, and what the model takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch

from arrowpack.errors import InvalidValueError
from arrowpack.options import IGNORE_INDEX, MAX_SEQ_LENGTH
from arrowpack.torch.collate.batching.forms import Flat, Form, Masked, Padded
from arrowpack.torch.collate.batching.masks import LayerType
from arrowpack.torch.collate.batching.vision import Vision
from arrowpack.util.arrays import Ints, offsets_of
from arrowpack.util.checks import column_names, integer


@dataclass(frozen=True, kw_only=True)
class CollatorSettings:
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
        firsts = offsets_of(lengths)[:-1][lengths > 0]
        inputs = np.roll(tokens, 1)
        if self.start == "last":
            counts = np.add.reduceat(tokens != self.pad, firsts, dtype=np.int64)
            inputs[firsts] = tokens[firsts + np.maximum(counts - 1, 0)]
        else:
            inputs[firsts] = self.start
        return inputs


@dataclass(frozen=True)
class ModelInputs:
    """What a model needs in any form of batch."""

    names: frozenset[str]
    """The names of the arguments of its `forward`."""
    causal: bool
    position_start: int
    pad: int
    dtype: torch.dtype
    layers: tuple[LayerType, ...]
    has_router: bool
    """Its loss would count padding, since a packed batch has no 2-D mask."""
    decoder: Decoder | None = None
    vision: Vision | None = None
    shifts_labels: bool = True
    """Whether its loss predicts each label from the token before it."""
    predicts_tokens: bool = True
    """False for a token classifier, whose labels are classes."""

    def recipe(self, form: Form, options: Mapping[str, Any] = {}) -> Recipe:
        """The recipe for a form, as far as `options`, which are `CollatorSettings`, allow it."""
        values: dict[str, Any] = {
            "causal": self.causal,
            "position_start": self.position_start,
            "pad_token_id": self.pad,
            "mask_dtype": self.dtype,
            "packed": not isinstance(form, Padded),
        }
        if not isinstance(form, Padded):
            values |= {"flatten": form.flatten, "seq_idx": form.seq_idx}
            values["mask"] = isinstance(form, Masked)
            values["flash_attention"] = isinstance(form, Flat) and form.boundaries
        return Recipe.of(CollatorSettings(**values | dict(options)), self, form)


@dataclass(frozen=True)
class Recipe:
    """With the rows, this alone decides a batch."""

    settings: CollatorSettings
    form: Form
    inputs: ModelInputs | None
    """None if no model was checked."""

    @classmethod
    def of(
        cls, settings: CollatorSettings, inputs: ModelInputs | None, proved: Form | None
    ) -> Recipe:
        """`proved` decides what the settings leave open."""
        flatten = settings.flatten
        is_masked = not (flatten and settings.causal) if settings.mask is None else settings.mask
        if settings.flash_attention and (is_masked or not settings.packed):
            raise InvalidValueError(
                "flash_attention takes boundaries, not a mask, so it needs flatten=True and "
                "causal=True."
            )
        if not settings.packed:
            return cls(settings, Padded(), inputs)
        if inputs and inputs.decoder and (settings.seq_idx or not is_masked):
            raise InvalidValueError("An encoder-decoder model can be packed only with masks.")
        if is_masked:
            masked = proved if isinstance(proved, Masked) else Masked()
            return cls(settings, replace(masked, flatten=flatten, seq_idx=settings.seq_idx), inputs)
        boundaries = settings.flash_attention or (isinstance(proved, Flat) and proved.boundaries)
        return cls(settings, Flat(flatten, bool(boundaries), settings.seq_idx), inputs)

    @property
    def vision(self) -> Vision | None:
        return self.inputs.vision if self.inputs else None

    @property
    def shifts_labels(self) -> bool:
        return self.inputs.shifts_labels if self.inputs else self.settings.causal

    @property
    def passed(self) -> set[str]:
        """The columns that reach the batch besides the usual ones."""
        return {*self.settings.keep, *(self.vision.columns if self.vision else ())}

    def takes(self, name: str) -> bool:
        """False if the model is known to have no such argument."""
        names = self.inputs.names if self.inputs else {name}
        return name in names or (name == "use_cache" and "kwargs" in names)
