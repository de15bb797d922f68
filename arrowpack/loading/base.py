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
_WATCHED_INDICES = 64
_STEPS_BACK_IF_SHUFFLED = 4


class Dataset:
    """A map-style dataset of packs."""

    _epochs: Epochs
    _reads: Reads | None = None
    _loaded: Reads | None = None
    """The place of a loaded state, until the next batch."""

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, for this dataset, its loaders and their workers.

        Args:
            epoch: The number of the epoch, from 0.
        """
        self._epochs.current.set(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the epoch, and which packs were read in it, for a `StatefulDataLoader`."""
        reads = self._current_reads()
        packs_read = len(self) if reads.is_shuffled else reads.stop
        return self._epochs.state(reads.epoch, packs_read)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to the epoch of a saved state, after checking that the packs are the same.

        The loader, not the dataset, restores the place in that epoch.

        Args:
            state: What `state_dict` returned.
        """
        self._epochs.require_same(state)
        self._epochs.current.load_late(state["epoch"])
        self._reads = self._loaded = Reads(state["epoch"], state["packs"])

    def __len__(self) -> int:
        self._tell_trainer()
        return self._epochs.length

    def _tell_trainer(self) -> None:
        """If a `Trainer` is starting on this dataset, make it save and check its place.

        A Trainer has no hook for its dataset, and `len` is the only call that it makes in its own
        process under every setting. A resumed Trainer that shuffles doesn't even call `set_epoch`.
        """
        trainer = training_trainer()
        if trainer is not None and trainer.train_dataset is self:
            from arrowpack.loading.trainer import watch

            watch(trainer, self._epochs)

    def __getitem__(self, index: int) -> Pack:
        return self._epochs[key_of(self._epochs, index)]

    def __getitems__(self, indices: Sequence[int]) -> list[Pack]:
        """A `DataLoader` calls this for each batch."""
        self._check_batch([key_of(self._epochs, index)[1] for index in indices])
        return [self[index] for index in indices]

    def _check_batch(self, indices: list[int]) -> None:
        """Record the indices. Refuse a resume in the wrong epoch, and a shuffled `Mix`."""
        reads = self._current_reads()
        loaded = self._loaded
        self._loaded = None
        if loaded and loaded.epoch != reads.epoch:
            # After a finished epoch, the loader starts again from the first index.
            resumes_in_the_middle = 0 < loaded.stop <= min(indices, default=0)
            if resumes_in_the_middle:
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
    """What a dataset knows of the indices that a `DataLoader` asked for in one epoch."""

    def __init__(self, epoch: int, stop: int = 0) -> None:
        self.epoch = epoch
        self.stop = stop
        """One more than the highest index."""
        self.is_shuffled = False
        self._first_indices: dict[int, None] = {}
        """The first distinct indices, in order."""

    def add(self, indices: Sequence[int]) -> None:
        self.stop = max(self.stop, max(indices, default=-1) + 1)
        if len(self._first_indices) < _WATCHED_INDICES:
            self._first_indices.update(dict.fromkeys(indices))
            steps_back = sum(later < earlier for earlier, later in pairwise(self._first_indices))
            self.is_shuffled = steps_back >= _STEPS_BACK_IF_SHUFFLED


def epochs_of(dataset: Dataset) -> Epochs:
    return dataset._epochs


def key_of(epochs: Epochs, index: int) -> tuple[int, int]:
    """The current epoch, and the index counted from the start. It may be given as negative."""
    try:
        number = operator.index(index)
    except TypeError:
        raise InvalidTypeError(f"An index must be an integer, not {index!r}.") from None
    if not -epochs.length <= number < epochs.length:
        raise IndexError(f"There is no pack {number:,} among {epochs.length:,}.")
    return epochs.current.get(), number % epochs.length
