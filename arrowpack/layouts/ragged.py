"""Sequences in any of their forms, as one flat array and their lengths."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arrowpack.core.batches import UNCONVERTIBLE, from_numpy, to_arrow
from arrowpack.core.columns.copying.blocks import block_ranges
from arrowpack.core.columns.copying.gather import CACHED_BYTES
from arrowpack.core.columns.copying.kernels import CONTIGUOUS, copy_bytes
from arrowpack.core.columns.index import as_numpy, is_list, lengths_of, list_array
from arrowpack.core.columns.validity import check_buffers
from arrowpack.errors import InvalidTypeError, InvalidValueError, RowError
from arrowpack.options import INT32_MAX
from arrowpack.util.arrays import Ints, integers, offsets_of
from arrowpack.util.checks import integer
from arrowpack.util.threads import map_in_order

_FORMS = "an Arrow list array, a list of lists or arrays, or a (values, offsets) tuple"


class Ragged(NamedTuple):
    values: NDArray[Any]
    """The steps of all sequences, end to end, in a contiguous array."""
    lengths: Ints

    @classmethod
    def of(cls, sequences: Any, level: int = 0) -> Ragged:
        """`level` counts the outer levels to open. The levels inside a sequence are joined."""
        lists = as_lists(sequences)
        for opened in range(integer("level", level, 0)):
            lists = _flattened(lists)
            if not _is_level(lists.type):
                raise InvalidValueError(
                    f"level must be from 0 to {opened} for these sequences, not {level}."
                )
        lengths, steps = lengths_of("sequences", lists), _flattened(lists)
        while _is_level(steps.type):
            lengths = np.diff(offsets_of(lengths_of("sequences", steps))[offsets_of(lengths)])
            steps = _flattened(steps)
        return cls(_to_numpy(steps, lengths), lengths)

    def to_arrow(self) -> pa.Array:
        return _listed(from_numpy(self.values), offsets_of(self.lengths))


def row_of_step(step: int, lengths: Ints) -> int:
    return int(np.searchsorted(lengths.cumsum(), step, "right"))


def as_lists(sequences: Any) -> pa.ChunkedArray:
    if isinstance(sequences, tuple) and len(sequences) == 2:
        array = _from_pair(*sequences)
    elif isinstance(sequences, str | bytes | dict) or not hasattr(sequences, "__len__"):
        raise InvalidTypeError(f"Expected {_FORMS}, but found {type(sequences).__name__}.")
    else:
        array = _converted(sequences, _FORMS)
    if pa.types.is_null(array.type):
        array = pa.nulls(len(array), pa.list_(pa.null()))
    if not is_list(array.type):
        raise InvalidTypeError(f"Expected {_FORMS}, but found a flat array of {array.type}.")
    table = pa.table([array], ["sequences"])
    check_buffers(table)
    return table.column(0)


def copy_runs(sources: list[NDArray[Any]], locations: Ints, lengths: Ints) -> NDArray[Any]:
    """Concatenate runs of steps from these contiguous arrays. The runs must be in bounds."""
    step, places = sources[0].shape[1:], offsets_of(lengths)
    result = np.empty((int(places[-1]), *step), sources[0].dtype)
    width = result.itemsize * math.prod(step)
    addresses = np.array([source.ctypes.data for source in sources])

    def copy(row_range: tuple[int, int]) -> None:
        runs, target = slice(*row_range), result.ctypes.data + places[[row_range[0]]] * width
        large = result.nbytes > CACHED_BYTES
        copy_bytes(addresses, width, locations[runs], lengths[runs], target, CONTIGUOUS, large)

    list(map_in_order(copy, block_ranges(lengths * float(width))))
    return result


def _converted(values: Any, expected: str) -> pa.Array | pa.ChunkedArray:
    try:
        return to_arrow(values)
    except UNCONVERTIBLE as error:
        raise InvalidTypeError(f"Expected {expected}, all of one type and step: {error}") from None


def _from_pair(values: Any, offsets: Any) -> pa.Array:
    steps, edges = _converted(values, "values"), integers("offsets", offsets).astype(np.int64)
    if not len(edges) or edges[0] != 0 or edges[-1] != len(steps) or (np.diff(edges) < 0).any():
        raise InvalidValueError(
            f"Expected offsets that rise from 0 to {len(steps)}, the number of values, but found "
            f"{np.array2string(edges, threshold=8)}. For two sequences, pass a list, not a tuple."
        )
    steps = steps.combine_chunks() if isinstance(steps, pa.ChunkedArray) else steps
    return _listed(steps, edges)


def _listed(steps: pa.Array, offsets: Ints) -> pa.Array:
    dtype = pa.large_list if len(steps) > INT32_MAX else pa.list_
    return list_array(dtype(steps.type), offsets, steps)


def _is_level(dtype: pa.DataType) -> bool:
    """A list of fixed size is the shape of a step, not a level of sequences."""
    return is_list(dtype) and not pa.types.is_fixed_size_list(dtype)


def _flattened(lists: pa.ChunkedArray) -> pa.ChunkedArray:
    return pa.chunked_array([chunk.flatten() for chunk in lists.chunks], lists.type.value_type)


def _to_numpy(steps: pa.ChunkedArray, lengths: Ints) -> NDArray[Any]:
    array, shape = steps.chunk(0) if steps.num_chunks == 1 else steps.combine_chunks(), [len(steps)]
    if isinstance(array.type, pa.FixedShapeTensorType) and array.type.permutation is None:
        step, array = array.type.shape, array.storage
    else:
        step = None
    while True:
        if array.null_count:
            first = array.is_null().index(True).as_py() // math.prod(shape[1:])
            after = ". Expected none: fill them first."
            raise RowError("There is a null step in", row_of_step(first, lengths), after)
        if not pa.types.is_fixed_size_list(array.type):
            break
        shape.append(array.type.list_size)
        array = array.flatten()
    if pa.types.is_null(array.type):  # there is no value to infer a type from
        return np.empty(shape, np.int64)
    values = np.ascontiguousarray(as_numpy(array))
    if values.dtype.kind not in "biuf":
        raise InvalidTypeError(f"Expected numbers or vectors of them, but found {array.type}.")
    return values.reshape(shape if step is None else [len(steps), *step])
