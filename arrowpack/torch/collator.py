"""`Collator`: packed rows, as the keyword arguments of a transformers model."""

from __future__ import annotations

import functools
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any, get_args

import numpy as np
import torch
from packaging.version import Version

from arrowpack.columns.padding import IGNORE_INDEX
from arrowpack.columns.schema import POSITION_IDS, SEQ_LENGTHS
from arrowpack.columns.trained import IGNORED
from arrowpack.errors import InvalidValueError, warn
from arrowpack.options import MAX_SEQ_LENGTH
from arrowpack.torch.grid import Grid
from arrowpack.torch.masks import LayerType, MaskForm, attention_mask
from arrowpack.torch.rows import PackedRows
from arrowpack.torch.trainers import refuse_context_parallelism, refuse_dispatch
from arrowpack.util.arrays import offsets_of, ranges
from arrowpack.util.checks import column_names, integer, one_of

SEQUENCE_IDS = "sequence_ids"
_ISOLATES_FROM = {"transformers": "4.56", "torch": "2.6"}
_READ = {"input_ids", "labels", POSITION_IDS, "token_type_ids", "attention_mask"}
_MODEL_INPUT = re.compile(
    r"pixel_.*|.*_grid_thw|image_(sizes|patches|embeds)|input_(features|values).*|inputs_embeds"
    r"|decoder_input_ids|cross_attention_mask|mm_token_type_ids"
)


@dataclass(frozen=True, kw_only=True)
class Collator:
    """Make a batch for which `model(**batch).loss` is the loss of the unpacked sequences.

    Use `Collator.for_model(model)`, which chooses the settings and proves them on the model. Called
    with a list of packed rows, or with the result of `arrowpack.pack`, it returns the batch.

    Labels are -100 on each sequence's first token, on padding, and where `completion_mask` or
    `assistant_masks` is 0. A packed batch has `use_cache=False` and no 2-D `attention_mask`, since
    either would make transformers ignore the boundaries in `position_ids`.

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
        uses_positions = self.packed and not (self._adds_mask or self.flash_attention)
        if uses_positions and self._model_inputs is None:
            _warn_if_positions_are_ignored()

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
        self._check_columns(given)
        grid = Grid(given.segments, self.packed, self.flatten, self.seq_length)
        labels = given.integers("labels") if "labels" in given.names else given.input_ids.copy()
        for name in given.names & IGNORED.keys() - {"labels"}:
            labels[given.integers(name) == 0] = IGNORE_INDEX
        batch: dict[str, Any] = {
            "input_ids": grid.place(given.input_ids, self.pad_token_id),
            "labels": grid.place(labels, IGNORE_INDEX),
        }
        flat_labels = batch["labels"].numpy().reshape(-1)
        flat_labels[offsets_of(grid.lengths)[:-1]] = IGNORE_INDEX
        if grid.is_padding.any():
            flat_labels[np.repeat(grid.is_padding, grid.lengths)] = IGNORE_INDEX
        if "token_type_ids" in given.names:
            batch["token_type_ids"] = grid.place(given.integers("token_type_ids"), 0)

        if self.packed:
            refuse_context_parallelism()
            start = given.first_position() if self.position_start is None else self.position_start
            batch |= self._boundaries(grid, start)
        else:
            batch["attention_mask"] = grid.per_segment((~grid.is_padding).astype(np.int64))
        if self.causal:
            batch["use_cache"] = False
        if self._model_inputs is not None:
            unused = {"labels", "use_cache"} - self._model_inputs
            batch = {name: value for name, value in batch.items() if name not in unused}

        per_sequence = self._add_kept(batch, given, grid)
        refuse_dispatch(self, has_only_rows=not (per_sequence or self.flash_attention))
        return batch

    def _check_columns(self, given: PackedRows) -> None:
        if self._model_inputs is None:
            _log_unchecked()
        if not given.rows[0].keys() & {SEQ_LENGTHS, *IGNORED}:
            _log_removed_columns()
        for name in sorted(given.names - _READ - set(self.keep)):
            if _MODEL_INPUT.fullmatch(name) or name in (self._model_inputs or ()):
                raise InvalidValueError(
                    f"The rows have the model input {name!r}, which the collator would drop. "
                    f"Remove the column, or pass it on as it is with keep=[{name!r}]."
                )

    def _boundaries(self, grid: Grid, position_start: int) -> dict[str, Any]:
        lengths = grid.lengths
        positions = grid.shaped(ranges(np.zeros_like(lengths), lengths))
        found: dict[str, Any] = {
            POSITION_IDS: positions + position_start if position_start else positions
        }
        if self.seq_idx or self._adds_mask:
            segments = grid.per_segment(np.arange(len(lengths), dtype=np.int32))
            if self.seq_idx:
                found["seq_idx"] = segments
            if self._adds_mask:
                found["attention_mask"] = attention_mask(
                    segments, positions, self.causal, self._layers, self._mask_form, self.mask_dtype
                )
        if self.flash_attention:
            for side in "qk":
                found[f"cu_seq_lens_{side}"] = torch.from_numpy(
                    offsets_of(lengths).astype(np.int32)
                )
                found[f"max_length_{side}"] = int(lengths.max())
        return found

    def _add_kept(self, batch: dict[str, Any], given: PackedRows, grid: Grid) -> bool:
        """Returns whether any column is per sequence."""
        if self.sequence_ids or self.keep:
            given.require_known_padding()
        if self.sequence_ids:
            numbers = np.cumsum(~grid.is_padding) - 1
            batch[SEQUENCE_IDS] = grid.per_segment(np.where(grid.is_padding, -1, numbers))
        any_per_sequence = False
        for name in self.keep:
            if name in batch or name == "attention_mask":
                raise InvalidValueError(f"keep names {name!r}, which the collator makes itself.")
            values, per_token = given.kept(name)
            if isinstance(values, list):
                batch[name] = values
            else:
                batch[name] = grid.place(values, 0) if per_token else torch.from_numpy(values)
            any_per_sequence |= not per_token
        return any_per_sequence


def _warn_if_positions_are_ignored() -> None:
    """transformers isn't a required dependency, so its version must be checked here."""
    try:
        found = {name: metadata.version(name) for name in _ISOLATES_FROM}
    except metadata.PackageNotFoundError:
        return
    for name, least in _ISOLATES_FROM.items():
        if Version(found[name]).release < Version(least).release:
            warn(
                f"With {name} {found[name]}, sdpa and eager attention may ignore the boundaries in "
                f"position_ids, so that packed sequences attend to each other. Upgrade to {least}, "
                "or use Collator.for_model(model)."
            )


@functools.cache
def _log_removed_columns() -> None:
    """Once per process. A collator can't tell whether a loss mask was among the removed columns."""
    logging.getLogger("arrowpack").warning(
        "The packed rows have lost columns on the way to the collator, and every token is trained "
        "on. If the data has completion_mask or assistant_masks, set remove_unused_columns=False."
    )


@functools.cache
def _log_unchecked() -> None:
    """Once per process."""
    logging.getLogger("arrowpack").warning(
        "This Collator is unchecked: on some models, packed sequences would see each other. "
        "Collator.for_model(model) proves its settings on your model."
    )
