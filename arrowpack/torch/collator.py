"""`Collator`: packed rows, as the keyword arguments of a transformers model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

import torch

from arrowpack.errors import InvalidValueError
from arrowpack.options import MAX_SEQ_LENGTH
from arrowpack.torch.batch import token_batch
from arrowpack.torch.guards import log_unchecked, warn_if_positions_are_ignored
from arrowpack.torch.masks import LayerType, MaskForm
from arrowpack.torch.rows import PackedRows
from arrowpack.torch.seq2seq import Decoder, seq2seq_batch
from arrowpack.torch.trainers import refuse_context_parallelism, refuse_dispatch
from arrowpack.torch.vision import Vision
from arrowpack.util.checks import column_names, integer, one_of


@dataclass(frozen=True, kw_only=True)
class Collator:
    """Make a batch for which `model(**batch).loss` is the loss of the unpacked sequences.

    Use `Collator.for_model(model)`, which chooses the settings and proves them on the model. Called
    with a list of packed rows, or with the result of `arrowpack.pack`, it returns the batch.

    Labels are -100 on each sequence's first token, on padding, and where `completion_mask` or
    `assistant_masks` is 0. A packed batch has `use_cache=False` and no 2-D `attention_mask`, since
    either would make transformers ignore the boundaries in `position_ids`.

    Only a collator from `for_model` takes images, videos, or the targets of an encoder-decoder.

    Args:
        keep: Columns to pass on. One value per token gives the shape of `input_ids`; one value per
            sequence gives one entry per sequence.
        sequence_ids: Add `sequence_ids`, which numbers the batch's sequences, with -1 on padding.
        seq_length: The width of an unflattened batch; the longest row's by default.
        pad_token_id: Fills shorter rows of an unflattened batch. Nothing attends to it.
        packed: False gives each sequence a padded row of its own, with a 2-D `attention_mask`.
        flatten: Join the rows into one. Otherwise the batch is `(batch, seq_length)`.
        causal: False lets a token see its whole sequence, for encoders.
        mask: Add a block-diagonal `attention_mask`. By default, unless it is flat and causal.
        flash_attention: Add `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and `max_length_k`.
        seq_idx: Add `seq_idx`, for state-space models.
        position_start: The position of each first token. By default, the first that is stored.
        mask_dtype: Of the additive mask. It should be the model's.
    """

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
    # What only `for_model` sets.
    _mask_form: MaskForm = field(default="additive", repr=False)
    _layers: tuple[LayerType, ...] = field(default=(), repr=False)
    _model_inputs: frozenset[str] | None = field(default=None, repr=False)
    _decoder: Decoder | None = field(default=None, repr=False)
    _vision: Vision | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "keep", column_names("keep", self.keep))
        one_of("mask form", self._mask_form, get_args(MaskForm))
        if self.position_start is not None:
            integer("position_start", self.position_start, 0)
        if self.flash_attention and not (self.packed and self.flatten and not self._adds_mask):
            raise InvalidValueError(
                "flash_attention takes boundaries, not a mask, so it needs flatten=True and "
                "causal=True."
            )
        if self.seq_length is not None:
            integer("seq_length", self.seq_length, 1, MAX_SEQ_LENGTH)
            if self.flatten and self.packed:
                raise InvalidValueError("seq_length is the width of a batch with flatten=False.")
        if self._decoder and self.packed and (self.seq_idx or not self._adds_mask):
            raise InvalidValueError("An encoder-decoder model can be packed only with masks.")
        uses_positions = self.packed and not (self._adds_mask or self.flash_attention)
        if uses_positions and self._model_inputs is None:
            warn_if_positions_are_ignored()

    @classmethod
    def for_model(cls, model: torch.nn.Module, **options: Any) -> Collator:
        """The cheapest collator that `check_isolation` proves right on this model.

        If no packed form is right, each sequence gets a padded row, with a warning. `options` are
        those of `Collator`, such as `keep` and `sequence_ids`.
        """
        from arrowpack.torch.choice import choose_collator

        return choose_collator(model, options, cls)

    @property
    def _adds_mask(self) -> bool:
        return not (self.flatten and self.causal) if self.mask is None else self.mask

    def __call__(self, rows: Any) -> dict[str, Any]:
        given = PackedRows(rows)
        if self._model_inputs is None:
            log_unchecked()
        if self.packed:
            refuse_context_parallelism()
        if self._decoder is None:
            batch, has_only_rows = token_batch(self, given)
        else:
            batch, has_only_rows = seq2seq_batch(self, self._decoder, given)
        refuse_dispatch(self, has_only_rows)
        return batch
