"""Items with several sizes, how to weigh them, and a lower bound on their packs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrowpack.core.planning.bounds import lower_bound
from arrowpack.util.arrays import Ints

Floats = NDArray[np.float64]


class Vectors(NamedTuple):
    """`sizes[item, budget]` is from 0 to `capacities[budget]`. No item has only zeros."""

    sizes: Ints
    capacities: Ints
    quick: bool = False
    """For `tight`: this is one of many plans, so it gets less effort."""

    @classmethod
    def of(
        cls,
        sizes: Ints,
        capacities: Ints,
        pieces: Ints | int,
        max_pieces: int | None,
        quick: bool = False,
    ) -> Vectors:
        """A limit on the pieces of a pack is one more budget."""
        if max_pieces is not None:
            sizes = np.column_stack([sizes, np.broadcast_to(pieces, len(sizes))])
            capacities = np.append(capacities, max_pieces)
        return cls(np.require(sizes, np.int64, ["C", "W", "A"]), capacities, quick)

    def take(self, which: Ints) -> Vectors:
        return self._replace(sizes=self.sizes[which])

    def weights(self, power: int) -> Floats:
        """What one unit of each budget counts for. A higher power favours the fullest budget."""
        loads = self.sizes.sum(axis=0) / self.capacities
        weights: Floats = np.prod([1 / self.capacities, *[loads / loads.max()] * power], axis=0)
        return weights

    def lower_bound(self) -> int:
        """The packs must hold each budget alone too."""
        bounds = [0]
        for sizes, capacity in zip(self.sizes.T, self.capacities.tolist(), strict=True):
            distinct, counts = np.unique(sizes[sizes > 0], return_counts=True)
            bounds.append(lower_bound(distinct[::-1], counts[::-1], capacity, 1, 0))
        return max(bounds)
