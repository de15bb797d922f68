"""The faster way to copy plain token columns, open when the whole output is made at once.

Gathering reads the input in the order of the output, so each piece waits for a miss in the caches
and in the TLB. Scattering reads the input straight through, and a write waits for nothing.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa

from arrowpack.columns.blocks import block_count
from arrowpack.columns.gather import FixedWidth
from arrowpack.columns.kernels import INDEX_BITS
from arrowpack.columns.sequences import Sequences
from arrowpack.jit import Ints
from arrowpack.planning.layout import Layout
from arrowpack.threads import map_in_order

_THREADED_BYTES = 2 << 20  # less is copied by the time another thread has woken
_SLAB_BYTES = 512 << 20  # Arrow's allocator gets new pages for every buffer that is much larger


class Scatter:
    """The packed values of the token columns that have a fixed width and no nulls.

    Each column lies in a few *slabs* of whole packs, which are filled once `run` has ended.
    `layout` must place all its pieces.
    """

    def __init__(self, sequences: Sequences, layout: Layout) -> None:
        self._sequences, self._layout = sequences, layout
        self.sources = {
            name: source
            for name in (() if sequences.options.pads else sequences.roles.tokens)
            if isinstance(source := sequences.columns[name].source, FixedWidth)
            and not source.has_nulls
        }
        widths = [source.width for source in self.sources.values()]
        self.bytes = layout.tokens * sum(widths)

        self.edges = [0, len(layout)]
        """The first pack of each slab, and then the number of packs."""
        if layout.tokens * max(widths, default=0) > _SLAB_BYTES:
            slabs = layout.places[layout.offsets[:-1]] * max(widths) // _SLAB_BYTES
            self.edges[1:1] = (np.flatnonzero(np.diff(slabs)) + 1).tolist()
        self._starts = [int(layout.places[layout.offsets[pack]]) for pack in self.edges]
        self._slabs = {
            name: [pa.allocate_buffer((b - a) * source.width) for a, b in pairwise(self._starts)]
            for name, source in self.sources.items()
        }

    def values(self, start: int, count: int) -> dict[str, pa.Array]:
        """Of each column, a stretch of the packed tokens that lies within one slab."""
        slab = bisect_right(self._starts, start) - 1
        start -= self._starts[slab]
        arrays = {}
        for name, source in self.sources.items():
            data = self._slabs[name][slab].slice(start * source.width, count * source.width)
            arrays[name] = pa.Array.from_buffers(source.kind, count, [None, data])
        return arrays

    def run(self) -> Iterator[float]:
        """Copy, and give the bytes that are done from time to time."""
        count, tasks = len(self._layout.order), block_count(self.bytes)
        if self.bytes > _THREADED_BYTES:
            tasks = max(tasks, min(pa.cpu_count(), self.bytes * 2 // _THREADED_BYTES))
        cuts = sorted({count * task // max(tasks, 1) for task in range(tasks + 1)})
        for stop in map_in_order(self._copy, list(pairwise(cuts))):
            yield self.bytes * stop / count

    def _copy(self, span: tuple[int, int]) -> int:
        sequences, layout, part = self._sequences, self._layout, slice(*span)
        spans = sequences.spans(layout.pieces.take(part))
        places = _places_of_spans(layout.piece_places[part], spans.lengths)
        if len(self.edges) > 2:
            slabs = np.searchsorted(self._starts[:-1], places, "right") - 1
            places = slabs << INDEX_BITS | places - np.take(self._starts, slabs)
        for name, source in self.sources.items():
            starts = sequences.columns[name].locations[spans.rows] + spans.starts
            source.copy(starts, spans.lengths, self._slabs[name], places)
        return part.stop


def _places_of_spans(places: Ints, lengths: Ints) -> Ints:
    """The spans of a piece follow one another from the piece's place."""
    if len(lengths) == len(places):
        return places
    by_piece = lengths.reshape(len(places), -1)
    within: Ints = by_piece.cumsum(axis=1) - by_piece
    return (places[:, None] + within).ravel()
