"""What `PackedDataset` and `Mix` share, and what a loader needs of them."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from arrowpack.errors import InvalidTypeError, InvalidValueError
from arrowpack.loading.epoch import Epochs, unfinished_epoch
from arrowpack.loading.internals import training_trainer
from arrowpack.loading.row_groups import Pack

# Reading in order steps back once or twice: after resuming, or to fill up a last batch.
# A shuffled order steps back at every second index.
_WATCHED, _STEPS_BACK = 64, 4


class Dataset:
    """A map-style dataset of packs."""

    _epochs: Epochs
    _reads: Reads | None = None
    _loaded: Reads | None = None
    """The place of a loaded state, until the next batch."""

    def set_epoch(self, epoch: int) -> None:
        """Choose the packs of that epoch, for its loaders and their workers too."""
        self._epochs.current.set(epoch)

    def state_dict(self) -> dict[str, Any]:
        """For torchdata's `StatefulDataLoader`: the epoch, and which packs were read in it."""
        reads = self._current_reads()
        return self._epochs.state(reads.epoch, len(self) if reads.is_shuffled else reads.stop)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Check that the packs were the same, and go to that epoch. The loader keeps the place."""
        self._epochs.require_same(state)
        self._epochs.current.load_late(state["epoch"])
        self._reads = self._loaded = Reads(state["epoch"], state["packs"])

    def __len__(self) -> int:
        # This is the only call that a Trainer makes under every setting before it reads.
        trainer = training_trainer()
        if trainer is not None and trainer.train_dataset is self:
            from arrowpack.loading.trainer import watch

            watch(trainer, self._epochs)
        return self._epochs.length

    def __getitem__(self, index: int) -> Pack:
        return self._epochs[key_of(self._epochs, index)]

    def __getitems__(self, indices: Sequence[int]) -> list[Pack]:
        """A `DataLoader` calls this for each batch."""
        self._check_batch([key_of(self._epochs, index)[1] for index in indices])
        return [self[index] for index in indices]

    def _check_batch(self, indices: list[int]) -> None:
        reads, loaded = self._current_reads(), self._loaded
        self._loaded = None
        # After a finished epoch, the loader starts again from the first index.
        if loaded and loaded.epoch != reads.epoch and 0 < loaded.stop <= min(indices, default=0):
            raise unfinished_epoch(loaded.epoch, reads.epoch)
        reads.add(indices)
        if reads.is_shuffled and self._epochs.has_stages:
            self._reads = None
            raise InvalidValueError(
                "The loader shuffles a Mix, which would lose its stages and read it slowly. Give "
                "the DataLoader or its sampler shuffle=False, or give Trainer "
                "train_sampling_strategy='sequential'."
            )

    def _current_reads(self) -> Reads:
        epoch = self._epochs.current.get()
        if self._reads is None or self._reads.epoch != epoch:
            self._reads = Reads(epoch)
        return self._reads


class Reads:
    """The indices that were read in one epoch."""

    def __init__(self, epoch: int, stop: int = 0) -> None:
        self.epoch = epoch
        self.stop = stop
        """One more than the highest index."""
        self.is_shuffled = False
        self._firsts: dict[int, None] = {}
        """The first distinct indices, in order."""

    def add(self, indices: Sequence[int]) -> None:
        self.stop = max(self.stop, max(indices, default=-1) + 1)
        if len(self._firsts) < _WATCHED:
            self._firsts.update(dict.fromkeys(indices))
            steps_back = sum(later < earlier for earlier, later in pairwise(self._firsts))
            self.is_shuffled = steps_back >= _STEPS_BACK


def epochs_of(dataset: Dataset) -> Epochs:
    return dataset._epochs


def key_of(epochs: Epochs, index: int) -> tuple[int, int]:
    try:
        number = operator.index(index)
    except TypeError:
        raise InvalidTypeError(f"An index must be an integer, not {index!r}.") from None
    if not -epochs.length <= number < epochs.length:
        raise IndexError(f"There is no pack {number:,} among {epochs.length:,}.")
    return epochs.current.get(), number % epochs.length
