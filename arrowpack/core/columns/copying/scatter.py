"""The faster way to copy plain token columns, used when the whole output is made at once.

Gathering reads the input in the order of the output, so each piece causes a cache miss and a TLB
miss. Scattering reads the input in order, and the processor doesn't wait for writes.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa

from arrowpack.core.columns.copying.blocks import block_count
from arrowpack.core.columns.copying.gather import FixedWidth
from arrowpack.core.columns.copying.kernels import INDEX_BITS
from arrowpack.core.columns.sequences import Sequences
from arrowpack.core.planning.pack_plan import PackPlan
from arrowpack.util.arrays import Ints
from arrowpack.util.threads import map_in_order

_THREADED_BYTES = 2 << 20  # for less, waking a thread takes longer than the copy
_SLAB_BYTES = 512 << 20  # Arrow's allocator gets new pages for every buffer that is much larger


class Scatter:
    """The packed values of the token columns that have a fixed width and no nulls.

    Each column is stored in a few *slabs* of whole packs, which are filled once `run` has ended.
    `plan` must place all its pieces.
    """

    def __init__(self, sequences: Sequences, plan: PackPlan) -> None:
        self._sequences, self._plan = sequences, plan
        self.gatherers = {
            name: gatherer
            for name in (() if sequences.options.pads else sequences.roles.tokens)
            if isinstance(gatherer := sequences.columns[name].gatherer, FixedWidth)
            and not gatherer.has_nulls
        }
        self._offsets = plan.offsets_by_piece() if self.gatherers else np.empty(0, np.int64)
        widths = [gatherer.width for gatherer in self.gatherers.values()]
        self.bytes = plan.tokens * sum(widths)

        self.edges = [0, len(plan)]
        """The first pack of each slab, and then the number of packs."""
        if plan.tokens * max(widths, default=0) > _SLAB_BYTES:
            slabs = plan.output_offsets[plan.offsets[:-1]] * max(widths) // _SLAB_BYTES
            self.edges[1:1] = (np.flatnonzero(np.diff(slabs)) + 1).tolist()
        self._starts = [int(plan.output_offsets[plan.offsets[pack]]) for pack in self.edges]
        self._slabs = {
            name: [pa.allocate_buffer((b - a) * gatherer.width) for a, b in pairwise(self._starts)]
            for name, gatherer in self.gatherers.items()
        }

    def values(self, start: int, count: int) -> dict[str, pa.Array]:
        """Of each column, a range of the packed tokens that is within one slab."""
        # Under budgets, the last packs may have no token in this stream.
        slab = bisect_right(self._starts, start, hi=len(self._starts) - 1) - 1
        start -= self._starts[slab]
        arrays = {}
        for name, gatherer in self.gatherers.items():
            data = self._slabs[name][slab].slice(start * gatherer.width, count * gatherer.width)
            arrays[name] = pa.Array.from_buffers(gatherer.dtype, count, [None, data])
        return arrays

    def run(self) -> Iterator[float]:
        """Copy, and yield the number of bytes done after each task."""
        count, tasks = len(self._plan.order), block_count(self.bytes)
        if self.bytes > _THREADED_BYTES:
            tasks = max(tasks, min(pa.cpu_count(), self.bytes * 2 // _THREADED_BYTES))
        if not tasks:
            return
        cuts = sorted({count * task // tasks for task in range(tasks + 1)})
        for stop in map_in_order(self._copy, list(pairwise(cuts))):
            yield self.bytes * stop / count

    def _copy(self, row_range: tuple[int, int]) -> int:
        sequences, plan, part = self._sequences, self._plan, slice(*row_range)
        fragments = sequences.fragments(plan.stored.take(part))
        offsets = _fragment_offsets(self._offsets[part], fragments.lengths)
        if len(self.edges) > 2:
            slabs = np.searchsorted(self._starts[:-1], offsets, "right") - 1
            offsets = slabs << INDEX_BITS | offsets - np.take(self._starts, slabs)
        for name, gatherer in self.gatherers.items():
            starts = sequences.columns[name].locations[fragments.rows] + fragments.starts
            gatherer.copy(starts, fragments.lengths, self._slabs[name], offsets)
        return part.stop


def _fragment_offsets(offsets: Ints, lengths: Ints) -> Ints:
    """The fragments of a piece are consecutive, starting at the piece's offset."""
    if len(lengths) == len(offsets):
        return offsets
    by_piece = lengths.reshape(len(offsets), -1)
    within: Ints = by_piece.cumsum(axis=1) - by_piece
    return (offsets[:, None] + within).ravel()
