"""The batch of a model that reads one stream of tokens, with the images that they stand for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from arrowpack.columns.schema import POSITION_IDS
from arrowpack.columns.trained import IGNORED
from arrowpack.errors import warn
from arrowpack.options import IGNORE_INDEX
from arrowpack.torch.grid import Grid
from arrowpack.torch.guards import check_single_stream, refuse_dropped_inputs, refuse_kept_twice
from arrowpack.torch.masks import attention_mask
from arrowpack.torch.results import SEQUENCE_IDS
from arrowpack.torch.rows import PackedRows
from arrowpack.torch.vision import TOKEN_TYPES, Media
from arrowpack.util.arrays import offsets_of, ranges

if TYPE_CHECKING:
    from arrowpack.torch.collator import Collator

PADDING_COST = (
    "The loss is right, but a batch takes the time and memory of its number of sequences times the "
    "longest one."
)


def token_batch(collator: Collator, given: PackedRows) -> tuple[dict[str, Any], bool]:
    """The batch, and whether the first axis of all its values is its rows."""
    vision, inputs = collator._vision, collator._model_inputs
    handled = vision.columns | {TOKEN_TYPES} if vision else set()
    keep = [name for name in collator.keep if name not in handled]
    check_single_stream(given)
    refuse_dropped_inputs(given, {"token_type_ids", *handled, *keep}, inputs)
    media = Media(vision, given) if vision else None

    packed = collator.packed and _can_pack(collator, media, keep)
    grid = Grid(given.segments, packed, collator.flatten, collator.seq_length)
    batch: dict[str, Any] = {
        "input_ids": grid.place(given.input_ids, collator.pad_token_id),
        "labels": _labels(given, grid, media),
    }
    if "token_type_ids" in given.names:
        batch["token_type_ids"] = grid.place(given.integers("token_type_ids"), 0)
    if packed:
        batch |= _boundaries(collator, given, grid, media)
    else:
        batch["attention_mask"] = grid.per_segment((~grid.is_padding).astype(np.int64))
    if collator.causal:
        batch["use_cache"] = False
    if media is not None:
        batch |= {TOKEN_TYPES: grid.place(media.token_types, 0), **media.tensors()}
    if inputs is not None:
        unused = {"labels", "use_cache", TOKEN_TYPES} - inputs
        batch = {name: value for name, value in batch.items() if name not in unused}

    if collator.sequence_ids or keep:
        given.require_known_sequences()
    if collator.sequence_ids:
        numbers = np.cumsum(~grid.is_padding) - 1
        batch[SEQUENCE_IDS] = grid.per_segment(np.where(grid.is_padding, -1, numbers))
    per_sequence = _add_kept(batch, keep, given, grid)
    has_axes = POSITION_IDS in batch and batch[POSITION_IDS].ndim == 3
    return batch, not (per_sequence or collator.flash_attention or media or has_axes)


def _can_pack(collator: Collator, media: Media | None, keep: list[str]) -> bool:
    """A form that is right for text may be wrong for images."""
    is_unchecked = collator._model_inputs is not None and any("pixel_" in name for name in keep)
    if is_unchecked or (media and not media.vision.packs):
        warn(
            "No packed form is proved right for these images or videos, so each sequence of a "
            f"batch that has some gets a padded row of its own. {PADDING_COST}"
        )
        return False
    return True


def _labels(given: PackedRows, grid: Grid, media: Media | None) -> torch.Tensor:
    if "labels" in given.names:
        labels = given.integers("labels")
    else:
        labels = given.input_ids.copy()
        if media:
            labels[media.is_placeholder] = IGNORE_INDEX
    for name in given.names & IGNORED.keys() - {"labels"}:
        labels[given.integers(name) == 0] = IGNORE_INDEX
    placed = grid.place(labels, IGNORE_INDEX)
    cells = placed.numpy().reshape(-1)
    cells[offsets_of(grid.lengths)[:-1]] = IGNORE_INDEX
    if grid.is_padding.any():
        cells[np.repeat(grid.is_padding, grid.lengths)] = IGNORE_INDEX
    return placed


def _boundaries(
    collator: Collator, given: PackedRows, grid: Grid, media: Media | None
) -> dict[str, Any]:
    lengths, start = grid.lengths, collator.position_start
    start = given.first_position() if start is None else start
    positions = grid.shaped(ranges(np.zeros_like(lengths), lengths))
    found: dict[str, Any] = {POSITION_IDS: positions + start if start else positions}
    if media is not None and media.vision.positions:
        found[POSITION_IDS] = found[POSITION_IDS] + media.position_offsets(grid)
    if collator.seq_idx or collator._adds_mask:
        segments = grid.per_segment(np.arange(len(lengths), dtype=np.int32))
        if collator.seq_idx:
            found["seq_idx"] = segments
        if collator._adds_mask:
            layers, form, dtype = collator._layers, collator._mask_form, collator.mask_dtype
            found["attention_mask"] = attention_mask(
                segments, positions, collator.causal, layers, form, dtype
            )
    if collator.flash_attention:
        for side in "qk":
            found[f"cu_seq_lens_{side}"] = torch.from_numpy(offsets_of(lengths).astype(np.int32))
            found[f"max_length_{side}"] = int(lengths.max())
    return found


def _add_kept(batch: dict[str, Any], keep: list[str], given: PackedRows, grid: Grid) -> bool:
    """Returns whether any column is per sequence."""
    refuse_kept_twice(keep, batch.keys())
    any_per_sequence = False
    for name in keep:
        values, per_token = given.kept(name)
        if isinstance(values, list):
            batch[name] = values
        else:
            batch[name] = grid.place(values, 0) if per_token else torch.from_numpy(values)
        any_per_sequence |= not per_token
    return any_per_sequence
