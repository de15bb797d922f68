"""Pieces in the order of the output: all that is needed to apply a plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from arrowpack.jit import Ints, offsets_of, ranges
from arrowpack.options import Options
from arrowpack.planning.items import Items
from arrowpack.planning.pieces import Pieces
from arrowpack.planning.plans import STRATEGIES


@dataclass(frozen=True)
class Layout:
    """Pack `p` holds the pieces `order[offsets[p]:offsets[p + 1]]`."""

    pieces: Pieces
    order: Ints
    offsets: Ints
    places: Ints
    """Where piece `order[i]` starts among all packed tokens; then the number of those."""

    @classmethod
    def of(cls, pieces: Pieces, order: Ints, offsets: Ints) -> Layout:
        return cls(pieces, order, offsets, offsets_of(pieces.lengths.take(order)))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def take(self, packs: Ints) -> Layout:
        """Only these packs, in this order."""
        counts = np.diff(self.offsets)[packs]
        order = self.order[ranges(self.offsets[packs], counts)]
        return Layout.of(self.pieces, order, offsets_of(counts))

    def fills(self) -> Ints:
        """The number of tokens in each pack."""
        return np.diff(self.places[self.offsets])

    @classmethod
    def join(cls, layouts: Sequence[Layout]) -> Layout:
        """One after the other. Their pieces must number the rows alike."""
        pieces = Pieces(*map(np.concatenate, zip(*(one.pieces for one in layouts), strict=True)))
        firsts = offsets_of(np.array([len(one.pieces.rows) for one in layouts]))
        orders = [one.order + first for one, first in zip(layouts, firsts, strict=False)]
        counts = np.concatenate([np.diff(one.offsets) for one in layouts])
        return cls.of(pieces, np.concatenate(orders), offsets_of(counts))


def place(pieces: Pieces, options: Options) -> Layout:
    """Assign pieces to packs."""
    items = Items(pieces.lengths, options.seq_length, options.max_sequences or options.seq_length)
    return Layout.of(pieces, *STRATEGIES[options.strategy](items))
