"""Decoding `segment_ids`: 1, 2, ... on the pieces of a pack, and 0 on padding."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrowpack.util.arrays import Ints


class Segments(NamedTuple):
    """Consecutive ranges of tokens. Each is a piece or a run of padding."""

    lengths: Ints
    is_padding: NDArray[np.bool_]

    @classmethod
    def of(cls, pieces: Ints) -> "Segments":
        return cls(pieces, np.zeros(len(pieces), np.bool_))


def decode_segments(ids: NDArray[Any], pack_offsets: Ints) -> Segments:
    """`ids` holds the packs end to end. A segment never continues into the next pack."""
    begins = np.ones(len(ids) + 1, np.bool_)
    np.not_equal(ids[1:], ids[:-1], out=begins[1:-1])
    begins[pack_offsets] = True
    edges = np.flatnonzero(begins)
    return Segments(np.diff(edges), ids[edges[:-1]] == 0)
