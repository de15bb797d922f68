"""Which tokens are trained, how many, and which pieces have none."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrowpack.core.columns.copying.blocks import block_ranges
from arrowpack.core.columns.index import as_numpy, is_number
from arrowpack.core.columns.names import LOSS_MASKS
from arrowpack.core.columns.sequences import Sequences
from arrowpack.core.planning.pieces import Pieces
from arrowpack.util.arrays import Ints, offsets_of
from arrowpack.util.threads import map_in_order

_BYTES_PER_TOKEN = 128.0  # overstated, which keeps a block small enough for the CPU cache


def is_trained(masks: Mapping[str, NDArray[Any]], count: int) -> NDArray[np.bool_]:
    """For each of `count` tokens, whether none of these loss masks excludes it."""
    trained = np.ones(count, np.bool_)
    for name, values in masks.items():
        trained &= values != LOSS_MASKS[name]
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
        for name in sequences.roles.tokens
        if name in LOSS_MASKS and is_number(sequences.columns[name].gatherer.dtype)
    ]


def untrained_pieces(sequences: Sequences, pieces: Pieces) -> Ints:
    """The indices of those in which no token is trained."""
    sequences, pieces = _targets(sequences, pieces)
    if not _masks(sequences):
        return np.empty(0, np.int64)
    # Nothing predicts the token after a cut.
    follows_cut = (pieces.starts > 0) & (sequences.options.overflow == "split")
    return np.flatnonzero(~_has_trained_token(sequences, pieces, follows_cut))


def has_target(sequences: Sequences, pieces: Pieces) -> NDArray[np.bool_]:
    """Whether each piece gives a causal model a loss: it has a trained token after its first."""
    if not _masks(sequences):
        return pieces.lengths > 1
    return _has_trained_token(sequences, pieces, pieces.lengths > 0)


def _has_trained_token(
    sequences: Sequences, pieces: Pieces, skips_first: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    masks = _masks(sequences)
    fragments = sequences.fragments(pieces)
    if skips_first.any():
        skipped = np.zeros_like(fragments.lengths)
        skipped[:: len(skipped) // len(skips_first)] = skips_first
        skipped = np.minimum(skipped, fragments.lengths)
        fragments = Pieces(fragments.rows, fragments.starts + skipped, fragments.lengths - skipped)
    has_token = np.zeros(len(fragments.rows), np.bool_)
    unknown = np.flatnonzero(fragments.lengths)

    # Answers come last, so checking the last token is enough for most sequences.
    rows, starts, lengths, _ = (
        fragments if len(unknown) == len(has_token) else fragments.take(unknown)
    )
    found = _trained(sequences, masks, Pieces(rows, starts + lengths - 1, np.ones_like(lengths)))
    has_token[unknown], unknown = found, unknown[~found]
    for start, stop in block_ranges(fragments.lengths[unknown] * 8.0) if len(unknown) else ():
        part = fragments.take(unknown[start:stop])
        trained, firsts = _trained(sequences, masks, part), offsets_of(part.lengths)[:-1]
        has_token[unknown[start:stop]] = np.logical_or.reduceat(trained, firsts)
    if len(has_token) > len(pieces.rows):
        has_token = has_token[::2] | has_token[1::2]
    return has_token


def _trained(sequences: Sequences, masks: list[str], fragments: Pieces) -> NDArray[np.bool_]:
    total = int(fragments.lengths.sum())
    columns = {name: as_numpy(sequences.tokens(name, fragments, total)) for name in masks}
    return is_trained(columns, total)
