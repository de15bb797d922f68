"""Finding the prefixes that rows have in common, from their tokens.

The rows are sorted into tree order in rounds. A round compares each row of a bucket with one of
them, the pivot, and makes a new bucket for each way of leaving the pivot's path:

    S S R e      leaves at 2, by R   }  one bucket, which the next round compares from token 2 on
    S S R f      leaves at 2, by R   }
    S S Q c d    leaves at 3, by c
    S S Q a b    the pivot

So no token of a row is compared twice, except the one at which the row leaves. Random pivots keep
the number of rounds logarithmic.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from arrowpack.core.columns.copying.blocks import block_ranges
from arrowpack.core.columns.copying.gather import FixedWidth, Runs
from arrowpack.core.columns.copying.kernels import INDEX_BITS, match_runs
from arrowpack.core.columns.digest import combined, digest_rows
from arrowpack.core.columns.index import Column, as_arrow
from arrowpack.core.columns.paths import untrained_value
from arrowpack.core.planning.groups import run_offsets
from arrowpack.core.planning.prefixes import Prefixes
from arrowpack.errors import Arg, InvalidTypeError
from arrowpack.options import MAX_SEQ_LENGTH
from arrowpack.util.arrays import Ints, offsets_of, ranges

_DEPTH_BITS = MAX_SEQ_LENGTH.bit_length()


class _Comparable(NamedTuple):
    """A token column whose values are equal exactly where their bytes are."""

    values: FixedWidth
    locations: Ints

    def match(
        self, rows: Ints, other: _Comparable, others: Ints, starts: Ints, stops: Ints
    ) -> None:
        """Lower each stop to the first token from its start on at which the two rows differ."""
        left = self.values.addresses, self.locations[rows]
        right = other.values.addresses, other.locations[others]
        match_runs(*left, *right, self.values.width, starts, stops)


def find_prefixes(columns: Mapping[str, Column], planned: str, lengths: Ints) -> Prefixes:
    """`columns` are the token columns. All but the loss masks must be equal in a shared prefix."""
    lengths = np.minimum(lengths, MAX_SEQ_LENGTH)  # no pack holds more
    masks = {
        name: value
        for name, column in columns.items()
        if name != planned and (value := untrained_value(name, column.gatherer.dtype)) is not None
    }
    if not masks or not lengths.any():
        return Prefixes.unshared(len(lengths))

    untrained = lengths.copy()
    for name, value in masks.items():
        _find_first_targets(name, columns[name], value, untrained)
    # The token before a target is stored with it, so that no stored token has two targets.
    limits = np.maximum(untrained - 1, 0)

    compared = [_comparable(name, columns[name], lengths) for name in columns if name not in masks]
    order, common = _tree_order(compared, lengths)
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order))
    return Prefixes(ranks, common, limits)


def _find_first_targets(name: str, mask: Column, value: pa.Scalar, stops: Ints) -> None:
    """Lower each row's stop to the first token at which this mask is on."""
    rows = _comparable(name, mask, stops)
    dtype = rows.values.dtype
    zeros = np.zeros_like(stops)
    off = _Comparable(FixedWidth([pa.repeat(value.cast(dtype), stops.max())], dtype), zeros)
    rows.match(np.arange(len(stops)), off, zeros, zeros, stops)


def _tree_order(columns: list[_Comparable], lengths: Ints) -> tuple[Ints, Ints]:
    """The rows in tree order, and what each has in common with the one before."""
    order = np.arange(len(lengths))
    common = np.zeros_like(order)
    random = np.random.default_rng(0)
    firsts, sizes, depths = np.array([[0], [len(order)], [0]])  # of the unsorted buckets
    while len(firsts):
        places = ranges(firsts, sizes)
        rows = order[places]
        pivots = np.repeat(order[firsts + random.integers(sizes)], sizes)
        leaves_at = np.minimum(lengths[rows], lengths[pivots])
        known = np.where(rows == pivots, leaves_at, np.repeat(depths, sizes))
        for column in columns:
            column.match(rows, column, pivots, known, leaves_at)

        goes_on = leaves_at < lengths[rows]
        keys = _keys(
            sizes, leaves_at, goes_on, _tokens_at(columns, rows[goes_on], leaves_at[goes_on])
        )
        by_key = np.argsort(keys)
        order[places] = rows[by_key]
        leaves_at, goes_on = leaves_at[by_key], goes_on[by_key]
        follows = np.ones(len(rows), np.bool_)
        follows[offsets_of(sizes)[:-1]] = False
        common[places[follows]] = leaves_at[:-1][follows[1:]]

        edges = run_offsets(keys[by_key])
        unsorted = np.flatnonzero((np.diff(edges) > 1) & goes_on[edges[:-1]])
        starts = edges[unsorted]
        firsts, sizes, depths = places[starts], edges[unsorted + 1] - starts, leaves_at[starts]
    return order, common


def _tokens_at(columns: list[_Comparable], rows: Ints, places: Ints) -> Ints:
    """A digest of one token of each row, in all columns."""
    digests = [places]
    for values, locations in columns:
        tokens = values.gather(Runs.singles(locations[rows] + places))
        digests.append(digest_rows(pa.table([tokens], [""])))
    return combined(digests)


def _keys(sizes: Ints, leaves_at: Ints, goes_on: Ints, tokens: Ints) -> Ints:
    """Sort by bucket, then by where a row leaves, then by its token there. Ended rows come first.

    The tokens get the bits that are left. If two collide, the next round tells them apart.
    """
    token_bits = 62 - _DEPTH_BITS - len(sizes).bit_length()
    buckets = np.repeat(np.arange(len(sizes)), sizes)
    keys: Ints = (buckets << _DEPTH_BITS | leaves_at) << token_bits + 1
    keys[goes_on] += 1 + (tokens & (1 << token_bits) - 1)
    return keys


def _comparable(name: str, column: Column, lengths: Ints) -> _Comparable:
    """Plain numbers are compared in place. Other values are copied, as bytes or as digests."""
    gatherer, locations = column
    if isinstance(gatherer, FixedWidth) and not gatherer.has_nulls:
        return _Comparable(gatherer, locations)
    is_plain = isinstance(gatherer, FixedWidth) or gatherer.dtype == pa.bool_()
    blocks, new_locations = [], []
    for number, (start, stop) in enumerate(block_ranges(lengths * 8.0)):
        offsets = offsets_of(lengths[start:stop])
        blocks.append(gatherer.gather(Runs(locations[start:stop], np.diff(offsets), offsets[-1])))
        new_locations.append(number << INDEX_BITS | offsets[:-1])
    if not is_plain or any(block.null_count for block in blocks):
        blocks = [_digests(name, block) for block in blocks]
    elif gatherer.dtype == pa.bool_():
        blocks = [block.cast(pa.int8()) for block in blocks]
    return _Comparable(FixedWidth(blocks, blocks[0].type), np.concatenate(new_locations))


def _digests(name: str, values: pa.Array) -> pa.Array:
    try:
        return as_arrow(digest_rows(pa.table([values], [name])))
    except pa.ArrowNotImplementedError:
        raise InvalidTypeError(
            Arg("share_prefixes"),
            f" can't compare the values of column {name!r}, of {values.type}. Remove the column, "
            "or cast it to numbers or strings.",
        ) from None
