"""One schema for many files."""

from __future__ import annotations

from collections.abc import Iterable

import pyarrow as pa

from arrowpack.errors import LEAVE_OUT, InvalidValueError

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_OFFSET_WIDTHS = ({pa.string(), pa.large_string()}, {pa.binary(), pa.large_binary()})


def common_schema(schemas: Iterable[tuple[str, pa.Schema]]) -> pa.Schema:
    """Merge the files' schemas, given by file name. Column order and integer width may differ."""
    (first, merged), *others = schemas
    origin = dict.fromkeys(merged.names, first)  # the file that gave each column its type
    for file, schema in others:
        if schema == merged:
            continue
        for name in sorted(set(schema.names) ^ set(merged.names)):
            has, lacks = (file, first) if name in schema.names else (first, file)
            raise InvalidValueError(
                f"{has} has a column {name!r}, but {lacks} doesn't. Give all files the same "
                "columns.",
                *LEAVE_OUT,
            )
        fields = []
        for field in merged:
            other = schema.field(field.name)
            if (wider := _merged_field(field, other)) is None:
                raise InvalidValueError(
                    f"Column {field.name!r} is {field.type} in {origin[field.name]}, but "
                    f"{other.type} in {file}. Cast one of them.",
                    *LEAVE_OUT,
                )
            if wider.type != field.type:
                origin[field.name] = file
            fields.append(wider)
        merged = pa.schema(fields, merged.metadata)
    return merged


def storable(schema: pa.Schema) -> pa.Schema:
    """Dictionaries of string views, which Polars writes, become strings: Arrow can't join them."""
    fields = [field.with_type(_replaced(field.type, pa.large_string())) for field in schema]
    return pa.schema(fields, schema.metadata)


def cast(column: pa.ChunkedArray, dtype: pa.DataType) -> pa.ChunkedArray:
    """Cast a column. Arrow decodes a dictionary of string views only after its values are cast."""
    step = _replaced(column.type, pa.dictionary(pa.int64(), pa.large_string()))
    if step != column.type:
        column = column.cast(step)
    return column.cast(dtype)


def _replaced(dtype: pa.DataType, replacement: pa.DataType) -> pa.DataType:
    """The type with `replacement` for each dictionary of string views, at any depth."""
    if pa.types.is_dictionary(dtype) and dtype.value_type == pa.string_view():
        return replacement
    if pa.types.is_struct(dtype):
        return pa.struct([field.with_type(_replaced(field.type, replacement)) for field in dtype])
    if type(dtype) in (pa.ListType, pa.LargeListType):
        make = pa.large_list if pa.types.is_large_list(dtype) else pa.list_
        return make(dtype.value_field.with_type(_replaced(dtype.value_type, replacement)))
    return dtype


def _merged_field(a: pa.Field, b: pa.Field) -> pa.Field | None:
    if not _differ_only_in_width(a.type, b.type):
        return None
    return pa.unify_schemas([pa.schema([a]), pa.schema([b])], promote_options="permissive")[0]


def _differ_only_in_width(a: pa.DataType, b: pa.DataType) -> bool:
    """Whether the types can merge with no loss. Arrow would also merge integers and floats."""
    if a == b or pa.types.is_null(a) or pa.types.is_null(b):
        return True
    if pa.types.is_struct(a) and pa.types.is_struct(b) and a.names == b.names:
        return all(_differ_only_in_width(x.type, y.type) for x, y in zip(a, b, strict=True))
    if type(a) in _LISTS and type(b) in _LISTS:
        return _differ_only_in_width(a.value_type, b.value_type)
    return (pa.types.is_integer(a) and pa.types.is_integer(b)) or {a, b} in _OFFSET_WIDTHS
