"""Pad values, and the runs that put them between and after the pieces of a pack.

Padding is copied like any other run, from one more chunk that holds nothing but the pad value.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from arrowpack.core.columns.index import is_number
from arrowpack.errors import Arg, InvalidValueError, Placeholder, suggest
from arrowpack.options import IGNORE_INDEX, Options
from arrowpack.util.arrays import Ints, offsets_of


def pad_values(
    schema: pa.Schema, tokens: Sequence[str], planned: Sequence[str], options: Options
) -> dict[str, pa.Array]:
    """The pad value of each token column, as an array of one. Empty if nothing is padded."""
    given = dict(options.pad_values)
    for name in given:
        if name not in tokens and name not in dict(options.budgets):
            raise InvalidValueError(
                Arg("pad_values"),
                f" names {name!r}, which isn't a token column. {suggest(name, tokens)}",
            )
    if not options.pads:
        return {}
    for column in planned:
        if column not in given and (column != "labels" or column == planned[0]):
            raise InvalidValueError(
                "Padding needs the id of the pad token. Pass ",
                Arg("pad_values", {**given, column: Placeholder("ID")}),
                ".",
            )
    values = {}
    for name in tokens:
        field = schema.field(name).type.value_field
        default = IGNORE_INDEX if name == "labels" else 0
        value = given.get(name, default if _holds_numbers(field.type) else None)
        try:
            values[name] = _one(value, field.type)
            if value is None and not field.nullable:
                raise ValueError("it can't hold nulls")
        except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
            raise InvalidValueError(
                f"Column {name!r}, of {field.type}, can't be padded with {value!r}: {error}. "
                "Pass a value that fits, as ",
                Arg("pad_values", {**given, name: Placeholder("VALUE")}),
                ".",
            ) from None
    return values


def _holds_numbers(dtype: pa.DataType) -> bool:
    if pa.types.is_fixed_size_list(dtype):
        return _holds_numbers(dtype.value_type)
    return is_number(dtype)


def _one(value: Any, dtype: pa.DataType) -> pa.Array:
    if value is None or pa.types.is_null(dtype):
        return pa.nulls(1, dtype)
    if not isinstance(value, int | float) or not _holds_numbers(dtype):
        return pa.array([value], dtype)
    if pa.types.is_fixed_size_list(dtype):  # one number fills a whole vector
        return pa.array([_one(value, dtype.value_type).to_pylist() * dtype.list_size], dtype)
    return pa.array([value]).cast(dtype)


def pad_chunk(value: pa.Array, options: Options) -> pa.Array:
    """As many copies as the longest run of padding."""
    return pa.repeat(value[0], options.seq_length if options.pad else options.align)


def pads_after(lengths: Ints, offsets: Ints, options: Options) -> Ints:
    """The padding that follows each piece. `offsets` are those of the packs among the pieces."""
    aligned = options.aligned(lengths)
    pads = aligned - lengths
    if options.pad:
        pads[offsets[1:] - 1] += options.seq_length - np.diff(offsets_of(aligned)[offsets])
    assert pads.min() >= 0, "a pack is over its capacity"  # a kernel would write out of bounds
    return pads


def interleaved(per_fragment: Ints, per_piece: Ints | int, pieces: int) -> Ints:
    """For each piece: the values of its fragments, then the value of its padding."""
    joined = np.empty((pieces, len(per_fragment) // pieces + 1), np.int64)
    joined[:, :-1], joined[:, -1] = per_fragment.reshape(pieces, -1), per_piece
    return joined.ravel()
