"""Which tokens are trained, how many, and which pieces have none."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrowpack.columns.copying.blocks import block_ranges
from arrowpack.columns.index import as_numpy, is_number
from arrowpack.columns.sequences import Sequences
from arrowpack.options import IGNORE_INDEX
from arrowpack.planning.pieces import Pieces
from arrowpack.util.arrays import Ints, offsets_of
from arrowpack.util.threads import map_in_order

IGNORED = {"labels": IGNORE_INDEX, "completion_mask": 0, "assistant_masks": 0}
"""The columns that take tokens out of the loss, and the value by which each does."""
_BYTES_PER_TOKEN = 128.0  # overstated, which keeps a block small enough for the CPU cache


def is_trained(masks: Mapping[str, NDArray[Any]], count: int) -> NDArray[np.bool_]:
    """For each of `count` tokens, whether none of these `IGNORED` columns excludes it."""
    trained = np.ones(count, np.bool_)
    for name, values in masks.items():
        trained &= values != IGNORED[name]
    return trained


def count_trained(sequences: Sequences, pieces: Pieces) -> int:
    """The number of tokens in `pieces` that no loss mask excludes."""
    sequences, pieces = _targets(sequences, pieces)
    masks, fragments = _masks(sequences), sequences.fragments(pieces)
    if not masks:
        return int(pieces.lengths.sum())

    def count(row_range: tuple[int, int]) -> int:
        return int(np.count_nonzero(_trained(sequences, masks, fragments.take(slice(*row_range)))))

    return sum(map_in_order(count, block_ranges(fragments.lengths * _BYTES_PER_TOKEN)))


def _targets(sequences: Sequences, pieces: Pieces) -> tuple[Sequences, Pieces]:
    """If `labels` is a stream of its own, the loss is on that stream."""
    streams = dict(zip(sequences.streams, sequences.stream_pieces(pieces), strict=True))
    return streams.get("labels", (sequences, pieces))


def _masks(sequences: Sequences) -> list[str]:
    return [
        name
        for name in IGNORED
        if name in sequences.roles.tokens and is_number(sequences.columns[name].gatherer.dtype)
    ]


def untrained_pieces(sequences: Sequences, pieces: Pieces) -> Ints:
    """The indices of those in which no token is trained."""
    sequences, pieces = _targets(sequences, pieces)
    masks = _masks(sequences)
    if not masks:
        return np.empty(0, np.int64)
    fragments = sequences.fragments(pieces)
    if sequences.options.overflow == "split":  # nothing predicts the token after a cut
        is_later = pieces.starts > 0
        fragments = Pieces(pieces.rows, pieces.starts + is_later, pieces.lengths - is_later)
    has_target = np.zeros(len(fragments.rows), np.bool_)
    unknown = np.flatnonzero(fragments.lengths)

    # Answers come last, so checking the last token is enough for most sequences.
    rows, starts, lengths, _ = (
        fragments if len(unknown) == len(has_target) else fragments.take(unknown)
    )
    found = _trained(sequences, masks, Pieces(rows, starts + lengths - 1, np.ones_like(lengths)))
    has_target[unknown], unknown = found, unknown[~found]
    for start, stop in block_ranges(fragments.lengths[unknown] * 8.0) if len(unknown) else ():
        part = fragments.take(unknown[start:stop])
        trained, firsts = _trained(sequences, masks, part), offsets_of(part.lengths)[:-1]
        has_target[unknown[start:stop]] = np.logical_or.reduceat(trained, firsts)
    if len(has_target) > len(pieces.rows):
        has_target = has_target[::2] | has_target[1::2]
    return np.flatnonzero(~has_target)


def _trained(sequences: Sequences, masks: list[str], fragments: Pieces) -> NDArray[np.bool_]:
    total = int(fragments.lengths.sum())
    columns = {name: as_numpy(sequences.tokens(name, fragments, total)) for name in masks}
    return is_trained(columns, total)
