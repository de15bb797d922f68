"""Converting a batch of rows to an Arrow table and back.

Depending on its format, `datasets` passes a table, a lazy batch, a data frame, or a dict of lists,
of NumPy arrays or of tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from arrowpack.core.columns.index import is_list, list_array
from arrowpack.errors import InvalidTypeError, InvalidValueError
from arrowpack.util.arrays import offsets_of

UNCONVERTIBLE = (pa.ArrowException, ValueError, TypeError, OverflowError)


def through_arrow(
    batch: Any, transform: Callable[[pa.Table], pa.Table], carry: Collection[str] = ()
) -> Any:
    """Apply `transform` to any batch. A plain dict gives a dict; all else gives a table."""
    if isinstance(batch, pa.Table):
        return transform(batch)
    if isinstance(batch, Mapping):
        if hasattr(batch, "pa_table"):
            return transform(_from_lazy(batch))
        return _through_dict(batch, transform, carry)
    if is_list_of_rows(batch):
        columns = columns_of(batch)
        return transform(_table({name: _column(name, values) for name, values in columns.items()}))
    if type(batch).__module__.partition(".")[0] == "pandas" and hasattr(batch, "columns"):
        return transform(pa.Table.from_pandas(batch, preserve_index=False))
    if hasattr(batch, "__arrow_c_stream__") and not isinstance(batch, pa.ChunkedArray):
        return transform(pa.table(batch))
    remedy = "Give a single column a name, as in {'input_ids': sequences}."
    if hasattr(batch, "map") and type(batch).__module__.startswith("datasets."):
        remedy = (
            "Pass this function to its map method with batched=True. To pack all rows at once, use "
            "arrowpack.pack_dataset; to get them as a table, use dataset.with_format('arrow')[:]."
        )
    raise InvalidTypeError(
        f"Expected a pyarrow Table or RecordBatch, a data frame, a dict of columns or a list of "
        f"rows, not {type(batch).__name__}. {remedy}"
    )


def refuse_transform(dataset: Any) -> None:
    """A `Dataset` stores its rows without its transform, whose result may differ at each read."""
    if dataset.format["type"] == "custom":
        raise InvalidValueError(
            "The dataset has a transform, from with_transform or set_transform, so its stored rows "
            "are not those that you see. Apply it first: dataset.with_format(None).map(transform, "
            "batched=True, remove_columns=dataset.column_names). If it is meant for the result, "
            "pass dataset.with_format(None), and set the transform afterwards."
        )


def is_list_of_rows(batch: Any) -> bool:
    return isinstance(batch, list | tuple) and all(isinstance(row, Mapping) for row in batch)


def columns_of(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """A key that a row lacks is a null. With no rows, there is only a column of tokens."""
    names = dict.fromkeys(name for row in rows for name in row) or ["input_ids"]
    return {name: [row.get(name) for row in rows] for name in names}


def _from_lazy(batch: Any) -> pa.Table:
    """Columns that the caller has read or set may have changed; the rest are still in Arrow."""
    if not isinstance(batch.pa_table, pa.Table) or type(batch).__name__ == "LazyRow":
        raise InvalidTypeError("This needs many rows at once. Pass batched=True to map.")
    columns = {
        name: batch.pa_table[name] if name in batch.keys_to_format else _column(name, batch[name])
        for name in batch
    }
    require_columns(columns)
    return _table(columns).replace_schema_metadata(batch.pa_table.schema.metadata)


def _through_dict(
    batch: Mapping[str, Any], transform: Callable[[pa.Table], pa.Table], carry: Collection[str]
) -> dict[str, Any]:
    require_columns(batch)
    columns, opaque = {}, set()
    for name, values in batch.items():
        try:
            columns[name] = _column(name, values)
        except InvalidTypeError:
            if name not in carry and _holds_rows(values):
                raise
            # Objects that Arrow can't hold, such as decoded images, are replaced by row numbers.
            columns[name] = _row_numbers(values)
            opaque.add(name)
    result = transform(_table(columns))

    if any(isinstance(values, pa.Array | pa.ChunkedArray) for values in batch.values()):
        restore = _unchanged
    elif any(_holds_arrays(values) for values in batch.values()):
        restore = rows_as_arrays
    else:
        restore = pa.ChunkedArray.to_pylist
    return {
        name: _pick(batch[name], result[name].to_pylist()) if name in opaque else restore(column)
        for name, column in zip(result.column_names, result.columns, strict=True)
    }


def _row_numbers(values: Any) -> pa.Array:
    """A list keeps its length, which a budget may count. No budget counts a float."""
    if not isinstance(_first(values), list | tuple):
        return pa.array(np.arange(len(values), dtype=np.float64))
    return pa.array(
        [None if row is None else [number] * len(row) for number, row in enumerate(values)]
    )


def require_columns(batch: Mapping[str, Any]) -> None:
    for name, values in batch.items():
        if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__"):
            raise InvalidTypeError(
                f"Column {name!r} must hold a value for each row, but it is one "
                f"{type(values).__name__}. If this is Dataset.map, pass batched=True."
            )
    sizes = {name: len(column) for name, column in batch.items()}
    if len(set(sizes.values())) > 1:
        raise InvalidValueError(f"Columns must have equally many rows, but they have {sizes}.")


def _table(columns: Mapping[str, Any]) -> pa.Table:
    if not any(is_list(column.type) for column in columns.values()):
        # A batch with no token in it gives nothing to infer a list type from.
        no_tokens = pa.list_(pa.null())
        columns = {
            name: pa.nulls(len(column), no_tokens) if pa.types.is_null(column.type) else column
            for name, column in columns.items()
        }
    return pa.table(columns)


def _column(name: str, values: Any) -> pa.Array | pa.ChunkedArray:
    try:
        return to_arrow(values)
    except UNCONVERTIBLE as error:
        raise InvalidTypeError(
            f"Column {name!r} has no single Arrow type: {error}. Give all its rows the same type."
        ) from None


def to_arrow(values: Any) -> pa.Array | pa.ChunkedArray:
    """One column. Arrays and tensors are joined as they are, not value by value."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if hasattr(values, "__array__"):
        values = to_numpy(values)
        if values.dtype != object:
            return from_numpy(values)
    if not _holds_arrays(values):
        return pa.array(values)
    rows = [to_numpy(row) for row in values if row is not None]
    if len(rows) < len(values) or any(row.dtype == object or not row.ndim for row in rows):
        return pa.array([row if row is None else to_numpy(row).tolist() for row in values])
    inner = from_numpy(np.concatenate([row for row in rows if len(row)] or rows))
    offsets = offsets_of(np.fromiter(map(len, rows), np.int64))
    return list_array(pa.list_(inner.type), offsets, inner)


def to_numpy(values: Any) -> np.ndarray:
    """A tensor may be on any device and need gradients. bfloat16 becomes float32."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if str(values.dtype) == "torch.bfloat16" else values
    return np.asarray(values)


def from_numpy(values: np.ndarray) -> pa.Array:
    """Each dimension after the first becomes a fixed-size list."""
    array = pa.array(values.reshape(-1))
    for axis in range(values.ndim - 1, 0, -1):
        dtype, count = pa.list_(array.type, values.shape[axis]), int(np.prod(values.shape[:axis]))
        array = pa.Array.from_buffers(dtype, count, [None], children=[array])
    return array


def _first(values: Any) -> Any:
    return next((row for row in values if row is not None), None)


def _holds_arrays(values: Any) -> bool:
    return hasattr(_first(values), "__array__")


def _holds_rows(values: Any) -> bool:
    first = _first(values)
    return isinstance(first, list | tuple) or bool(getattr(first, "ndim", 0))


def _unchanged(column: pa.ChunkedArray) -> Any:
    return column


def rows_as_arrays(column: pa.ChunkedArray) -> Any:
    """A NumPy array for each row of numbers; lists for anything else."""
    if not is_list(column.type) or not pa.types.is_primitive(column.type.value_type):
        return column.to_pylist()
    rows = []
    for chunk in column.chunks:
        if chunk.values.null_count or chunk.null_count:
            return column.to_pylist()
        values = chunk.values.to_numpy(zero_copy_only=False, writable=True)
        rows += [values[start:stop] for start, stop in pairwise(chunk.offsets.to_pylist())]
    return rows


def _pick(objects: Any, numbers: list[Any]) -> list[Any]:
    def pick(number: Any) -> Any:
        if isinstance(number, float):
            return objects[int(number)]
        return number and objects[number[0]]

    return [list(map(pick, pack)) for pack in numbers]
