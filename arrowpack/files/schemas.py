"""One schema for many files."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from arrowpack.columns.index import is_list
from arrowpack.errors import InvalidValueError

_WIDER = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}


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
                "files have with columns=."
            )
        fields = []
        for field in merged:
            other = schema.field(field.name)
            if (wider := _merged_field(field, other)) is None:
                raise InvalidValueError(
                    f"Column {field.name!r} is {field.type} in {origin[field.name]}, but "
                    f"{other.type} in {file}. Cast one of them, or leave it out with columns=."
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
    kind = _merged(a.type, b.type)
    return None if kind is None else a.with_type(kind).with_nullable(a.nullable or b.nullable)


def _merged(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    if a == b or pa.types.is_null(b) or _WIDER.get(b) == a:
        return a
    if pa.types.is_null(a) or _WIDER.get(a) == b:
        return b
    if pa.types.is_integer(a) and pa.types.is_integer(b):
        wider = np.promote_types(str(a), str(b))  # a float where uint64 meets a signed type
        return pa.int64() if wider.kind == "f" else pa.from_numpy_dtype(wider)
    if all(is_list(kind) and "view" not in type(kind).__name__.lower() for kind in (a, b)):
        values = _merged_field(a.value_field, b.value_field)
        if values is None:
            return None
        if pa.types.is_large_list(a) or pa.types.is_large_list(b):
            return pa.large_list(values)
        sizes = {getattr(kind, "list_size", -1) for kind in (a, b)}
        return pa.list_(values, sizes.pop() if len(sizes) == 1 else -1)
    if pa.types.is_struct(a) and pa.types.is_struct(b) and a.names == b.names:
        fields = [_merged_field(*pair) for pair in zip(a, b, strict=True)]
        return None if any(field is None for field in fields) else pa.struct(fields)
    return None
