"""The faster way to copy plain token columns, open when the whole output is made at once.

Gathering reads the input in the order of the output, so each piece waits for a miss in the caches
and in the TLB. Scattering reads the input straight through, and a write waits for nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import pyarrow as pa

from arrowpack.columns.blocks import block_count
from arrowpack.columns.gather import FixedWidth
from arrowpack.columns.sequences import Sequences
from arrowpack.jit import Ints
from arrowpack.planning.layout import Layout
from arrowpack.threads import map_in_order

_THREADED_BYTES = 2 << 20  # less is copied by the time another thread has woken


class Scatter:
    """The packed values of the token columns that have a fixed width and no nulls.

    `layout` must place all its pieces. The buffers are filled once `run` has ended.
    """

    def __init__(self, sequences: Sequences, layout: Layout) -> None:
        self._sequences, self._layout = sequences, layout
        self._sources = {
            name: source
            for name in (() if sequences.options.pads else sequences.roles.tokens)
            if isinstance(source := sequences.columns[name].source, FixedWidth)
            and not source.has_nulls
        }
        self.buffers = {
            name: pa.allocate_buffer(layout.tokens * source.width)
            for name, source in self._sources.items()
        }
        self.bytes = layout.tokens * sum(source.width for source in self._sources.values())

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
        for name, source in self._sources.items():
            starts = sequences.columns[name].locations[spans.rows] + spans.starts
            source.copy(starts, spans.lengths, places, self.buffers[name])
        return part.stop


def _places_of_spans(places: Ints, lengths: Ints) -> Ints:
    """The spans of a piece follow one another from the piece's place."""
    if len(lengths) == len(places):
        return places
    by_piece = lengths.reshape(len(places), -1)
    within: Ints = by_piece.cumsum(axis=1) - by_piece
    return (places[:, None] + within).ravel()
