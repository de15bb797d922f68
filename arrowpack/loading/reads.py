"""What a dataset learns from the indices that a `DataLoader` asks it for."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

# Reading in order steps back once or twice: after resuming, or to fill up a last batch.
# A shuffled order steps back at every second index.
_WATCHED, _STEPS_BACK = 64, 4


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
