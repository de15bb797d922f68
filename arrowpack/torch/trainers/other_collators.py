"""Checking that another library's collator trains a pack as the pack's columns say.

The pack goes through the trainer's own steps: the removal of columns, and then the collator. To
find out whether the batch depends on a column, it goes through them again with that column changed.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from arrowpack.core.columns.names import LOSS_MASKS, SHIFT_LABELS
from arrowpack.core.columns.schema import POSITION_IDS, SEGMENT_IDS, SEQ_LENGTHS
from arrowpack.errors import ArrowpackError, InvalidValueError
from arrowpack.options import IGNORE_INDEX
from arrowpack.torch import internals
from arrowpack.torch.collate.batching.pairs import CHOSEN, has_rejected
from arrowpack.torch.collate.batching.rows import PackedRows
from arrowpack.torch.collate.batching.segments import Row
from arrowpack.torch.collate.batching.targets import excluded_by, masks_of
from arrowpack.torch.engine.trees import is_tree
from arrowpack.torch.trainers.settings import LEAK, USE_OUR_COLLATOR
from arrowpack.util.arrays import Ints

Batch = Mapping[str, Any]


class OtherCollator:
    """A trainer's collator that isn't ours, with the removal of columns before it."""

    def __init__(self, trainer: Any) -> None:
        self._collator = trainer.data_collator
        self._kept = internals.columns_kept_by(trainer)
        self._has_own_loss = internals.has_own_loss(trainer)
        self._smooths_labels = trainer.label_smoother is not None
        self._is_shifted = internals.predicts_next_token(trainer.model)

    def check(self, row: Row) -> None:
        given = PackedRows([row])
        if len(given.lengths) > 1:
            self.check_boundaries(row)
        batch = self._batch_of(row)
        if "labels" in batch and "input_ids" in batch and not given.is_stream("labels"):
            self._check_labels(row, batch)

    def check_boundaries(self, row: Row) -> None:
        """The model must get something else if the pack's tokens form other sequences."""
        given = PackedRows([row])
        if given.is_token.sum() < 2:
            return
        boundaries = _other_boundaries(given)
        batch, other = self._both(row, {name: boundaries[name] for name in boundaries.keys() & row})
        if np.shape(batch.get("input_ids", ())) != np.shape(other.get("input_ids", ())):
            return
        unread = {"labels"} if self._has_own_loss else {"labels", SEQ_LENGTHS, SEGMENT_IDS}
        names = batch.keys() - unread - {"input_ids"}
        if all(_same(batch[name], other.get(name)) for name in names):
            raise InvalidValueError(
                f"The trainer's batches don't show where the sequences of a pack start, {LEAK}. "
                f"{USE_OUR_COLLATOR} To let them see each other, remove {SEQ_LENGTHS!r}, "
                f"{POSITION_IDS!r} and {SEGMENT_IDS!r} from the data."
            )

    def check_tree(self, row: Row) -> None:
        """A tree pack's batch must be our collator's, or have a mask that can describe a tree."""
        if not PackedRows([row]).is_tree:
            return
        batch = self._batch_of(row)
        mask = batch.get("attention_mask")
        if not (is_tree(batch) or isinstance(mask, Mapping) or getattr(mask, "ndim", 0) == 4):
            raise InvalidValueError(
                "The dataset has tree packs, but the trainer's batches don't give each piece its "
                f"prefix. {USE_OUR_COLLATOR}"
            )

    def labels_rejected_answers(self, row: Row) -> bool:
        """Whether the row has a rejected answer that its batch treats like a chosen one."""
        if not has_rejected([row]):
            return False
        all_chosen = {CHOSEN: np.ones(np.shape(row[CHOSEN]), np.bool_).tolist()}
        batch, other = self._both(row, all_chosen)
        read = batch.keys() if self._has_own_loss and not self._smooths_labels else ["labels"]
        return "labels" in batch and all(_same(batch[name], other.get(name)) for name in read)

    def _batch_of(self, row: Row) -> Batch:
        """The batch of one row. A copy of the collator makes it, so that its state stays."""
        kept = {name: row[name] for name in row if self._kept is None or name in self._kept}
        try:
            batch: Batch = copy.copy(self._collator)([copy.deepcopy(kept)])
        except ArrowpackError:
            raise
        except Exception as error:
            raise InvalidValueError(
                f"The trainer's collator fails on a pack ({error!r:.200}). {USE_OUR_COLLATOR}"
            ) from error
        return batch

    def _both(self, row: Row, changes: Row) -> tuple[Batch, Batch]:
        """The batch of a row, and its batch with these columns changed."""
        return self._batch_of(row), self._batch_of({**row, **changes})

    def _check_labels(self, row: Row, batch: Batch) -> None:
        skipped = {name for name in row if self._is_left_to_the_loss(row, name)}
        if SHIFT_LABELS in batch:
            skipped.add(SHIFT_LABELS)
        given = PackedRows([{name: row[name] for name in row.keys() - skipped}])
        if SHIFT_LABELS in batch:
            wrong = _fault_of_shift_labels(given, _aligned(given, batch, SHIFT_LABELS))
        else:
            labels = _aligned(given, batch, "labels")
            wrong = _fault_of_labels(given, labels, self._is_shifted)
            if wrong and self._has_own_loss and not _fault_of_shift_labels(given, labels):
                return  # the collator has shifted them for that loss
        if wrong:
            raise InvalidValueError(f"The trainer would train {wrong}. {USE_OUR_COLLATOR}")

    def _is_left_to_the_loss(self, row: Row, name: str) -> bool:
        """Whether a loss of the user's own gets this mask, under any name, beside the labels."""
        if not self._has_own_loss or name not in LOSS_MASKS.keys() - {"labels"}:
            return False
        flipped = (np.asarray(row[name]) == 0).astype(np.int64).tolist()
        batch, other = self._both(row, {name: flipped})
        return not all(_same(batch[key], other.get(key)) for key in batch.keys() - {"labels"})


def _other_boundaries(given: PackedRows) -> Row:
    """The columns that make several sequences of a pack one, and cut a single sequence in two."""
    tokens = int(given.is_token.sum())
    lengths = [tokens] if len(given.lengths) > 1 else [tokens // 2, tokens - tokens // 2]
    positions = np.arange(len(given.is_token))
    is_second = given.is_token & (given.is_token.cumsum() > lengths[0])
    return {
        SEQ_LENGTHS: lengths,
        POSITION_IDS: (positions - lengths[0] * is_second).tolist(),
        SEGMENT_IDS: (given.is_token.astype(np.int64) + is_second).tolist(),
    }


def _fault_of_labels(given: PackedRows, labels: Ints, is_shifted: bool) -> str | None:
    """What these labels train that the columns don't. A collator may train less."""
    is_target = labels != IGNORE_INDEX
    if is_shifted:
        is_target[0] = False
    for name, mask in sorted(masks_of(given).items()):
        if (is_target & given.is_token & excluded_by(name, mask)).any():
            return f"tokens that the packs' column {name!r} excludes"
        has_targets = name == (SHIFT_LABELS if SHIFT_LABELS in given.names else "labels")
        if has_targets and (is_target & given.is_token & (labels != mask)).any():
            return f"other targets than the packs' column {name!r} has"
    if (is_target & ~given.is_token).any():
        return "the padding of the packs"
    if is_shifted and (is_target & given.is_first).any():
        return "the first token of a sequence as if it followed the sequence before it"
    return None


def _fault_of_shift_labels(given: PackedRows, targets: Ints) -> str | None:
    """`_fault_of_labels` for shifted labels. A sequence's last token may have a target there."""
    if ((targets != IGNORE_INDEX) & ~given.is_token).any():
        return "the padding of the packs"
    labels = np.where(given.is_first, IGNORE_INDEX, np.roll(targets, 1))
    return _fault_of_labels(given, labels, is_shifted=True)


def _aligned(given: PackedRows, batch: Batch, name: str) -> Ints:
    """The batch's label for each stored token of one pack, and -100 where it has none."""
    ids = _array(batch["input_ids"])
    labels = _array(batch[name])
    found = np.full(len(given.input_ids), IGNORE_INDEX)
    if labels.shape != ids.shape:  # they aren't labels of tokens
        return found
    if ids.ndim == 2 and len(ids) > 1 and np.shape(batch.get("attention_mask", ())) == ids.shape:
        is_real = _array(batch["attention_mask"]) != 0
        ids = ids[is_real]
        labels = labels[is_real]
    ids = ids.ravel()
    labels = labels.ravel()

    # A collator may pad on either side, and may leave out the pack's own padding.
    for places in (np.arange(len(found)), np.flatnonzero(given.is_token)):
        for cells in (slice(len(places)), slice(-len(places), None)):
            if np.array_equal(ids[cells], given.input_ids[places]):
                found[places] = labels[cells]
                return found
    count = min(len(found), len(labels))  # it has cut the row, or masked some tokens
    found[:count] = labels[:count]
    return found


def _array(values: Any) -> Ints:
    """A collator may put its tensors on a device."""
    return np.asarray(values.cpu() if isinstance(values, torch.Tensor) else values)


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return all(_same(first[name], second.get(name)) for name in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return torch.equal(first, second)
    return bool(np.array_equal(first, second))
