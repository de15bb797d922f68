"""Finding sequences that are packed but hold nothing to learn from."""

import numpy as np
from numpy.typing import NDArray

from arrowpack.columns.blocks import spans_of
from arrowpack.columns.index import is_number, unwrap
from arrowpack.columns.padding import IGNORE_INDEX
from arrowpack.columns.sequences import Sequences
from arrowpack.jit import offsets_of
from arrowpack.planning.pieces import Pieces

IGNORED = {"labels": IGNORE_INDEX, "completion_mask": 0, "assistant_masks": 0}
"""The columns that take tokens out of the loss, and the value by which each does."""


def count_untrained(sequences: Sequences, pieces: Pieces) -> int:
    """The number of sequences among `pieces` in which no kept token is trained."""
    masks = [
        name
        for name in IGNORED
        if name in sequences.roles.tokens and is_number(sequences.columns[name].source.kind)
    ]
    if not masks:
        return 0
    spans = sequences.spans(pieces)
    if spans is not pieces:
        spans = spans.take(np.flatnonzero(spans.lengths))

    # Answers come last, so the last token settles nearly every sequence.
    lasts = Pieces(spans.rows, spans.starts + spans.lengths - 1, np.ones_like(spans.lengths))
    doubtful = spans.take(np.flatnonzero(~_trained(sequences, masks, lasts)))
    if not len(doubtful.rows):
        return 0
    untrained_tokens = np.zeros(len(sequences.lengths), np.int64)
    for start, stop in spans_of(doubtful.lengths * 8.0):
        part = doubtful.take(slice(start, stop))
        trained = _trained(sequences, masks, part)
        any_trained = np.logical_or.reduceat(trained, offsets_of(part.lengths)[:-1])
        np.add.at(untrained_tokens, part.rows, part.lengths * ~any_trained)
    kept = np.bincount(spans.rows, spans.lengths, len(untrained_tokens))
    return int(np.count_nonzero((untrained_tokens == kept) & (kept > 0)))


def _trained(sequences: Sequences, masks: list[str], spans: Pieces) -> NDArray[np.bool_]:
    total = int(spans.lengths.sum())
    trained = np.ones(total, np.bool_)
    for name in masks:
        trained &= unwrap(sequences.tokens(name, spans, total)) != IGNORED[name]
    return trained
