"""The batch of a model that reads one stream of tokens, with the images that they stand for."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from arrowpack.core.columns.names import SHIFT_LABELS
from arrowpack.core.columns.schema import POSITION_IDS
from arrowpack.core.columns.segments import Segments
from arrowpack.errors import InvalidValueError
from arrowpack.options import IGNORE_INDEX
from arrowpack.torch.collate.batching import guards, pairs, targets
from arrowpack.torch.collate.batching.forms import Flat, Form, Padded, segments_by_row
from arrowpack.torch.collate.batching.grid import Grid, Place, add_kept
from arrowpack.torch.collate.batching.masks import Attention
from arrowpack.torch.collate.batching.recipe import Recipe
from arrowpack.torch.collate.batching.rows import PackedRows
from arrowpack.torch.collate.batching.seq2seq import seq2seq_batch
from arrowpack.torch.collate.batching.trees import IS_TREE, ORDINARY_PACKS, TreeIds
from arrowpack.torch.collate.batching.vision import TOKEN_TYPES, Media
from arrowpack.torch.collate.results import SEQUENCE_IDS
from arrowpack.util.arrays import Ints

PADDING_COST = (
    "The loss is right, but a batch takes the time and memory of its number of sequences times the "
    "longest one."
)


def make_batch(given: PackedRows, recipe: Recipe) -> tuple[dict[str, Any], list[str]]:
    """The batch, and the texts of any warnings about it. It depends on nothing else."""
    inputs = recipe.inputs
    warnings: list[str] = []
    if given.is_tree:
        batch, warnings = _tree_batch(given, recipe)
    elif inputs and inputs.decoder:
        batch = seq2seq_batch(given, recipe, inputs)
    else:
        batch, warnings = _single_stream_batch(given, recipe)
    if "labels" in batch and pairs.has_rejected(given.rows):
        pairs.require_told_apart(recipe.settings)
        batch["labels"] = batch["labels"].as_subclass(pairs.PairLabels)
    return batch, warnings


def _tree_batch(given: PackedRows, recipe: Recipe) -> tuple[dict[str, Any], list[str]]:
    """It has one form for all models. Their guard makes a mask where one is needed."""
    _refuse_without_common_prefixes(given, recipe)
    settings = recipe.settings
    form = Flat(flatten=settings.flatten and settings.seq_length is None)
    batch, warnings = _single_stream_batch(given, replace(recipe, form=form))
    batch["input_ids"] = batch["input_ids"].as_subclass(TreeIds)
    batch[IS_TREE] = True
    return batch, warnings


def _refuse_without_common_prefixes(given: PackedRows, recipe: Recipe) -> None:
    """Raise where equal tokens at the start of two sequences need not have equal outputs."""
    if not recipe.settings.causal:
        raise InvalidValueError(
            "Tree packs need a causal model. In this one, a token also sees those after it, so no "
            f"two sequences can share a prefix. For this model, {ORDINARY_PACKS}."
        )
    has_placeholders = recipe.vision and recipe.vision.token_types(given.input_ids).any()
    if has_placeholders or any("pixel_" in name for name in recipe.settings.keep):
        raise InvalidValueError(
            "Tree packs can't have images or videos, whose tokens are equal whatever they show. "
            f"For such data, {ORDINARY_PACKS}. enable_packing still shares prefixes within a batch."
        )


def _single_stream_batch(given: PackedRows, recipe: Recipe) -> tuple[dict[str, Any], list[str]]:
    settings = recipe.settings
    form = recipe.form
    inputs = recipe.inputs
    vision = recipe.vision
    warnings = []
    handled = vision.columns | {TOKEN_TYPES} if vision else set()
    keep = [name for name in settings.keep if name not in handled]
    guards.check_single_stream(given)
    names = inputs.names if inputs else None
    guards.refuse_dropped_inputs(given, {"token_type_ids", *handled, *keep}, names)
    guards.refuse_unread_masks(given, {*handled, *keep})
    guards.refuse_unread_targets(given, {*keep})
    media = Media(vision, given) if vision else None
    keeps_pixels = inputs and any("pixel_" in name for name in keep)
    if form != Padded() and (keeps_pixels or (media and not media.can_be_packed)):
        form = Padded()
        warnings.append(
            "No packed form is proved right for these images or videos, so each sequence of a "
            f"batch that has some gets a padded row of its own. {PADDING_COST}"
        )

    is_packed = form != Padded()
    has_router = bool(inputs and inputs.has_router)
    grid, place = _lay_out(given, form, settings.seq_length, is_packed and not has_router)
    if is_packed and has_router and not given.is_tree and (grid.numbers < 0).any():
        warnings.append(
            "If it is on, the router's loss counts the padding of this batch. To avoid that, make "
            "the collator with neither seq_length nor flatten=False."
        )
    labels = _labels(given, recipe, media)
    if inputs and labels is not None and labels.max() == IGNORE_INDEX:
        warnings.append(
            "A batch has no token to train on, so its mean loss is NaN. Remove the sequences that "
            "have none, or use larger batches."
        )
    start = given.first_position() if settings.position_start is None else settings.position_start
    attention = Attention(settings.causal, inputs.layers if inputs else (), settings.mask_dtype)
    batch: dict[str, Any] = {"input_ids": place(given.input_ids, settings.pad_token_id)}
    if labels is not None:
        batch["labels"] = place(labels, IGNORE_INDEX)
    batch |= form.inputs(grid, attention, start)
    if given.is_tree:
        batch[POSITION_IDS] += place(given.prefix_by_token, 0)
    if "token_type_ids" in given.names:
        batch["token_type_ids"] = place(given.integers("token_type_ids"), 0)
    if settings.causal and recipe.takes("use_cache"):
        batch["use_cache"] = False
    if media is not None:
        batch |= media.tensors()
        if recipe.takes(TOKEN_TYPES):
            batch[TOKEN_TYPES] = place(media.token_types, 0)
        if is_packed and media.vision.positions:
            offsets = place(media.position_offsets(), 0).permute(2, 0, 1).contiguous()
            batch[POSITION_IDS] = batch[POSITION_IDS] + offsets
    if settings.sequence_ids or keep:
        given.require_known_sequences()
    if settings.sequence_ids:
        batch[SEQUENCE_IDS] = grid.sequence_ids()
    for name in keep:
        if name == SHIFT_LABELS and name in given.names:
            batch[name] = place(targets.shifted(targets.labels_of(given, True)), IGNORE_INDEX)
        else:
            add_kept(batch, name, *given.kept(name), place)
    return batch, warnings


def _lay_out(
    given: PackedRows, form: Form, width: int | None, keeps_padding: bool
) -> tuple[Grid, Place]:
    if keeps_padding:
        segments = Segments(*map(np.concatenate, zip(*given.segments, strict=True)))
        counts = np.array([len(row.lengths) for row in given.segments])
        grid = Grid(segments, segments_by_row(form, counts), width)
        return grid, grid.place
    if not len(given.lengths):
        raise InvalidValueError("The batch has only padding.")
    grid = Grid(Segments.of(given.lengths), segments_by_row(form, np.array(given.counts)), width)
    return grid, lambda values, fill: grid.place(values[given.is_token], fill)


def _labels(given: PackedRows, recipe: Recipe, media: Media | None) -> Ints | None:
    """The labels. None if the model takes none, or takes classes that the rows don't have."""
    labels = targets.labels_of(given, recipe.shifts_labels)
    if not recipe.takes("labels"):
        return None
    if targets.has_labels(given):
        return labels
    if recipe.inputs and not recipe.inputs.predicts_tokens:
        return None
    return np.where(media.is_placeholder, IGNORE_INDEX, labels) if media else labels
