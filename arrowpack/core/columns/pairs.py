"""Counting the preference pairs that truncation has spoiled."""

import numpy as np

from arrowpack.core.columns.digest import digest_rows
from arrowpack.core.columns.sequences import Sequences
from arrowpack.core.planning.pieces import Pieces


def count_equal_pairs(sequences: Sequences, pieces: Pieces) -> int:
    """The neighbours in a group that are equal only because they were cut."""
    if sequences.groups is None:
        return 0
    rows, lengths = pieces.rows, pieces.lengths
    is_cut = lengths < sequences.lengths[rows]
    groups = sequences.groups.ids[rows]
    firsts = np.flatnonzero(
        (groups[:-1] == groups[1:]) & (lengths[:-1] == lengths[1:]) & (is_cut[:-1] | is_cut[1:])
    )
    if not len(firsts):
        return 0
    count = 0
    column = [sequences.roles.column]
    for batch in sequences.in_batches(pieces.take(firsts)):
        sides = (sequences.extract(pieces.take(firsts[batch] + side)) for side in (0, 1))
        count += int(np.equal(*(digest_rows(side.select(column)) for side in sides)).sum())
    return count
