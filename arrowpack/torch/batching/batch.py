"""The batch of a model that reads one stream of tokens, with the images that they stand for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from arrowpack.columns.schema import POSITION_IDS
from arrowpack.columns.segments import Segments
from arrowpack.columns.trained import IGNORED, is_trained
from arrowpack.errors import InvalidValueError, warn
from arrowpack.options import IGNORE_INDEX
from arrowpack.torch.batching.forms import Form, PaddedRows, boundaries
from arrowpack.torch.batching.grid import Grid
from arrowpack.torch.batching.guards import check_single_stream, refuse_dropped_inputs
from arrowpack.torch.batching.link import Link, Setup
from arrowpack.torch.batching.masks import Attention
from arrowpack.torch.batching.rows import PackedRows
from arrowpack.torch.batching.settings import Settings, Traits, form_of
from arrowpack.torch.batching.trainers import (
    refuse_shuffled_mix,
    warn_of_grid,
    warn_of_removed_masks,
)
from arrowpack.torch.batching.vision import TOKEN_TYPES, Media
from arrowpack.torch.results import SEQUENCE_IDS
from arrowpack.util.arrays import Ints, offsets_of

Place = Callable[[NDArray[Any], int], torch.Tensor]
"""Lays out one value per stored token, and fills the other cells."""
PADDING_COST = (
    "The loss is right, but a batch takes the time and memory of its number of sequences times the "
    "longest one."
)


def token_batch(
    settings: Settings, traits: Traits, given: PackedRows, link: Link, setup: Setup
) -> dict[str, Any]:
    vision, form = traits.vision, form_of(settings, traits)
    handled = vision.columns | {TOKEN_TYPES} if vision else set()
    keep = [name for name in settings.keep if name not in handled]
    check_single_stream(given)
    refuse_shuffled_mix(setup)
    warn_of_removed_masks(link, setup, given)
    refuse_dropped_inputs(given, {"token_type_ids", *handled, *keep}, traits.inputs)
    media = Media(vision, given) if vision else None
    keeps_pixels = traits.inputs is not None and any("pixel_" in name for name in keep)
    if form.packed and (keeps_pixels or (media and not media.vision.packs)):
        form = PaddedRows()
        warn(
            "No packed form is proved right for these images or videos, so each sequence of a "
            f"batch that has some gets a padded row of its own. {PADDING_COST}"
        )

    grid, place = lay_out(
        given, form, settings.seq_length, form.packed and not traits.drops_padding
    )
    if form.packed and traits.inputs is not None:
        warn_of_grid(link, setup, grid)
    labels = _labels(given, media)
    if "labels" in (traits.inputs or ()) and labels.max() == IGNORE_INDEX:
        link.warn_once(
            "targets",
            "A batch has no token to train on, so its mean loss is NaN. Remove the sequences that "
            "have none, or use larger batches.",
        )
    start = given.first_position() if settings.position_start is None else settings.position_start
    batch: dict[str, Any] = {
        "input_ids": place(given.input_ids, settings.pad_token_id),
        "labels": place(labels, IGNORE_INDEX),
        **form.inputs(grid, Attention(settings.causal, traits.layers, settings.mask_dtype), start),
    }
    if form.packed and traits.spare_boundaries:
        batch |= boundaries(grid)
    if "token_type_ids" in given.names:
        batch["token_type_ids"] = place(given.integers("token_type_ids"), 0)
    if settings.causal:
        batch["use_cache"] = False
    if media is not None:
        batch |= {TOKEN_TYPES: place(media.token_types, 0), **media.tensors()}
        if form.packed and media.vision.positions:
            offsets = place(media.position_offsets(), 0).permute(2, 0, 1).contiguous()
            batch[POSITION_IDS] = batch[POSITION_IDS] + offsets
    drop_unused(batch, traits, "labels", "use_cache", TOKEN_TYPES)
    if settings.sequence_ids or keep:
        given.require_known_sequences()
    if settings.sequence_ids:
        batch[SEQUENCE_IDS] = grid.sequence_ids()
    for name in keep:
        add_kept(batch, name, *given.kept(name), place)
    return batch


def lay_out(
    given: PackedRows, form: Form, width: int | None, keeps_padding: bool
) -> tuple[Grid, Place]:
    if keeps_padding:
        segments = Segments(*map(np.concatenate, zip(*given.segments, strict=True)))
        counts = np.array([len(row.lengths) for row in given.segments])
        return (grid := Grid(segments, form.rows(counts), width)), grid.place
    if not len(given.lengths):
        raise InvalidValueError("The batch has only padding.")
    grid = Grid(Segments.of(given.lengths), form.rows(np.array(given.counts)), width)
    return grid, lambda values, fill: grid.place(values[given.is_token], fill)


def _labels(given: PackedRows, media: Media | None) -> Ints:
    masks = {name: given.integers(name) for name in given.names & IGNORED.keys()}
    is_target = is_trained(masks, len(given.input_ids)) & given.is_token
    is_target[offsets_of(np.concatenate([row.lengths for row in given.segments]))[:-1]] = False
    if media and "labels" not in masks:
        is_target &= ~media.is_placeholder
    return np.where(is_target, masks.get("labels", given.input_ids), IGNORE_INDEX)


def drop_unused(batch: dict[str, Any], traits: Traits, *names: str) -> None:
    """Remove those of `names` that the model is known not to take."""
    for name in () if traits.inputs is None else set(names) - traits.inputs:
        batch.pop(name, None)


def add_kept(batch: dict[str, Any], name: str, values: Any, per_token: bool, place: Place) -> None:
    if name in batch or name == "attention_mask":
        raise InvalidValueError(f"keep names {name!r}, which the collator makes itself.")
    if isinstance(values, np.ndarray):
        values = place(values, 0) if per_token else torch.from_numpy(values)
    batch[name] = values
