"""Pieces in the order of the output: all that is needed to apply a plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from arrowpack.intrinsics import prefetch
from arrowpack.jit import Ints, kernel, offsets_of, ranges, unsigned
from arrowpack.options import Options
from arrowpack.planning.groups import Groups, runs_of
from arrowpack.planning.items import Items
from arrowpack.planning.pieces import Pieces, cut
from arrowpack.planning.plans import STRATEGIES, Proof, proof_for

_PIECES_AHEAD = 32


@dataclass(frozen=True)
class Layout:
    """Pack `p` holds the pieces `order[offsets[p]:offsets[p + 1]]`."""

    pieces: Pieces
    order: Ints
    offsets: Ints
    places: Ints
    """Where piece `order[i]` starts among all packed tokens; then the number of those."""
    piece_places: Ints
    """The same by piece: `piece_places[order[i]] == places[i]`."""
    lower_bound: Proof | None
    """Only one plan for all the pieces has it."""

    @classmethod
    def of(
        cls, pieces: Pieces, order: Ints, offsets: Ints, lower_bound: Proof | None = None
    ) -> Layout:
        places, piece_places = np.empty(len(order) + 1, np.int64), pieces.lengths.copy()
        _find_places(order, piece_places, places)
        return cls(pieces, order, offsets, places, piece_places, lower_bound)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def tokens(self) -> int:
        return int(self.places[-1])

    def take(self, packs: Ints) -> Layout:
        """Only these packs, in this order."""
        counts = np.diff(self.offsets)[packs]
        order = self.order[ranges(self.offsets[packs], counts)]
        return Layout.of(self.pieces, order, offsets_of(counts))

    def fills(self, options: Options) -> Ints:
        """The tokens in each pack, with the padding that `align` adds."""
        if options.align == 1:
            return np.diff(self.places[self.offsets])
        return np.diff(offsets_of(options.aligned(np.diff(self.places)))[self.offsets])

    def widths(self, options: Options) -> Ints:
        """The length of each output row."""
        return np.full(len(self), options.seq_length) if options.pad else self.fills(options)

    @classmethod
    def join(cls, layouts: Sequence[Layout]) -> Layout:
        """One after the other. Their pieces must number the rows alike."""
        pieces = Pieces(*map(np.concatenate, zip(*(one.pieces for one in layouts), strict=True)))
        firsts = offsets_of(np.array([len(one.pieces.rows) for one in layouts]))
        orders = [one.order + first for one, first in zip(layouts, firsts, strict=False)]
        counts = np.concatenate([np.diff(one.offsets) for one in layouts])
        return cls.of(pieces, np.concatenate(orders), offsets_of(counts))


@kernel
def _find_places(order: Ints, by_piece: Ints, places: Ints) -> None:
    """Each piece's length gives way to its place, so the one cache miss a piece serves both."""
    total = places[0] = 0
    for i in range(len(order)):
        prefetch(by_piece.ctypes.data + 8 * order[min(i + _PIECES_AHEAD, len(order) - 1)])
        length = by_piece[unsigned(order[i])]
        by_piece[unsigned(order[i])] = total
        total += length
        places[i + 1] = total


def lay_out(lengths: Ints, options: Options, groups: Groups | None = None) -> Layout:
    """The whole plan for sequences of these lengths."""
    return shuffled(place(cut(lengths, options, groups), options, groups), options)


def place(pieces: Pieces, options: Options, groups: Groups | None = None) -> Layout:
    """Assign pieces to packs."""
    items = Items(options.sizes(pieces.lengths), options.capacity, options.slots)
    if groups is not None:
        runs = runs_of(groups.ids[pieces.rows])
        items = items._replace(sizes=np.diff(offsets_of(items.sizes)[runs]), weights=np.diff(runs))

    mixed = None
    if options.seed is not None and not options.keeps_order:
        mixed = _random(options.seed, items.sizes).permutation(len(items.sizes))
        items = items.take(mixed)
    assignment = STRATEGIES[options.strategy](items)
    order, offsets = assignment.order, assignment.offsets
    if mixed is not None:
        order = mixed[order]

    if groups is not None:
        members = np.diff(runs)[order]
        order, offsets = ranges(runs[order], members), offsets_of(members)[offsets]
    return Layout.of(pieces, order, offsets, proof_for(items, assignment))


def shuffled(layout: Layout, options: Options) -> Layout:
    """The packs in a random order, if there is a `seed`."""
    if options.seed is None:
        return layout
    mixed = layout.take(_random(options.seed, layout.offsets).permutation(len(layout)))
    if options.overflow == "split" and options.strategy != "wrapped":
        mixed = _joinable(mixed, options)
    return replace(mixed, lower_bound=layout.lower_bound)


def _joinable(layout: Layout, options: Options) -> Layout:
    """Restore what `unpack` relies on to join a split sequence, without undoing the shuffle."""
    pieces, order = layout.pieces, layout.order.copy()
    rows = pieces.rows[order]
    if (rows[1:] >= rows[:-1]).all():
        # By chance the packs look like input order, where a remainder must come after the rest.
        return layout.take(np.argsort(np.maximum.reduceat(order, layout.offsets[:-1])))
    # Full-length pieces can swap packs freely, so those of each sequence are put back in order.
    full = np.flatnonzero(pieces.lengths[order] == options.room)
    order[full[np.argsort(rows[full], kind="stable")]] = np.sort(order[full])
    return Layout.of(pieces, order, layout.offsets)


def _random(seed: int, data: Ints) -> np.random.Generator:
    """The data goes into the seed, so that the windows of a stream aren't all shuffled alike."""
    return np.random.default_rng([seed, len(data), int(data.sum())])
