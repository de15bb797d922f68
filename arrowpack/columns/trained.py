"""Which tokens are trained, how many, and how many packed sequences have none."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrowpack.columns.copying.blocks import block_ranges
from arrowpack.columns.index import as_numpy, is_number
from arrowpack.columns.sequences import Sequences
from arrowpack.options import IGNORE_INDEX
from arrowpack.planning.pieces import Pieces
from arrowpack.util.arrays import offsets_of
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


def count_untrained(sequences: Sequences, pieces: Pieces) -> int:
    """The number of sequences among `pieces` in which no kept token is trained."""
    has_budgets = pieces.budgets is not None
    sequences, pieces = _targets(sequences, pieces)
    masks = _masks(sequences)
    if not masks:
        return 0
    fragments, empty = sequences.fragments(pieces), 0
    if has_budgets:
        empty = int(np.count_nonzero(pieces.lengths == 0))
    if fragments is not pieces or empty:
        fragments = fragments.take(np.flatnonzero(fragments.lengths))

    # Answers come last, so checking the last token is enough for most sequences.
    lasts = Pieces(
        fragments.rows, fragments.starts + fragments.lengths - 1, np.ones_like(fragments.lengths)
    )
    unknown = fragments.take(np.flatnonzero(~_trained(sequences, masks, lasts)))
    if not len(unknown.rows):
        return empty
    untrained_tokens = np.zeros(len(sequences.lengths), np.int64)
    for start, stop in block_ranges(unknown.lengths * 8.0):
        part = unknown.take(slice(start, stop))
        trained = _trained(sequences, masks, part)
        any_trained = np.logical_or.reduceat(trained, offsets_of(part.lengths)[:-1])
        np.add.at(untrained_tokens, part.rows, part.lengths * ~any_trained)
    kept = np.bincount(fragments.rows, fragments.lengths, len(untrained_tokens))
    return empty + int(np.count_nonzero((untrained_tokens == kept) & (kept > 0)))


def _trained(sequences: Sequences, masks: list[str], fragments: Pieces) -> NDArray[np.bool_]:
    total = int(fragments.lengths.sum())
    columns = {name: as_numpy(sequences.tokens(name, fragments, total)) for name in masks}
    return is_trained(columns, total)
