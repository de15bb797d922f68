"""Carried columns of images and videos, as arrays whose first axis can be joined."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from arrowpack.core.batches import to_numpy
from arrowpack.core.columns.index import is_list
from arrowpack.errors import InvalidTypeError, InvalidValueError

Array = NDArray[Any]


def arrays_of(name: str, entry: Any, axes: int) -> Iterator[Array]:
    """One sequence's value, as arrays of `axes` axes. There are none for a null or empty value.

    The value may lack the first axis, have more leading axes, or be a list of uneven arrays.
    """
    if isinstance(entry, pa.ExtensionScalar):
        entry = _storage(entry)
    array = _dense(entry)
    if array is None:
        for part in entry:
            yield from arrays_of(name, part, axes)
    elif not array.size:
        return
    elif array.dtype.kind not in "biuf" or array.ndim < axes - 1:
        raise InvalidTypeError(
            f"Column {name!r} must hold numbers with {axes} axes for each sequence, but it has "
            f"{array.dtype} of the shape {array.shape}. Store what the model's processor returns, "
            f"and pack with carry=[{name!r}]."
        )
    elif array.ndim or not np.isnan(array):  # NumPy formats turn a null into NaN
        yield array.reshape(-1, *array.shape[array.ndim - axes + 1 :])


def joined(name: str, arrays: Sequence[Array], pads: bool) -> Array:
    """Concatenated. If `pads`, the other axes are filled with zeros up to the largest."""
    shapes = {array.shape[1:] for array in arrays}
    if len(shapes) == 1:
        return np.concatenate(arrays)
    if not pads:
        raise InvalidValueError(
            f"Column {name!r} has items of the shapes {sorted(shapes)}, and the model needs one "
            "shape. Process them all with the same settings."
        )
    largest = np.max(list(shapes), axis=0)
    gaps = [[(0, 0), *((0, gap) for gap in largest - array.shape[1:])] for array in arrays]
    return np.concatenate([np.pad(array, gap) for array, gap in zip(arrays, gaps, strict=True)])


def _dense(entry: Any) -> Array | None:
    """None if its parts differ in shape."""
    if isinstance(entry, pa.Scalar):
        if entry.is_valid and is_list(entry.type):
            return _dense_arrow(entry.values)
        entry = entry.as_py()
    if entry is None:
        return np.empty(0)
    try:
        array = to_numpy(entry)
    except (TypeError, ValueError):
        return None
    return None if array.dtype == object and array.ndim else array


def _dense_arrow(values: pa.Array) -> Array | None:
    """Without a Python object for each number."""
    shape = [len(values)]
    while is_list(values.type) and len(values):
        sizes = pc.unique(pc.list_value_length(values)).to_pylist()
        if len(sizes) > 1 or None in sizes:
            return None
        shape, values = [*shape, *sizes], values.flatten()
    if isinstance(values, pa.ExtensionArray):
        return None
    return np.reshape(values.to_numpy(zero_copy_only=False), shape)


def _storage(entry: pa.ExtensionScalar) -> Any:
    """Arrow stores a tensor flat, and `datasets` as nested lists."""
    return entry.to_numpy() if entry.is_valid and hasattr(entry, "to_numpy") else entry.value
