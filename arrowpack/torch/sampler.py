"""`BalancedSampler`: batches of similar cost for all ranks in a step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from arrowpack.errors import InvalidValueError
from arrowpack.layouts.ragged import Ragged
from arrowpack.torch.batching.trainers import refuse_second_sharding
from arrowpack.util.arrays import Ints
from arrowpack.util.checks import integer

_STEPS_PER_POOL = 64  # more would balance better, but put the same packs together every epoch


class BalancedSampler(Sampler[list[int]]):
    """A batch sampler for data-parallel training, in which no rank waits long for another.

    Attention costs the sum of the squared lengths in a pack. Each epoch draws random pools of
    packs, sorts each pool by that cost, cuts it into steps, and shuffles the steps.

    All ranks take the same number of steps. The last step may be smaller; if it has fewer packs
    than there are ranks, some packs are used twice. `drop_last` leaves that step out instead.

    Args:
        seq_lengths: The packed data's column of that name.
        num_replicas: The number of ranks.
        rank: This one.
        batch_size: Packs for each rank in a step.
        seed: Must be the same on all ranks.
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
        # A slice makes a lazy column of `datasets` fetch all its rows at once.
        lengths, counts = Ragged.of(
            list(seq_lengths) if isinstance(seq_lengths, tuple) else seq_lengths[:]
        )
        packs = np.repeat(np.arange(len(counts)), counts)
        self._costs = np.bincount(packs, lengths.astype(np.float64) ** 2, len(counts))
        self._epoch = self._step = 0
        self._resumes = False

    def __len__(self) -> int:
        steps, rest = divmod(len(self._costs), self._ranks * self._batch_size)
        return steps + (rest > 0 and not self._drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        # DataLoader makes iterators that it never starts, so this must be a generator.
        if self._ranks > 1:
            refuse_second_sharding(self)
        self._step, self._resumes = self._step if self._resumes else 0, False
        full, last = self._batches()
        while self._step < len(self):
            self._step += 1
            yield (full[self._step - 1] if self._step <= len(full) else last).tolist()

    def set_epoch(self, epoch: int) -> None:
        """Choose the order. Call it before each epoch, with the same number on all ranks."""
        if integer("epoch", epoch, 0) != self._epoch:
            self._epoch, self._step = int(epoch), 0

    def state_dict(self) -> dict[str, int]:
        """The epoch, and the number of batches yielded in it. It is the same on all ranks."""
        return {"epoch": self._epoch, "step": self._step, **self._settings()}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """The next iteration continues from that state."""
        for name, value in self._settings().items():
            if state[name] != value:
                raise InvalidValueError(
                    f"The state was saved with {name} {state[name]}, but this sampler has {value}, "
                    "so packs would be lost and repeated. Start a new epoch instead."
                )
        self._epoch = integer("epoch", state["epoch"], 0)
        self._step = integer("step", state["step"], 0)
        self._resumes = True

    def _settings(self) -> dict[str, int]:
        return {
            "packs": len(self._costs),
            "num_replicas": self._ranks,
            "batch_size": self._batch_size,
            "seed": self._seed,
        }

    def _batches(self) -> tuple[Ints, Ints]:
        """This rank's batches of the full steps, and of the smaller last one."""
        rng = np.random.default_rng([self._seed, self._epoch])
        per_step = self._ranks * self._batch_size
        order = rng.permutation(len(self._costs))
        steps = len(order) // per_step
        packs, rest = order[: steps * per_step], order[steps * per_step :]

        # Pools are equally large, and there are a few even where the packs are few.
        pools = max(-(-steps // _STEPS_PER_POOL), min(steps // 8, 2))
        pool = np.arange(len(packs)) // per_step * pools // max(steps, 1)
        by_cost = packs[np.lexsort((self._costs[packs], pool))]
        grid = by_cost.reshape(steps, self._batch_size, self._ranks)
        grid[:, 1::2] = grid[:, 1::2, ::-1]  # reverse every other row, to even out the sums
        # Rotate ranks so that none always gets the costliest packs.
        columns = (self._rank + rng.integers(self._ranks, size=steps)) % self._ranks
        full = grid[rng.permutation(steps), :, columns]

        if 0 < len(rest) < self._ranks:
            rest = np.resize(np.concatenate([rest, packs[: self._ranks]]), self._ranks)
        return full, rest[np.argsort(-self._costs[rest], kind="stable")][self._rank :: self._ranks]
