"""`BalancedSampler`: batches of similar cost for all ranks in a step."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from arrowpack.errors import InvalidValueError
from arrowpack.layouts.ragged import Ragged
from arrowpack.loading.epoch import Epoch, unfinished_epoch
from arrowpack.loading.internals import LoaderCounts, is_loader_using_state, loader_iterator
from arrowpack.torch.internals import is_sharded_again
from arrowpack.util.arrays import Ints
from arrowpack.util.checks import integer

_STEPS_PER_POOL = 64  # more would balance better, but put the same packs together every epoch


class _Progress:
    """The steps of one pass that a loader has taken, and those that its loop has received."""

    def __init__(self, start: int, counts: LoaderCounts | None = None) -> None:
        self._counts = counts
        self._steps = [start]
        """The step after each of the loader's batches. accelerate may take several for one."""

    def take(self, step: int) -> None:
        batches = self._counts.requested + 1 if self._counts else 1
        self._steps[batches:] = [step]

    @property
    def taken(self) -> int:
        return self._steps[-1]

    @property
    def received(self) -> int:
        if self._counts is None:
            return self.taken
        return self._steps[min(self._counts.received, len(self._steps) - 1)]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Progress, (self.received,)


class BalancedSampler(Sampler[list[int]]):
    """A batch sampler for data-parallel training that gives the ranks similar amounts of work.

    The cost of attention in a pack is the sum of the squared lengths of its sequences. In each
    epoch, the sampler draws random pools of packs. It sorts each pool by cost, cuts the pool into
    steps, and shuffles the steps.

    All ranks take the same number of steps. The last step may be smaller. If it has fewer packs
    than there are ranks, some packs are used twice.

    Args:
        seq_lengths: The column `seq_lengths` of the packs.
        num_replicas: The number of ranks.
        rank: The rank of this process.
        batch_size: The packs for each rank in a step.
        seed: The seed that shuffles the packs. It must be the same on all ranks.
        drop_last: Leave out a last, smaller step.
    """

    def __init__(
        self,
        seq_lengths: Any,
        *,
        num_replicas: int,
        rank: int,
        batch_size: int = 1,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self._ranks = integer("num_replicas", num_replicas, 1)
        self._rank = integer("rank", rank, 0, self._ranks - 1)
        self._batch_size = integer("batch_size", batch_size, 1)
        self._seed = integer("seed", seed, 0)
        self._drop_last = bool(drop_last)
        lengths, counts = Ragged.of(_all_rows(seq_lengths))
        packs = np.repeat(np.arange(len(counts)), counts)
        self._costs = np.bincount(packs, lengths.astype(np.float64) ** 2, len(counts))
        self._epoch = Epoch()
        self._progress = _Progress(0)
        self._resumes = False
        self._moves = 0
        """How often another epoch was set or a state was loaded."""

    def __len__(self) -> int:
        steps, rest = divmod(len(self._costs), self._ranks * self._batch_size)
        has_smaller_step = rest > 0 and not self._drop_last
        return steps + 1 if has_smaller_step else steps

    def __iter__(self) -> Iterator[list[int]]:
        if not self._resumes:
            self._progress = _Progress(0)
        return self._pass()

    def _pass(self) -> Iterator[list[int]]:
        # DataLoader makes iterators that it never starts, so this must be a generator.
        if self._ranks > 1 and is_sharded_again(self):
            raise InvalidValueError(
                "This loader is already sharded by rank, and accelerator.prepare would shard it "
                "again and lose packs. Don't pass the loader to accelerator.prepare; move each "
                "batch to the device yourself."
            )
        start = self._progress.taken if self._resumes else 0
        self._resumes = False
        self._epoch.start_reading()
        iterator = loader_iterator()
        progress = _Progress(start, None if iterator is None else LoaderCounts(iterator))
        del iterator  # holding it would keep its workers after a `break`
        moves = self._moves
        full, last = self._batches()
        for step in range(start, len(self)):
            progress.take(step + 1)
            self._progress = progress
            yield (full[step] if step < len(full) else last).tolist()
            if moves != self._moves and (self._resumes or step + 1 < len(self)):
                raise InvalidValueError(
                    "The sampler got another epoch or state in the middle of a pass. Call "
                    "set_epoch and load_state_dict before the loop over the loader."
                )

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the packs. Call it before each epoch.

        Args:
            epoch: The number of the epoch. It must be the same on all ranks.
        """
        before = self._epoch.get()
        self._epoch.set(epoch)
        if self._epoch.get() != before:
            self._move_to(0, resumes=False)

    def state_dict(self) -> dict[str, int]:
        """Return the epoch, and how many batches the loop has received. All ranks agree on it."""
        # StatefulDataLoader asks when it takes a batch, and keeps the answer until that arrives.
        step = self._progress.taken if is_loader_using_state() else self._progress.received
        return {"epoch": self._epoch.get(), "step": step, **self._settings()}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next iteration go on from a saved state.

        Args:
            state: What `state_dict` returned.
        """
        for name, value in self._settings().items():
            if state[name] != value:
                raise InvalidValueError(
                    f"The state was saved with {name} {state[name]}, but this sampler has {value}, "
                    "so packs would be lost and repeated. Start a new epoch instead."
                )
        step = integer("step", state["step"], 0)
        if is_loader_using_state():
            self._epoch.load_late(state["epoch"])
        else:
            self._epoch.load(state["epoch"])
        if self._epoch.get() == state["epoch"]:
            self._move_to(step, resumes=True)
        elif step < len(self):
            raise unfinished_epoch(state["epoch"], self._epoch.get())

    def _move_to(self, step: int, resumes: bool) -> None:
        self._progress = _Progress(step)
        self._resumes = resumes
        self._moves += 1

    def _settings(self) -> dict[str, int]:
        return {
            "packs": len(self._costs),
            "num_replicas": self._ranks,
            "batch_size": self._batch_size,
            "seed": self._seed,
        }

    def _batches(self) -> tuple[Ints, Ints]:
        """This rank's batches of the full steps, and of the smaller last one."""
        rng = np.random.default_rng([self._seed, self._epoch.get()])
        per_step = self._ranks * self._batch_size
        order = rng.permutation(len(self._costs))
        steps = len(order) // per_step
        packs, rest = np.split(order, [steps * per_step])

        # Pools are equally large, and there are a few even where the packs are few.
        fewest_pools = min(steps // 8, 2)
        pools = max(math.ceil(steps / _STEPS_PER_POOL), fewest_pools)
        pool = np.arange(len(packs)) // per_step * pools // max(steps, 1)
        by_cost = packs[np.lexsort((self._costs[packs], pool))]
        grid = by_cost.reshape(steps, self._batch_size, self._ranks)
        grid[:, 1::2] = grid[:, 1::2, ::-1]  # reverse every other row, to even out the sums
        # Rotate ranks so that none always gets the costliest packs.
        columns = (self._rank + rng.integers(self._ranks, size=steps)) % self._ranks
        full = grid[rng.permutation(steps), :, columns]

        if 0 < len(rest) < self._ranks:
            rest = np.resize(np.concatenate([rest, packs[: self._ranks]]), self._ranks)
        costliest_first = rest[np.argsort(-self._costs[rest], kind="stable")]
        return full, costliest_first[self._rank :: self._ranks]


def _all_rows(column: Any) -> Any:
    if type(column).__module__.startswith("datasets."):
        from arrowpack.hf.internals import rows_of_column

        return rows_of_column(column)
    return list(column) if isinstance(column, tuple) else column[:]
