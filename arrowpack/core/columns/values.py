"""Arrow columns as the Python values that were written."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import pyarrow as pa

from arrowpack.core.columns.index import is_list
from arrowpack.errors import RowError
from arrowpack.util.long_text import LONG, LongText, decoded_chunks


def python_values(name: str, column: pa.Array | pa.ChunkedArray) -> list[Any]:
    """A struct gives every row the keys of all rows, so its nulls are dropped, at every depth.

    Values of the JSON type are parsed, and keep their nulls. A long string becomes a `LongText`.
    """
    try:
        values = _as_python(column)
    except UnicodeDecodeError:
        row = next(row for row, value in enumerate(column) if not _is_utf8(value))
        raise RowError(
            f"Column {name!r} isn't UTF-8 in", row, ". Fix that row, or save the file as UTF-8."
        ) from None
    convert = _converter(column.type)
    for row, value in enumerate(values if convert else ()):
        try:
            values[row] = _unless_null(convert, value)
        except (ValueError, RecursionError) as error:
            raise RowError(f"Column {name!r} has invalid JSON in", row, f": {error}.") from None
    return values


def _as_python(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    is_text = column.type in (pa.string(), pa.large_string())
    if not is_text or column.nbytes <= LONG:
        return list(column.to_pylist())
    if len(column) > 1:
        half = len(column) // 2
        return _as_python(column[:half]) + _as_python(column[half:])
    data = column[0].as_buffer()
    return [LongText(lambda: decoded_chunks(pa.BufferReader(data), "utf-8", "")).checked()]


def records_of(columns: Mapping[str, Sequence[Any]], rows: int) -> list[dict[str, Any]]:
    """One dict per row."""
    if not columns:
        return [{}] * rows
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def root_of(name: str, columns: Collection[str]) -> str:
    """The column that holds a field such as `metadata.url`. A column of that whole name wins."""
    root = name.partition(".")[0]
    return root if name not in columns and root in columns else name


def with_nested(table: pa.Table, names: Sequence[str]) -> pa.Table:
    """Add a column for each of `names` that is a field of a struct."""
    import pyarrow.compute as pc

    for name in names:
        if (root := root_of(name, table.column_names)) != name:
            with suppress(pa.ArrowException):  # the caller reports a missing column
                table = table.append_column(name, pc.struct_field(table[root], name.split(".")[1:]))
    return table


def with_nested_fields(schema: pa.Schema, names: Sequence[str]) -> pa.Schema:
    """The schema that `with_nested` gives."""
    if not any(root_of(name, schema.names) != name for name in names):
        return schema
    return with_nested(pa.Table.from_batches([], schema), names).schema


def with_null_rows(table: pa.Table, errors: Sequence[RowError]) -> pa.Table:
    """The table with a row of nulls in the place of each bad row."""
    if not errors or not table.num_columns:
        return table
    null = pa.Table.from_arrays(
        [pa.nulls(1, field.type) for field in table.schema], schema=table.schema
    )
    edges = pairwise([-1, *(error.row for error in errors), len(table)])
    parts = [part for before, stop in edges for part in (null, table[before + 1 : stop])]
    return pa.concat_tables(parts[1:])


def _is_utf8(value: pa.Scalar) -> bool:
    try:
        value.as_py()
    except UnicodeDecodeError:
        return False
    return True


Convert = Callable[[Any], Any] | None


def _unless_null(convert: Convert, value: Any) -> Any:
    return value if convert is None or value is None else convert(value)


def _converter(dtype: pa.DataType) -> Convert:
    """None where `to_pylist` already gives the value."""
    if isinstance(dtype, pa.BaseExtensionType):
        return json.loads if dtype.extension_name == "arrow.json" else None
    if pa.types.is_struct(dtype):
        fields = {field.name: _converter(field.type) for field in dtype}
        return lambda struct: {
            key: _unless_null(fields[key], value)
            for key, value in struct.items()
            if value is not None
        }
    if pa.types.is_map(dtype):
        inner = _converter(dtype.item_type)
        return lambda pairs: {key: _unless_null(inner, value) for key, value in pairs}
    if is_list(dtype) and (inner := _converter(dtype.value_type)):
        return lambda items: [_unless_null(inner, item) for item in items]
    return None
