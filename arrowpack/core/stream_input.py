"""What `pack_stream` takes, as tables of one schema."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import pyarrow as pa

from arrowpack.errors import InvalidTypeError, InvalidValueError

_BATCH_METHODS = ("to_batches", "iter_batches", "collect_batches", "to_arrow_reader")
"""Of pyarrow's datasets, its Parquet files, Polars' lazy frames, and DuckDB's connections."""


class ArrowStream(Protocol):
    """An object with the Arrow stream protocol: a table, a data frame, or a query's result."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


def tables_of(given: Any) -> Iterator[pa.Table]:
    """A wrong type is refused at once. No row is read until the first table is asked for."""
    if _is_arrow(given):
        return _with_one_schema([given])
    is_iterable = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    if not is_iterable or _is_hugging_face(given):
        raise _wrong_type(given)
    return _with_one_schema(given)


def _with_one_schema(items: Iterable[Any]) -> Iterator[pa.Table]:
    schema = None
    row = 0
    for item in items:
        for batch in _batches_in(item):
            if schema is None:
                schema = batch.schema
            elif batch.schema != schema:
                raise InvalidValueError(
                    f"The batch that starts at row {row} has the columns {_columns(batch.schema)}, "
                    f"but the first has {_columns(schema)}. Cast all batches to one schema."
                )
            row += len(batch)
            yield batch if isinstance(batch, pa.Table) else pa.Table.from_batches([batch])


def _batches_in(item: Any) -> Any:
    """An iterable of tables or record batches."""
    if not _is_arrow(item):
        raise _wrong_type(item)
    if isinstance(item, pa.Table | pa.RecordBatch):
        return [item]
    if isinstance(item, pa.RecordBatchReader):  # the protocol would change its exceptions' types
        return item
    if _library(item) == "pandas" and hasattr(item, "columns"):
        return [pa.Table.from_pandas(item, preserve_index=False)]  # its stream has the index too
    try:
        return pa.RecordBatchReader.from_stream(item)
    except pa.ArrowInvalid as error:
        if "non-struct" not in str(error):
            raise
        raise InvalidTypeError(
            f"pack_stream takes named columns, but this {type(item).__name__} is a single column. "
            "Give it a name, as in pyarrow.table({'input_ids': column})."
        ) from None


def _is_arrow(value: Any) -> bool:
    return isinstance(value, pa.RecordBatch) or hasattr(type(value), "__arrow_c_stream__")


def _library(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _is_hugging_face(value: Any) -> bool:
    return _library(value) == "datasets" and hasattr(value, "map")


def _wrong_type(value: Any) -> InvalidTypeError:
    return InvalidTypeError(
        "pack_stream takes record batches, tables, data frames, or an object with the Arrow stream "
        f"protocol, not {type(value).__name__}.{_remedy(value)}"
    )


def _remedy(value: Any) -> str:
    if isinstance(value, str | os.PathLike):
        return " For files, use arrowpack.pack_files."
    if _is_hugging_face(value):
        return " Use arrowpack.pack_dataset."
    if isinstance(value, Mapping):
        return (
            " Convert a dict of columns with pyarrow.table, or a list of rows with "
            "pyarrow.Table.from_pylist."
        )
    for method in _BATCH_METHODS:
        if hasattr(type(value), method):
            return f" Pass the result of its {method}()."
    return ""


def _columns(schema: pa.Schema) -> str:
    return ", ".join(f"{field.name!r} ({field.type})" for field in schema)
