"""Checking, once for each trainer, that it will train its packs as their columns say."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch

from arrowpack.core.columns.names import LOSS_MASKS, SHIFT_LABELS
from arrowpack.core.columns.schema import SEQ_LENGTHS
from arrowpack.errors import ArrowpackError, InvalidValueError, UnknownLibraryError
from arrowpack.torch import internals
from arrowpack.torch.collate.batching.pairs import CHOSEN, has_rejected
from arrowpack.torch.collate.batching.recipe import CollatorSettings
from arrowpack.torch.collate.batching.rows import PackedRows
from arrowpack.torch.collate.batching.segments import BOUNDARY_COLUMNS, Row
from arrowpack.torch.collate.batching.trees import TREE_INPUT_IDS, is_tree_pack
from arrowpack.torch.engine.wrapper import handler_of
from arrowpack.torch.trainers import samples
from arrowpack.torch.trainers.other_collators import OtherCollator
from arrowpack.torch.trainers.saved_state import RandomState
from arrowpack.torch.trainers.settings import LEAK, rejected_answers_error

_MASKS = LOSS_MASKS.keys() - {"labels"}
_passed: WeakKeyDictionary[Any, set[tuple[int, ...]]] = WeakKeyDictionary()
"""For each trainer, the collators and datasets that it was checked with."""
_with_rejected_labels: WeakSet[Any] = WeakSet()
"""The trainers whose labels include rejected answers, and whose own loss may compare the pairs."""


def check_running_trainer(collator: CollatorSettings | None, has_packs: bool) -> Any:
    """Check the trainer that has called a collator or a model, if any, and return it."""
    trainer = internals.running_trainer()
    if trainer is not None:
        check_trainer(trainer, collator, has_packs)
    return trainer


def has_rejected_labels(trainer: Any) -> bool:
    """Whether a checked trainer's labels include rejected answers. The model must not get them."""
    return trainer is not None and trainer in _with_rejected_labels


def check_trainer(
    trainer: Any, collator: CollatorSettings | None = None, has_packs: bool = False
) -> None:
    """Raise if the trainer would train something else than the columns of its packs say.

    Args:
        trainer: It has started to train or to evaluate, so its settings are final.
        collator: Our collator, if the trainer calls it through a function of the user's.
        has_packs: Whether a batch may have been packed. Only then is a dataset of an unknown class
            read, since that may change the rows that it gives next.
    """
    if isinstance(trainer.data_collator, CollatorSettings):
        collator = trainer.data_collator
    has_packs = has_packs or collator is not None
    datasets = list(samples.datasets_of(trainer))
    parts = map(id, [trainer.data_collator, *datasets])
    key = (collator is None, has_packs, trainer.is_in_train, *parts)
    passed = _passed.setdefault(trainer, set())
    if key in passed:
        return
    if collator is not None and collator.packed:
        _check_noise(trainer)
    with _same_random_state():
        for dataset in datasets:
            if not _may_read(trainer, dataset, has_packs):
                continue
            if collator is None:
                _check_other_collator(trainer, dataset)
            else:
                _check_kept_columns(trainer, dataset)
    passed.add(key)


def _may_read(trainer: Any, dataset: Any, has_packs: bool) -> bool:
    if samples.is_safe_to_read(dataset):
        return True
    if samples.is_stream(dataset):  # it may lose the row that is read
        return has_packs and trainer.args.remove_unused_columns
    return has_packs


@contextmanager
def _same_random_state() -> Iterator[None]:
    """A dataset or a collator may draw random numbers."""
    state = RandomState(torch.device("cpu"))
    try:
        yield
    finally:
        state.restore()


def _check_noise(trainer: Any) -> None:
    """`for_model` gives a model the code that scales NEFTune's noise for each sequence."""
    if not trainer.is_in_train or not trainer.neftune_noise_alpha:
        return
    handlers = filter(None, map(handler_of, trainer.model.modules()))
    if not any(handler.columns for handler in handlers):
        raise InvalidValueError(
            "neftune_noise_alpha would give each sequence the little noise of its whole row. Make "
            "the collator with Collator.for_model(model), on the model that the trainer gets."
        )
    embedding = internals.embedding_with_neftune(internals.unwrapped(trainer.model))
    if embedding is None or not internals.neftune_hooks(embedding):
        raise UnknownLibraryError.lacking("transformers.integrations.neftune_post_forward_hook")


def _check_kept_columns(trainer: Any, dataset: Any) -> None:
    """Our collator applies every column that it gets, so it must only get them.

    `labels` are no excuse for a removed mask, as only all rows could show that they apply it.
    """
    rows = [row for row in samples.sample_of(dataset) if _has_tokens(row)]
    if not rows:
        return
    given = PackedRows(rows)
    if has_rejected(given.rows):
        _require_loss_for_pairs(trainer)
    if dataset is trainer.train_dataset and internals.packs_its_data(trainer):
        _require_boundaries(given)
    kept = internals.columns_kept_by(trainer)
    if kept is None:
        return
    for name, harm in _needed_columns(given, {*kept}).items():
        if name not in kept:
            raise InvalidValueError(
                f"The trainer removes {name!r} from the data, {harm}. Set "
                "remove_unused_columns=False."
            )


def _require_loss_for_pairs(trainer: Any) -> None:
    """Only a loss of the user's own can compare the two sides of a pair."""
    if not internals.has_own_loss(trainer):
        raise rejected_answers_error()
    if trainer.label_smoother is not None:  # it takes the labels away from the model's guard
        raise InvalidValueError(
            "The rows are preference pairs, and the loss of label_smoothing_factor would train "
            "their rejected answers as ordinary targets. Set label_smoothing_factor=0."
        )


def _require_boundaries(given: PackedRows) -> None:
    """TRL's packing takes another collator only if it joins rows without any boundaries."""
    if not given.has_packs:
        raise InvalidValueError(
            f"The trainer's packing=True has removed the boundaries of the rows, {LEAK}. Set "
            "packing=False, and give the trainer packs from arrowpack.pack."
        )


def _needed_columns(given: PackedRows, kept: Set[str]) -> dict[str, str]:
    """The columns that the collator needs, and what would happen without each."""
    needed = dict.fromkeys(
        sorted(given.names & _MASKS), "so the tokens that it excludes would be trained"
    )
    if SHIFT_LABELS in given.names:
        needed[SHIFT_LABELS] = "so other targets would be trained"
    if has_rejected(given.rows):
        needed[CHOSEN] = "so rejected answers could be trained as ordinary targets"
    boundaries = [name for name in BOUNDARY_COLUMNS if name in given.names]
    if boundaries and kept.isdisjoint(boundaries):
        needed[boundaries[0]] = LEAK
    if not boundaries and not given.is_token.all():
        needed["attention_mask"] = "so padding would count as tokens"
    return needed


def _check_other_collator(trainer: Any, dataset: Any) -> None:
    names = samples.stated_columns(dataset)
    if names is not None and not _may_be_checked(names):
        return
    sample = samples.sample_of(dataset)
    first = next(sample, None)
    if not isinstance(first, Mapping) or not _may_be_checked(first.keys()):
        return
    rows = [row for row in chain([first], sample) if _has_tokens(row)]
    for row in filter(is_tree_pack, rows):
        OtherCollator(trainer).check_tree(row)
    rows = [row for row in rows if not is_tree_pack(row)]
    are_packs = _are_packs(rows)
    if not are_packs and not ("pair" in first and has_rejected(rows)):
        return
    collator = OtherCollator(trainer)
    if any(map(collator.labels_rejected_answers, rows)):
        _require_loss_for_pairs(trainer)
        _with_rejected_labels.add(trainer)
    if not are_packs:
        return
    for row in chain(rows, _rows_that_need_masks(dataset, rows)):
        collator.check(row)
    if _has_unseen_boundaries(dataset, rows):
        collator.check_boundaries(max(rows, key=lambda row: len(row["input_ids"])))
    # A trainer that makes the packs itself has chosen their noise too.
    if dataset is trainer.train_dataset and not internals.packs_its_data(trainer):
        _check_noise(trainer)


def _may_be_checked(names: Set[str]) -> bool:
    """Whether these columns may be those of packs, or of the sides of pairs."""
    has_targets = not names.isdisjoint({*_MASKS, SHIFT_LABELS})
    has_boundaries = not names.isdisjoint(BOUNDARY_COLUMNS)
    is_marked = SEQ_LENGTHS in names or CHOSEN in names or (has_boundaries and has_targets)
    return TREE_INPUT_IDS in names or ("input_ids" in names and is_marked)


def _has_tokens(row: Any) -> bool:
    return isinstance(row, Mapping) and (is_tree_pack(row) or len(row.get("input_ids", ())) > 0)


def _are_packs(rows: list[Row]) -> bool:
    """Other programs give single sequences `position_ids`, or one number as `seq_lengths`."""
    if not rows:
        return False
    if SEQ_LENGTHS in rows[0]:
        return np.ndim(rows[0][SEQ_LENGTHS]) == 1
    try:
        return max(PackedRows(rows).counts) > 1
    except ArrowpackError:  # their columns aren't those of packs
        return False


def _has_unseen_boundaries(dataset: Any, sample: list[Row]) -> bool:
    """Whether only packs outside the sample may have several sequences. Long ones come first."""
    if max(PackedRows(sample).counts) > 1:
        return False
    return not samples.is_table(dataset) or samples.has_pack_of_several(dataset)


def _rows_that_need_masks(dataset: Any, sample: list[Row]) -> Iterator[Row]:
    """In the sample, a mask may exclude nothing, or nothing that the labels don't."""
    for name in sorted(sample[0].keys() & _MASKS):
        if samples.is_table(dataset):
            if row := samples.row_that_needs(dataset, name):
                yield row
        elif all(np.all(np.asarray(row[name])) for row in sample):
            yield {**sample[0], name: [0] * len(sample[0][name])}
