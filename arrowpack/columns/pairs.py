"""Ways in which packing can spoil preference pairs."""

import numpy as np

from arrowpack.columns.digest import digest_rows
from arrowpack.columns.sequences import Sequences
from arrowpack.notes import EQUAL_PAIRS, UNGROUPED_PAIRS
from arrowpack.planning.pieces import Pieces


def has_pairs(sequences: Sequences) -> bool:
    """Whether it has the columns that `tokenize` adds to pairs."""
    return {"pair", "chosen"} <= {*sequences.roles.carried}


def pair_notes(sequences: Sequences, pieces: Pieces) -> dict[str, int]:
    if sequences.groups is None:
        return (
            {UNGROUPED_PAIRS: len(pieces.rows)} if has_pairs(sequences) and len(pieces.rows) else {}
        )
    rows, lengths = pieces.rows, pieces.lengths
    is_cut, groups = lengths < sequences.lengths[rows], sequences.groups.ids[rows]
    firsts = np.flatnonzero(
        (groups[:-1] == groups[1:]) & (lengths[:-1] == lengths[1:]) & (is_cut[:-1] | is_cut[1:])
    )
    count, column = 0, [sequences.roles.column]
    for batch in sequences.in_batches(pieces.take(firsts)) if len(firsts) else ():
        sides = (sequences.extract(pieces.take(firsts[batch] + side)) for side in (0, 1))
        count += int(np.equal(*(digest_rows(side.select(column)) for side in sides)).sum())
    return {EQUAL_PAIRS: count} if count else {}
