"""`PackedLoader`: the batches of one rank, resumable on any number of ranks."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import distributed
from torch.utils.data import DataLoader

from arrowpack.errors import Arg, InvalidTypeError, InvalidValueError
from arrowpack.loading.base import Dataset, epochs_of
from arrowpack.loading.epoch import Epochs
from arrowpack.loading.internals import is_in_worker
from arrowpack.loading.mix.random_choices import random_below
from arrowpack.loading.row_groups import Pack
from arrowpack.util.checks import boolean, integer


class PackedLoader:
    """Loads the batches of one rank, and can resume with another number of ranks.

    Step `s` has the `global_batch_size` packs from index `s * global_batch_size` on. A rank gets
    the packs for which `index % world_size == rank`. `len(loader)` is the number of steps in a
    whole epoch.

    This class wraps a `DataLoader` and is not one, so `accelerator.prepare` doesn't shard it again.

    Args:
        dataset: A `PackedDataset` or a `Mix`.
        global_batch_size: The packs of one step, on all ranks together.
        rank: The rank of this process. By default, that of `torch.distributed`, or 0.
        world_size: The number of ranks. By default, that of `torch.distributed`, or 1.
        collate_fn: Makes a batch from a list of packs. By default, the batch is that list.
        drop_last: Leave out a last, smaller step. `packs_dropped` counts its packs.
        **options: Arguments of `DataLoader`, such as `num_workers` and `pin_memory`. If you pass a
            `generator`, the workers are seeded from its seed, not from torch's.
    """

    def __init__(
        self,
        dataset: Dataset,
        global_batch_size: int,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        collate_fn: Callable[[list[Pack]], Any] | None = None,
        drop_last: bool = True,
        **options: Any,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise InvalidTypeError(
                f"Expected an arrowpack.PackedDataset or Mix, not a {type(dataset).__name__}."
            )
        if options.get("in_order") is False:
            raise InvalidValueError("With in_order=False, a resumed run would lose packs.")
        self.dataset = dataset
        self._epochs = epochs_of(dataset)
        self._rank, self._ranks = _rank_and_world_size(rank, world_size)
        self._size = integer("global_batch_size", global_batch_size, self._ranks)
        self._drop_last = boolean("drop_last", drop_last)
        self._epoch = self._epochs.current.get()
        self._start = 0
        """The pack at which the next pass starts."""
        self._received = 0
        """The packs in the steps that the loop has received, on all ranks together."""
        self._require_steps()
        self._epochs.warn_of_ranks(self._ranks)
        self._loads = 0
        """How often a state was loaded. A running pass then goes on from that state."""
        self._batches = _Batches(self._rank, self._ranks, len(dataset))
        self._seeds = options.pop("generator", None) or torch.default_generator
        # Without a generator, each pass of a DataLoader advances the one that dropout uses.
        self._generator = torch.Generator()
        self._loader = DataLoader(
            cast(Any, _Packs(self._epochs)),
            batch_sampler=self._batches,
            collate_fn=collate_fn or list,
            generator=self._generator,
            **options,
        )

    @property
    def packs_dropped(self) -> int:
        """How many packs this epoch leaves out. With a seed, each epoch leaves out other packs."""
        self._follow_epoch()
        return (len(self.dataset) - self._start) % self._size if self._drop_last else 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the dataset. A loaded state is kept if it is from this epoch.

        Args:
            epoch: The number of the epoch, from 0.
        """
        self.dataset.set_epoch(epoch)
        self._follow_epoch()

    def state_dict(self) -> dict[str, Any]:
        """Return the epoch, and how many packs the loop has received. It is equal on all ranks."""
        self._follow_epoch()
        return self._epochs.state(self._epoch, self._received)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make every new iterator go on from a saved state.

        The numbers of ranks and workers, and `global_batch_size`, may differ from the saved run.

        Args:
            state: What `state_dict` returned.
        """
        self._epochs.require_same(state)
        packs = integer("packs", state["packs"], 0, len(self.dataset))
        self._epochs.current.load(state["epoch"])
        self._follow_epoch()
        self._start = self._received = packs
        self._loads += 1
        self._require_steps()

    def __len__(self) -> int:
        """The steps of a whole epoch."""
        return len(self._steps(0))

    def __iter__(self) -> Iterator[Any]:
        self._follow_epoch()
        self._require_steps()
        epoch = self._epoch
        loads = self._loads
        position = self._received = self._start
        reading = None
        while self._steps(position):
            if epoch != self._epochs.current.get():
                raise InvalidValueError(
                    f"The epoch was changed in the middle of a pass over epoch {epoch}. Call "
                    "set_epoch before the loop over the loader."
                )
            # Iterators share persistent workers, so only the latest one's batches are valid.
            if reading is not self._batches.reading:
                reading, batches = self._read_from(position)
            batch = next(batches)
            position = self._received = min(position + self._size, len(self.dataset))
            yield batch
            if loads != self._loads:
                epoch = self._epoch
                loads = self._loads
                position = self._start
                reading = None
        self._epochs.current.start_reading()
        self._start = 0

    def _read_from(self, start: int) -> tuple[_Pass, Iterator[Any]]:
        self._epochs.current.start_reading()
        seed = random_below(1 << 63, self._seeds.initial_seed(), self._epochs.seed, self._epoch)
        self._generator.manual_seed(random_below(1 << 63, seed, self._rank, start))
        reading = self._batches.reading = _Pass(self._epoch, self._steps(start), seed)
        return reading, iter(self._loader)

    def _follow_epoch(self) -> None:
        """The position belongs to one epoch."""
        if (epoch := self._epochs.current.get()) != self._epoch:
            self._epoch = epoch
            self._start = self._received = 0

    def _steps(self, start: int) -> range:
        """The first index of each step from `start` on."""
        smallest = self._size if self._drop_last else 1
        return range(start, len(self.dataset) - smallest + 1, self._size)

    def _require_steps(self) -> None:
        packs = len(self.dataset)
        last = (packs - self._start) % self._size
        if not len(self):
            raise InvalidValueError(
                f"The dataset has {packs:,} packs, too few for one step of {self._size:,}. Lower ",
                Arg("global_batch_size"),
                ".",
            )
        if not self._drop_last and 0 < last < self._ranks:
            raise InvalidValueError(
                f"The last step has {last} packs, too few for {self._ranks} ranks. Pass ",
                Arg("drop_last", True),
                ", or change the batch size.",
            )


def _rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    is_running = distributed.is_available() and distributed.is_initialized()
    if world_size is None:
        world_size = distributed.get_world_size() if is_running else 1
    world_size = integer("world_size", world_size, 1)
    if rank is None and (is_running or world_size == 1):
        rank = distributed.get_rank() if world_size > 1 else 0
    return integer("rank", rank, 0, world_size - 1), world_size


class _Pass(NamedTuple):
    epoch: int
    steps: range
    seed: int


class _Batch(NamedTuple):
    """The indices of one batch. Persistent workers learn its epoch and seed only from here."""

    epoch: int
    indices: range
    seed: int


class _Batches:
    """The batches of one rank in the latest pass."""

    def __init__(self, rank: int, ranks: int, packs: int) -> None:
        self._rank = rank
        self._ranks = ranks
        self._packs = packs
        self.reading = _Pass(0, range(0), 0)

    def __iter__(self) -> Iterator[Any]:
        epoch, steps, seed = self.reading
        for first in steps:
            stop = min(first + steps.step, self._packs)
            indices = range(first + (self._rank - first) % self._ranks, stop, self._ranks)
            yield _Batch(epoch, indices, random_below(1 << 32, seed, indices.start))


class _Packs:
    """What the `DataLoader` reads."""

    def __init__(self, epochs: Epochs) -> None:
        self._epochs = epochs

    def __getitems__(self, batch: _Batch) -> list[Pack]:
        # With a seed for each batch, a resumed run has the same draws, on any number of workers.
        if is_in_worker():
            random.seed(batch.seed)
            np.random.seed(batch.seed)  # noqa: NPY002
            torch.default_generator.manual_seed(batch.seed ^ 1)  # not NumPy's stream again
        return [self._epochs[batch.epoch, index] for index in batch.indices]
