"""The columns that `budgets` names: second token streams, and counts."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from arrowpack.core.columns.index import is_list, lengths_of
from arrowpack.core.planning.budgets import Budgets
from arrowpack.errors import Arg, InvalidTypeError, InvalidValueError, RowError
from arrowpack.options import INT32_MAX, Options
from arrowpack.util.arrays import Ints


def streams_of(schema: pa.Schema, options: Options) -> tuple[str, ...]:
    """The token streams, in the order of the schema. It checks the other budgets' types too."""
    capacities, streams = dict(options.budgets), []
    for field in (field for field in schema if field.name in capacities):
        name, capacity, dtype = field.name, capacities[field.name], field.type
        if name == (options.column or "input_ids"):
            raise InvalidValueError(
                *(Arg("budgets"), f" names {name!r}, whose capacity is ", Arg("seq_length"), ".")
            )
        if is_list(dtype) and name not in options.carry:
            streams.append(name)
            if capacity // options.align * options.align < max(options.keep_last, 1):
                option = "align" if capacity < options.align else "keep_last"
                too_large = Arg(option, getattr(options, option))
                raise InvalidValueError(
                    too_large, " doesn't fit ", Arg("budgets", {name: capacity}), "."
                )
        elif not (is_list(dtype) or pa.types.is_integer(dtype) or pa.types.is_null(dtype)):
            raise InvalidTypeError(
                Arg("budgets"),
                f" needs a column of lists or of integers, but {name!r} is {dtype}. Add a column "
                "with the size of each row.",
            )
    return tuple(streams)


def measure_budgets(table: pa.Table, streams: Sequence[str], options: Options) -> Budgets | None:
    if not options.budgets:
        return None
    names = list(dict(options.budgets))
    sizes = np.column_stack([_sizes(name, table.column(name)) for name in names])
    return Budgets(sizes, tuple(name not in streams for name in names))


def _sizes(name: str, column: pa.ChunkedArray) -> Ints:
    """A null counts as 0."""
    if is_list(column.type):
        return lengths_of(name, column)
    counts = np.asarray(column.cast(pa.float64(), safe=False).fill_null(0))
    if (wrong := (counts < 0) | (counts > INT32_MAX)).any():
        row = int(wrong.argmax())
        after = f". A budget counts from 0 to {INT32_MAX:,}."
        raise RowError(f"Column {name!r} is {column[row].as_py()} in", row, after)
    return counts.astype(np.int64)
