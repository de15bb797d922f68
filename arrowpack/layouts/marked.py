"""Marked streams: flat arrays of tokens in which markers delimit the sequences."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from arrowpack.core.columns.index import lengths_of
from arrowpack.core.planning.items import Items, SortedItems
from arrowpack.core.planning.strategies.first_fit import first_fit
from arrowpack.errors import InvalidTypeError, InvalidValueError, warn
from arrowpack.layouts.padded import padded_array
from arrowpack.layouts.ragged import Ragged, as_lists, copy_runs
from arrowpack.options import MAX_SEQ_LENGTH
from arrowpack.util.arrays import Ints, integers, offsets_of
from arrowpack.util.checks import integer


def split_marked(tokens: ArrayLike, start: int | None, end: int) -> pa.Array:
    """Split a stream of tokens into sequences, each from a `start` to the next `end`.

    Tokens outside such a pair are left out, with a warning. So is a sequence that is interrupted by
    a new `start`, or by the end of the stream.

    >>> split_marked([5, 6, 1, 7, 1], None, 1).to_pylist()
    [[5, 6, 1], [7, 1]]

    Args:
        tokens: The stream, as one flat array.
        start: The id that starts a sequence. With `None`, every `end` closes a sequence.
        end: The id that ends a sequence.

    Returns:
        An Arrow list array. The sequences include their markers.
    """
    stream = integers("tokens", tokens)
    starts, lengths = _find(stream, start, end)
    _warn_of_skipped_tokens(stream, lengths)
    return Ragged(copy_runs([stream], starts, lengths), lengths).to_arrow()


def sort_by_length(sequences: Any, descending: bool = True) -> pa.Array:
    """Sort sequences by length. Sequences of equal length keep their order.

    >>> sort_by_length([[1], [2, 3], [4]]).to_pylist()
    [[2, 3], [1], [4]]

    Args:
        sequences: Sequences in any form that `pad` takes.
        descending: Put the longest first.

    Returns:
        An Arrow list array.
    """
    lists = as_lists(sequences)
    return lists.take(_by_length(lengths_of("sequences", lists), descending)).combine_chunks()


def pack_marked(
    tokens: ArrayLike,
    seq_length: int,
    start: int | None,
    end: int,
    *,
    pad_value: int | None = None,
    descending: bool = True,
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Split a stream of tokens at its markers, and pack the sequences into a padded array.

    The sequences are sorted by length. Each goes into the first pack that has room.

    >>> pack_marked([0, 5, 1, 0, 3, 1], 4, start=0, end=1)[0]
    array([[0, 5, 1, 6], [0, 3, 1, 6]])

    Args:
        tokens: The stream, as one flat array.
        seq_length: The width of the array.
        start: The id that starts a sequence. With `None`, every `end` closes a sequence.
        end: The id that ends a sequence.
        pad_value: The id that fills the packs. By default, the largest kept token plus one.
        descending: Place the longest sequence first.

    Returns:
        A `(packs, seq_length)` array, and its mask. The mask is true on tokens, whatever their
        value, and false on padding.
    """
    stream = integers("tokens", tokens)
    capacity = integer("seq_length", seq_length, 1, MAX_SEQ_LENGTH)
    starts, lengths = _find(stream, start, end)
    if not len(lengths):
        found = f"none among {len(stream):,} tokens" if len(stream) else "an empty stream"
        raise InvalidValueError(
            f"Expected a complete sequence that ends in {end}, but found {found}."
        )
    if lengths.max() > capacity:
        raise InvalidValueError(
            f"Expected sequences of at most seq_length={capacity} tokens, but the one at token "
            f"{starts[lengths.argmax()]} has {lengths.max()}."
        )

    order = _by_length(lengths, descending)
    firsts = np.flatnonzero(np.diff(lengths[order], prepend=0))
    by_size = SortedItems(order, lengths[order[firsts]], np.diff(firsts, append=len(order)))
    order, offsets, *_ = first_fit(Items(lengths, capacity, capacity), by_size)
    kept = copy_runs([stream], starts[order], lengths[order])
    fills = np.diff(offsets_of(lengths[order])[offsets])

    if pad_value is None:
        pad_value = int(kept.max()) + 1
        if pad_value > np.iinfo(stream.dtype).max:
            raise InvalidValueError(
                f"The largest token is {pad_value - 1}, and {stream.dtype} can't hold one more to "
                "pad with. Pass pad_value."
            )
    packs = padded_array(Ragged(kept, fills), pad_value, capacity)
    _warn_of_skipped_tokens(stream, lengths)
    return packs, np.arange(capacity, dtype=np.int32) < fills.astype(np.int32)[:, None]


def efficiency(mask: ArrayLike) -> float:
    """Return the share of a mask that is true. An empty mask wastes nothing, and gives 1.

    >>> efficiency([[True, True], [True, False]])
    0.75

    Args:
        mask: An array that is true on tokens and false on padding.
    """
    array = np.asarray(mask)
    if array.dtype.kind in "iuf":
        ones = array == 1
        if np.count_nonzero(ones) + np.count_nonzero(array == 0) == array.size:
            array = ones
    if array.dtype != np.bool_:
        raise InvalidTypeError(
            f"Expected a mask of booleans or of 0 and 1, but found {array.dtype}."
        )
    return int(np.count_nonzero(array)) / array.size if array.size else 1.0


def _find(stream: NDArray[Any], start: int | None, end: int) -> tuple[Ints, Ints]:
    """Where each sequence starts, and its length."""
    dtype = np.iinfo(stream.dtype)
    end = integer("end", end, dtype.min, dtype.max)
    if start is None:
        edges = np.append(0, np.flatnonzero(stream == end) + 1)
        return edges[:-1], np.diff(edges)
    if integer("start", start, dtype.min, dtype.max) == end:
        raise InvalidValueError(
            f"Expected two different markers, but start and end are both {end}. If one token "
            "separates the sequences, pass start=None."
        )
    markers = np.flatnonzero((stream == start) | (stream == end))
    closes = stream[markers] == end
    pairs = np.flatnonzero(~closes[:-1] & closes[1:])
    return markers[pairs], markers[pairs + 1] - markers[pairs] + 1


def _by_length(lengths: Ints, descending: bool) -> Ints:
    keys = lengths.max(initial=0) - lengths if descending else lengths
    # NumPy sorts keys of up to 16 bits by radix.
    return np.argsort(keys.astype(np.min_scalar_type(keys.max(initial=0))), kind="stable")


def _warn_of_skipped_tokens(stream: NDArray[Any], lengths: Ints) -> None:
    if left_out := len(stream) - int(lengths.sum()):
        warn(f"Left out {left_out:,} of {len(stream):,} tokens, which are in no complete sequence.")
