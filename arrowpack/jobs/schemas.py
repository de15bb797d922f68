"""One schema for many files."""

from __future__ import annotations

from collections.abc import Iterable

import pyarrow as pa

from arrowpack.errors import Arg, InvalidValueError

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_OFFSET_WIDTHS = ({pa.string(), pa.large_string()}, {pa.binary(), pa.large_binary()})


def common_schema(schemas: Iterable[tuple[str, pa.Schema]]) -> pa.Schema:
    """From each file's name and schema. Columns may differ in order and in integer width."""
    (first, merged), *others = schemas
    origin = dict.fromkeys(merged.names, first)  # the file that gave each column its type
    for file, schema in others:
        if schema == merged:
            continue
        for name in sorted(set(schema.names) ^ set(merged.names)):
            has, lacks = (file, first) if name in schema.names else (first, file)
            raise InvalidValueError(
                f"{has} has a column {name!r}, but {lacks} doesn't. Name the columns that all "
                "files have with ",
                Arg("columns", ...),
                ".",
            )
        fields = []
        for field in merged:
            other = schema.field(field.name)
            if (wider := _merged_field(field, other)) is None:
                raise InvalidValueError(
                    f"Column {field.name!r} is {field.type} in {origin[field.name]}, but "
                    f"{other.type} in {file}. Cast one of them, or leave it out with ",
                    Arg("columns", ...),
                    ".",
                )
            if wider.type != field.type:
                origin[field.name] = file
            fields.append(wider)
        merged = pa.schema(fields, merged.metadata)
    return merged


def with_integer_ids(schema: pa.Schema) -> pa.Schema:
    """For JSON, which has no types: `7.0` and `"7"` among the `input_ids` are the id 7."""
    at = schema.get_field_index("input_ids")
    if at < 0 or schema.types[at] not in (pa.list_(pa.float64()), pa.list_(pa.string())):
        return schema
    return schema.set(at, schema.field(at).with_type(pa.list_(pa.int64())))


def _merged_field(a: pa.Field, b: pa.Field) -> pa.Field | None:
    if not _differ_only_in_width(a.type, b.type):
        return None
    return pa.unify_schemas([pa.schema([a]), pa.schema([b])], promote_options="permissive")[0]


def _differ_only_in_width(a: pa.DataType, b: pa.DataType) -> bool:
    """Arrow would also promote where that changes values, such as integers to floats."""
    if a == b or pa.types.is_null(a) or pa.types.is_null(b):
        return True
    if pa.types.is_struct(a) and pa.types.is_struct(b) and a.names == b.names:
        return all(_differ_only_in_width(x.type, y.type) for x, y in zip(a, b, strict=True))
    if type(a) in _LISTS and type(b) in _LISTS:
        return _differ_only_in_width(a.value_type, b.value_type)
    return (pa.types.is_integer(a) and pa.types.is_integer(b)) or {a, b} in _OFFSET_WIDTHS
