"""The linear programme over patterns, solved by column generation (Gilmore and Gomory).

It asks for the fewest packs, in fractions, that have a slot for every item. Its dual values price
the sizes, and any prices prove a lower bound, even if the solver's are not optimal.
"""

from __future__ import annotations

import math
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from arrowpack.core.planning.bounds import ceil_div
from arrowpack.core.planning.strategies.tight.patterns import NO_PATTERNS, Patterns
from arrowpack.core.planning.strategies.tight.pricing import best_patterns, levels_for
from arrowpack.util.arrays import Ints, offsets_of, ranges
from arrowpack.util.threads import allow_stop

_UNIT = 1 << 32  # the price of a whole pack
_COLUMNS_PER_ROUND = 150
_FEASIBLE = 2  # HiGHS's kSolutionStatusFeasible
_SMOOTHING = 0.7  # towards the best prices so far, which makes the duals change less
_STEPS_PER_PIVOT_PER_ROW = 200  # a pivot's cost, in steps of the kernels


class Relaxation:
    def __init__(
        self, sizes: Ints, capacity: int, max_pieces: int, start: Patterns, work: int
    ) -> None:
        import highspy

        self._sizes, self._capacity, self._max_pieces = sizes, capacity, max_pieces
        self.work = work
        """The steps that are left."""
        self.patterns = NO_PATTERNS
        self._pricing_steps = pricing_steps(sizes, capacity, max_pieces)
        self._lp = cast(Any, highspy).Highs()
        settings = {
            "output_flag": False,
            "presolve": "off",
            "solver": "simplex",
            "simplex_strategy": 4,
        }
        for name, value in settings.items():
            self._lp.setOptionValue(name, value)
        count = len(sizes)
        self._lp.addRows(count, np.zeros(count), np.full(count, np.inf), 0, np.zeros(count), [], [])

        # A slot may take the next shorter size at no cost. That keeps the prices in order, and
        # saves most of the rounds.
        self._swaps = swaps = count - 1
        rows = np.arange(1, 2 * swaps + 1) // 2
        self._add_columns(0, 2 * np.arange(swaps), rows, np.tile([-1.0, 1.0], swaps))
        self._add(Patterns.of([[0]], [1]).followed_by(start))

    def solve(
        self, counts: Ints, bound: int, enough: int
    ) -> tuple[NDArray[np.float64], int] | None:
        """How often to use each of `patterns` for these counts, and a bound of `bound` or more.

        It stops as soon as the bound reaches `enough` or the solution, or the work is spent. None
        means that the work ran out before any solution.
        """
        rows = len(counts)
        self._lp.changeRowsBounds(
            rows, np.arange(rows), counts.astype(float), np.full(rows, np.inf)
        )
        centre, centre_bound = self._sizes / self._capacity, 0.0
        amounts = None
        while self._optimise():
            solution = self._lp.getSolution()
            amounts = np.array(solution.col_value[self._swaps :])
            duals = np.clip(solution.row_dual, 0, 1)
            for smoothing in (_SMOOTHING, 0):
                blend = smoothing * centre + (1 - smoothing) * duals
                prices = np.where(counts > 0, blend * _UNIT, 0).astype(np.int64)
                limit, found = best_patterns(
                    self._sizes, prices, self._capacity, self._max_pieces, _UNIT, _COLUMNS_PER_ROUND
                )
                self.work -= self._pricing_steps
                total = sum(map(math.prod, zip(prices.tolist(), counts.tolist(), strict=True)))
                bound = max(bound, ceil_div(total, max(limit, 1)))
                if total / max(limit, 1) > centre_bound:
                    centre, centre_bound = prices / limit, total / limit
                found = _improving(found, duals)
                if len(found.widths):
                    break
            if bound >= enough or amounts.sum() <= bound + 1e-6 or not len(found.widths):
                break
            self._add(found)
        return None if amounts is None else (amounts, bound)

    def _optimise(self) -> bool:
        allow_stop()
        pivot = _STEPS_PER_PIVOT_PER_ROW * len(self._sizes)
        if self.work < pivot:
            return False
        self._lp.setOptionValue("simplex_iteration_limit", min(self.work // pivot, 1 << 30))
        self._lp.run()
        self.work -= (self._lp.getInfo().simplex_iteration_count + 20) * pivot
        # A solution that was cut short is still of use, if it has a slot for every item.
        return bool(self._lp.getInfo().primal_solution_status == _FEASIBLE)

    def _add(self, patterns: Patterns) -> None:
        rows, count = len(self._sizes), len(patterns.widths)
        cells = np.repeat(np.arange(count), patterns.widths) * rows + patterns.size_indices
        cells, copies = np.unique(cells, return_counts=True)
        self._add_columns(1, np.searchsorted(cells, np.arange(count) * rows), cells % rows, copies)
        self.patterns = self.patterns.followed_by(patterns)

    def _add_columns(self, cost: float, starts: Ints, rows: Ints, values: NDArray[Any]) -> None:
        count = len(starts)
        bounds = np.zeros(count), np.full(count, np.inf)
        self._lp.addCols(count, np.full(count, cost), *bounds, len(rows), starts, rows, values)


def pricing_steps(sizes: Ints, capacity: int, max_pieces: int) -> int:
    return levels_for(sizes, capacity, max_pieces) * len(sizes) * capacity // 4


def _improving(found: Patterns, duals: NDArray[np.float64]) -> Patterns:
    """The patterns whose value is above one pack at the LP's own prices."""
    starts = offsets_of(found.widths)[:-1]
    good = np.add.reduceat(duals[found.size_indices], starts) > 1 + 1e-7
    size_indices = found.size_indices[ranges(starts[good], found.widths[good])]
    return Patterns(size_indices, found.widths[good], found.times[good])
