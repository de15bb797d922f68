"""The whole sequences of tree packs, as runs of stored tokens.

    stored     S S Q a b | Q c d | R e        prefix_lengths   0  2  2
    piece 0    S S Q a b
    piece 1    S S         Q c d
    piece 2    S S                 R e

A sequence's *path* is one fragment of each piece that it takes tokens from, and then its own piece.
Its loss masks are off in all but that last fragment.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from arrowpack.core.columns.copying.gather import gatherer_for
from arrowpack.core.columns.copying.kernels import INDEX_BITS
from arrowpack.core.columns.index import Column, is_number
from arrowpack.core.columns.names import LOSS_MASKS, PREFIX_LENGTHS, SHIFT_LABELS
from arrowpack.core.planning.prefixes import nearest_lower
from arrowpack.errors import RowError
from arrowpack.options import IGNORE_INDEX
from arrowpack.util.arrays import Ints, offsets_of
from arrowpack.util.jit import kernel

_OFF_IN_PREFIX = LOSS_MASKS | {SHIFT_LABELS: IGNORE_INDEX}
"""Stored trees are read by this table, so a new name in it needs a new format version."""


def untrained_value(name: str, dtype: pa.DataType) -> pa.Scalar | None:
    """The value that a loss mask has in a shared prefix. None for any other column."""
    if name not in _OFF_IN_PREFIX or not is_number(dtype):
        return None
    value = pa.scalar(_OFF_IN_PREFIX[name]).cast(dtype, safe=False)
    return value if value.as_py() == _OFF_IN_PREFIX[name] else None  # -100 needs a signed type


class Paths(NamedTuple):
    """The fragments `offsets[i]` to `offsets[i + 1]` make the sequence of piece `i`."""

    offsets: Ints
    sources: Ints
    """The piece that each fragment is the start of."""
    lengths: Ints

    @classmethod
    def of(cls, lengths: Ints, shared: Ints) -> Paths:
        """For pieces that `check_prefix_lengths` has passed."""
        parents = nearest_lower(shared)  # a parent stores the last token that a piece takes
        counts = np.empty_like(shared)
        _count_fragments(parents, counts)
        offsets = offsets_of(counts)
        paths = cls(offsets, np.empty(offsets[-1], np.int64), np.empty(offsets[-1], np.int64))
        _walk_to_roots(lengths, shared, parents, *paths)
        return paths

    def with_prefixes_off(self, mask: Column, value: pa.Scalar) -> Column:
        """`mask` locates each fragment. Those of prefixes are moved to a run of `value`."""
        gatherer = mask.gatherer
        chunks = [*gatherer.chunks, pa.repeat(value, self.lengths.max(initial=0))]
        locations = np.full_like(mask.locations, len(gatherer.chunks) << INDEX_BITS)
        last = self.offsets[1:] - 1
        locations[last] = mask.locations[last]
        return Column(gatherer_for(chunks, gatherer.dtype), locations)


def check_prefix_lengths(lengths: Ints, shared: Ints, offsets: Ints) -> None:
    """Raise unless each piece takes only what the sequence before it in its pack has."""
    available = np.append(0, lengths + shared)
    available[offsets] = 0
    is_wrong = (shared > available[:-1]) | (lengths == 0)
    if is_wrong.any():
        raise RowError(
            f"Column {PREFIX_LENGTHS!r} doesn't fit the pieces in",
            np.searchsorted(offsets, is_wrong.argmax(), "right") - 1,
            ": a piece must store a token, and can take only what the sequence before it has. "
            "The pack was changed after packing.",
        )


@kernel
def _count_fragments(parents: Ints, counts: Ints) -> None:
    for piece, parent in enumerate(parents):
        counts[piece] = 1 if parent < 0 else 1 + counts[parent]


@kernel
def _walk_to_roots(
    stored: Ints, shared: Ints, parents: Ints, offsets: Ints, sources: Ints, lengths: Ints
) -> None:
    for piece in range(len(shared)):
        source = piece
        stop = shared[piece] + stored[piece]
        for fragment in range(offsets[piece + 1] - 1, offsets[piece] - 1, -1):
            sources[fragment] = source
            lengths[fragment] = stop - shared[source]
            stop = shared[source]
            source = parents[source]
