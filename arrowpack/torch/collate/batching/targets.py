"""What the columns of packs say to train: `labels`, `shift_labels` and the loss masks."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from arrowpack.core.columns.names import LOSS_MASKS, SHIFT_LABELS
from arrowpack.errors import InvalidValueError
from arrowpack.options import IGNORE_INDEX
from arrowpack.torch.collate.batching.rows import PackedRows
from arrowpack.util.arrays import Ints


def has_labels(given: PackedRows) -> bool:
    """Whether a column holds the targets. If not, they are the tokens themselves."""
    return not given.names.isdisjoint({"labels", SHIFT_LABELS})


def labels_of(given: PackedRows, is_shifted: bool) -> Ints:
    """One label for each stored token, with -100 on padding and where a column excludes it.

    A model that `is_shifted` predicts each label from the token before it. The first token of a
    sequence has none before it, so it gets -100 too.
    """
    masks = masks_of(given)
    is_target = given.is_token.copy()
    for name, mask in masks.items():
        is_target &= ~excluded_by(name, mask)
    if is_shifted or not has_labels(given):
        _refuse_target_after_prefix(given, is_target)
        is_target &= ~given.is_first
    if SHIFT_LABELS in masks and not is_shifted:
        raise InvalidValueError(
            f"This model has a label for each token, and would ignore {SHIFT_LABELS!r}. Put each "
            "token's own target in 'labels', and remove that column."
        )
    values = masks.get(SHIFT_LABELS, masks.get("labels", given.input_ids))
    return np.where(is_target, values, IGNORE_INDEX)


def _refuse_target_after_prefix(given: PackedRows, is_target: NDArray[np.bool_]) -> None:
    """A piece of a tree pack stores the token before its first target, or that would be lost."""
    if given.is_tree and (is_target & given.is_first & (given.prefix_by_token > 0)).any():
        raise InvalidValueError(
            "A piece of a tree pack starts with a token that no loss mask excludes, so the pack "
            "has lost a mask, or its targets were changed. Set the targets before you pack. If a "
            "trainer removed a mask, set remove_unused_columns=False."
        )


def masks_of(given: PackedRows) -> dict[str, Ints]:
    """The columns that take tokens out of the loss. `shift_labels` are moved to their targets."""
    masks = {name: given.mask(name) for name in given.names & LOSS_MASKS.keys() - {"labels"}}
    if "labels" in given.names:
        masks["labels"] = given.integers("labels")
    if SHIFT_LABELS in given.names:
        masks[SHIFT_LABELS] = _unshifted(given)
    return masks


def excluded_by(name: str, values: Ints) -> NDArray[np.bool_]:
    """The tokens that a column of `masks_of` takes out of the loss."""
    excluded: NDArray[np.bool_] = values == LOSS_MASKS.get(name, IGNORE_INDEX)
    return excluded


def shifted(labels: Ints) -> Ints:
    """As `shift_labels`. The first label of each sequence must be -100."""
    return np.append(labels[1:], IGNORE_INDEX)


def _unshifted(given: PackedRows) -> Ints:
    """The rows' `shift_labels` as `labels`, which every loss reads."""
    targets = np.where(given.is_token, given.integers(SHIFT_LABELS), IGNORE_INDEX)
    labels = np.roll(targets, 1)
    if (labels[given.is_first] != IGNORE_INDEX).any():
        raise InvalidValueError(
            f"{SHIFT_LABELS!r} gives the last token of a sequence a target, which many losses "
            "would not train. Before you pack, end each sequence's 'input_ids' with that target, "
            f"and its {SHIFT_LABELS!r} with -100."
        )
    return labels
