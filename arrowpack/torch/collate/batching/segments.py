"""Finding the sequences and the padding of a packed row, from whichever columns it has."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from arrowpack.core.columns.schema import POSITION_IDS, SEGMENT_IDS, SEQ_LENGTHS
from arrowpack.core.columns.segments import Segments, decode_segments
from arrowpack.errors import InvalidTypeError, InvalidValueError
from arrowpack.util.arrays import Ints

Row = Mapping[str, Any]
BOUNDARY_COLUMNS = SEQ_LENGTHS, POSITION_IDS, SEGMENT_IDS
"""Each of these tells where the sequences of a pack start."""


def is_packed(row: Row) -> bool:
    """Whether the row is a pack. Any other row is one sequence."""
    return any(name in row for name in BOUNDARY_COLUMNS)


def integers_of(row: Row, name: str, count: int | None = None) -> Ints:
    """A column of a row, from a list, an array or a tensor. It may share their memory."""
    values = row[name]
    try:
        if isinstance(values, list):  # a few times faster than NumPy's own conversion
            array = np.frombuffer(struct.pack(f"{len(values)}q", *values), np.int64)
        else:
            array = np.asarray(values.cpu() if hasattr(values, "cpu") else values, np.int64)
    except (struct.error, TypeError, ValueError) as error:
        raise InvalidTypeError(
            f"Column {name!r} must hold integers, one per token: {error}."
        ) from None
    if array.ndim != 1 or count not in (None, len(array)):
        raise InvalidValueError(
            f"Column {name!r} of a row has the shape {array.shape}. Expected a flat list, with a "
            "value for each token."
        )
    return array


def segments_of(row: Row, width: int) -> Segments:
    """A row's sequences and padding, from lengths and segment ids, never from token values."""
    if not is_packed(row):
        return _single_sequence(row, width)
    for name in (POSITION_IDS, SEGMENT_IDS):
        if hasattr(row.get(name), "__len__") and len(row[name]) > width:
            raise InvalidValueError(
                f"A row has {width} tokens, but {len(row[name])} values in {name!r}. If the "
                "trainer truncates rows, set its max_length=None."
            )
    pieces = integers_of(row, SEQ_LENGTHS) if SEQ_LENGTHS in row else None
    if pieces is not None:
        pieces = pieces[pieces != 0]  # such a piece has tokens only in another stream
    if pieces is not None and pieces.sum() == width and pieces.min(initial=1) > 0:
        return Segments.of(pieces)

    if SEGMENT_IDS in row and (pieces is not None or POSITION_IDS not in row):
        found = decode_segments(integers_of(row, SEGMENT_IDS, width), np.array([0, width]))
        if pieces is None or np.array_equal(pieces, found.lengths[~found.is_padding]):
            return found
    elif POSITION_IDS in row and width:
        # Padding has position 0, so each pad token is a segment. Like a sequence of one token, it
        # has no target.
        positions = integers_of(row, POSITION_IDS, width)
        begins = np.diff(positions, prepend=positions[0]) != 1
        if positions[0] == 1:  # where counting starts at 1, the step up from padding is a boundary
            begins |= positions == 1
        starts = np.flatnonzero(begins)
        lengths = np.diff(starts, append=width)
        # Positions that a user made may continue across a boundary.
        if pieces is None or np.array_equal(pieces[pieces > 1], lengths[lengths > 1]):
            return Segments(lengths, lengths == 1)

    if pieces is None:  # the row is empty
        return Segments.of(np.empty(0, np.int64))
    raise InvalidValueError(
        f"{SEQ_LENGTHS!r} counts {pieces.sum()} tokens, but the row has {width}, and no column "
        "accounts for the rest. If the packs are padded, set remove_unused_columns=False so that "
        f"{SEGMENT_IDS!r} gets here. If the trainer truncates rows, set its max_length=None."
    )


def _single_sequence(row: Row, width: int) -> Segments:
    """The segments of a row that isn't packed. A tokenizer may have padded it on either side."""
    if "attention_mask" in row:
        mask = integers_of(row, "attention_mask", width)
    else:
        mask = np.ones(width, np.int64)
    found = decode_segments(mask, np.array([0, width]))
    if np.count_nonzero(~found.is_padding) > 1:
        raise InvalidValueError(
            "A row that isn't packed must be one sequence, but its 'attention_mask' marks several "
            "parts. Give each sequence a row of its own."
        )
    return found
