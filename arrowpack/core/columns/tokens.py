"""Which column holds the tokens, and whether its values can be tokens."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowpack.core.columns.copying.blocks import block_ranges
from arrowpack.core.columns.copying.gather import Runs
from arrowpack.core.columns.index import Column, is_list, is_number, lengths_of
from arrowpack.core.columns.names import INPUT_IDS, LOSS_MASKS, describes_tokens
from arrowpack.errors import Arg, InvalidTypeError, InvalidValueError, NotTokenisedError, RowError
from arrowpack.util.arrays import Ints
from arrowpack.util.in_map import is_in_map

TOKENISE_FIRST = " Tokenise the text first, or use prepare."
"""The advice of a `NotTokenisedError`. A caller that can tokenise replaces it."""
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())


def find_tokens(schema: pa.Schema, lists: Sequence[str]) -> str:
    """Which of `lists` holds the tokens, if none is `input_ids` and the user named none.

    It is the first list of integers. Beside text, another list of numbers is more likely to be an
    embedding or a set of labels, so one is chosen only in a table without text.
    """
    values = {name: schema.field(name).type.value_type for name in lists}
    for name, dtype in values.items():
        if pa.types.is_integer(dtype) and not describes_tokens(name):
            return name
    if not any(_holds_text(field.type) for field in schema):
        for name, dtype in values.items():
            if _holds_numbers(dtype):
                return name
    raise _not_tokenised(schema, lists)


def _innermost(dtype: pa.DataType) -> pa.DataType:
    while is_list(dtype) or isinstance(dtype, pa.DictionaryType | pa.FixedShapeTensorType):
        dtype = dtype.value_type
    return dtype


def _holds_text(dtype: pa.DataType) -> bool:
    dtype = _innermost(dtype)
    if pa.types.is_struct(dtype):
        return any(_holds_text(field.type) for field in dtype)
    return dtype in _TEXT_TYPES


def _holds_numbers(dtype: pa.DataType) -> bool:
    """Lists that are all empty have no type, and count as numbers."""
    dtype = _innermost(dtype)
    return is_number(dtype) or pa.types.is_null(dtype)


def not_a_list(field: pa.Field) -> InvalidTypeError:
    """The error for a column that should hold the tokens."""
    problem = (
        f"Column {field.name!r} must hold a list of tokens in each row, but its type is "
        f"{field.type}."
    )
    another = " If another column holds the tokens, name it with ", Arg("column", ...), "."
    if is_number(field.type):
        return InvalidTypeError(problem, _one_row_advice(), *another)
    return NotTokenisedError(problem, TOKENISE_FIRST, *another)


def _one_row_advice() -> str:
    """The ids of one row look like a column with a number in each row."""
    if is_in_map():
        return " Pass batched=True to map."
    return " If the input is a single sequence, put each column in a list, as in [[1, 2, 3]]."


def _not_tokenised(schema: pa.Schema, lists: Sequence[str]) -> InvalidTypeError:
    found = ", ".join(f"{field.name!r} ({field.type!s:.60})" for field in schema) or "none"
    problem = f"No column is a list of token ids; the columns are: {found}."
    if len(schema) and all(is_number(field.type) for field in schema):
        return InvalidTypeError(problem, _one_row_advice())
    if not lists:
        return NotTokenisedError(problem, TOKENISE_FIRST)
    column = Arg("column", lists[0] if len(lists) == 1 else ...)
    return NotTokenisedError(
        problem, TOKENISE_FIRST, " To pack a list of other values, pass ", column, "."
    )


def refuse_batch_dimension(table: pa.Table, name: str) -> None:
    """Rows such as `[[1, 2, 3]]` would count as one token each.

    One such row may be a single frame of several codebooks, so this looks at all rows together.
    """
    rows = table.column(name)
    if is_list(rows.type.value_type) and lengths_of(name, rows).max(initial=0) == 1:
        raise InvalidValueError(
            f"Each row of column {name!r} holds one list, as in [[1, 2, 3]], so it would count as "
            "one token. That is a batch dimension: tokenise without return_tensors, or replace "
            "each row with row[0]."
        )


def must_be_complete(name: str, dtype: pa.DataType, is_found: bool) -> bool:
    """Whether a token column holds ids or a loss mask. `is_found`: `find_tokens` chose it."""
    if name == INPUT_IDS or name in LOSS_MASKS:
        return _holds_numbers(dtype)
    return is_found and bool(pa.types.is_integer(_innermost(dtype)))


def refuse_missing_values(name: str, column: Column, lengths: Ints) -> None:
    """Raise at the first row with a null or a NaN."""
    gatherer, locations = column
    if not any(map(_may_miss_values, gatherer.chunks)):
        return
    # A chunk may hold values that belong to no row, so read only those of the rows.
    for start, stop in block_ranges(lengths * 8.0):
        counts = lengths[start:stop]
        values = gatherer.gather(Runs(locations[start:stop], counts, int(counts.sum())))
        missing = _missing(values)
        if len(missing):
            named = " If it holds other values than ids, pass ", Arg("column", name), "."
            raise RowError(
                f"Column {name!r} has a null or NaN in",
                start + np.searchsorted(counts.cumsum(), missing.min(), "right"),
                ", where each token needs a number. Fix or remove the row.",
                *(() if name == INPUT_IDS or name in LOSS_MASKS else named),
            )


def _may_miss_values(values: pa.Array) -> bool:
    """A quick test that reads no value."""
    if values.null_count or pa.types.is_floating(values.type):
        return True
    return is_list(values.type) and _may_miss_values(values.values)


def _missing(values: pa.Array) -> Ints:
    """The indices of the values that are null or NaN, or that are lists with such a value."""
    indices = np.flatnonzero(pc.is_null(values, nan_is_null=True))
    if not is_list(values.type):
        return indices
    sizes = np.asarray(pc.list_value_length(values).fill_null(0))
    parents = np.searchsorted(sizes.cumsum(), _missing(values.flatten()), "right")
    return np.concatenate([indices, parents])
