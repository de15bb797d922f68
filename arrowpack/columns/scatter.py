"""A faster way to copy short sequences, when the whole output is made at once.

Gathering reads the input in the order of the output, so each short piece costs a miss in the
processor's page cache (TLB). Scattering reads the input straight through. Its writes stay cheap
because pieces of one length lie next to each other in the output: they form a few hundred streams.
"""

import numpy as np
import pyarrow as pa

from arrowpack.columns import kernels
from arrowpack.columns.blocks import BLOCK_BYTES
from arrowpack.columns.gather import FixedWidth
from arrowpack.columns.sequences import Sequences
from arrowpack.jit import Ints
from arrowpack.planning.layout import Layout
from arrowpack.threads import map_in_order

_SHORT_BYTES = 1024  # a quarter of a page
_PIECES_A_TASK = 1 << 15


def scatter_short_columns(sequences: Sequences, layout: Layout) -> dict[str, pa.Buffer]:
    """The packed values of each token column that gains by it."""
    if sequences.options.pads:
        return {}
    count, total = len(layout.order), int(layout.places[-1])
    columns = {
        name: (source, locations, pa.allocate_buffer(total * source.width))
        for name in sequences.roles.tokens
        for source, locations in [sequences.columns[name]]
        if isinstance(source, FixedWidth)
        and not source.has_nulls
        and BLOCK_BYTES < total * source.width < count * _SHORT_BYTES
    }
    if not columns:
        return {}
    places = np.empty(count, np.int64)
    places[layout.order] = layout.places[:-1]

    def scatter(first: int) -> None:
        part = slice(first, first + _PIECES_A_TASK)
        spans = sequences.spans(layout.pieces.take(part))
        targets = _places_of_spans(places[part], spans.lengths)
        for source, locations, buffer in columns.values():
            starts = locations[spans.rows] + spans.starts
            kernels.scatter_bytes(
                source.addresses, source.width, starts, spans.lengths, targets, buffer.address
            )

    list(map_in_order(scatter, range(0, count, _PIECES_A_TASK)))
    return {name: buffer for name, (_, _, buffer) in columns.items()}


def _places_of_spans(places: Ints, lengths: Ints) -> Ints:
    """The spans of a piece follow one another from the piece's place."""
    if len(lengths) == len(places):
        return places
    by_piece = lengths.reshape(len(places), -1)
    within: Ints = by_piece.cumsum(axis=1) - by_piece
    return (places[:, None] + within).ravel()
