"""Padded batches: `pad` and `unpad`."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from arrowpack.core.columns.copying.kernels import INDEX_BITS
from arrowpack.core.columns.padding import interleaved
from arrowpack.errors import InvalidTypeError, InvalidValueError, RowError
from arrowpack.layouts.ragged import Ragged, copy_runs
from arrowpack.options import MAX_SEQ_LENGTH
from arrowpack.util.arrays import Ints, integers, offsets_of
from arrowpack.util.checks import integer


def pad(
    sequences: Any,
    pad_value: ArrayLike = 0,
    *,
    length: int | None = None,
    time_major: bool = False,
    normalize: bool = False,
    level: int = 0,
) -> tuple[NDArray[Any], Ints]:
    """Pad sequences to one length.

    >>> pad([[1, 2, 3], [4]], -1)
    (array([[ 1,  2,  3], [ 4, -1, -1]]), array([3, 1]))

    Args:
        sequences: An Arrow list array, a list of lists or arrays, or a `(values, offsets)` tuple.
            Each step of a sequence is a number or a vector. A vector is a row of an array, or a
            `fixed_size_list`.
        pad_value: A number, or one whole step.
        length: The length to pad to. By default, the length of the longest sequence. A shorter
            length is an error.
        time_major: Give the shape `(length, batch, ...)`.
        normalize: Divide the values of each sequence by its length. The values must be floats.
        level: In nested lists, the level whose items are the sequences. Inner levels are joined.

    Returns:
        A `(batch, length, ...)` array of the same type as the values, and the lengths.
    """
    ragged = Ragged.of(sequences, level)
    padded = padded_array(_normalized(ragged) if normalize else ragged, pad_value, length)
    return np.ascontiguousarray(padded.swapaxes(0, 1)) if time_major else padded, ragged.lengths


def unpad(
    padded: ArrayLike, lengths: ArrayLike, *, time_major: bool = False, normalize: bool = False
) -> pa.Array:
    """Remove the padding from a batch. This is the inverse of `pad`.

    >>> unpad(*pad([[1, 2, 3], [4]])).to_pylist()
    [[1, 2, 3], [4]]

    Args:
        padded: A `(batch, length, ...)` array.
        lengths: How many steps to keep from the start of each row.
        time_major: The array has the shape `(length, batch, ...)`.
        normalize: Divide the values of each sequence by its length, just as `pad` does.

    Returns:
        An Arrow list array.
    """
    array, sizes = _numbers(padded, "padded"), integers("lengths", lengths).astype(np.int64)
    if array.ndim < 2 or array.shape[time_major] != len(sizes):
        axes = f"length, {len(sizes)}" if time_major else f"{len(sizes)}, length"
        raise InvalidValueError(
            f"Expected the shape ({axes}, ...) for {len(sizes)} lengths, but found {array.shape}."
        )
    array = np.ascontiguousarray(array.swapaxes(0, 1) if time_major else array)
    batch, width, *step = array.shape
    if (wrong := (sizes < 0) | (sizes > width)).any():
        row = int(wrong.argmax())
        raise RowError(
            f"Expected a length from 0 to {width} for", row, f", but found {sizes[row]}."
        )
    values = copy_runs([array.reshape(batch * width, *step)], np.arange(batch) * width, sizes)
    ragged = Ragged(values, sizes)
    return (_normalized(ragged) if normalize else ragged).to_arrow()


def padded_array(ragged: Ragged, pad_value: ArrayLike, length: int | None) -> NDArray[Any]:
    values, lengths = ragged
    longest = int(lengths.max(initial=0))
    width = (
        longest if length is None else integer("length", length, 0, max(longest, MAX_SEQ_LENGTH))
    )
    if width < longest:
        after = f" has {longest}. Raise length, or leave it out."
        raise RowError(f"Expected at most length={width} steps, but", lengths.argmax(), after)
    padding = np.empty((width, *values.shape[1:]), values.dtype)
    padding[:] = _as_step(pad_value, values)
    if not len(lengths):
        return padding[None][:0]
    locations = interleaved(offsets_of(lengths)[:-1], 1 << INDEX_BITS, len(lengths))
    runs = interleaved(lengths, width - lengths, len(lengths))
    return copy_runs([values, padding], locations, runs).reshape(len(lengths), *padding.shape)


def _as_step(pad_value: ArrayLike, values: NDArray[Any]) -> NDArray[Any]:
    given, dtype = _numbers(pad_value, "pad_value"), values.dtype
    if given.shape not in ((), values.shape[1:]):
        raise InvalidValueError(
            f"Expected pad_value to be a number or a step of shape {values.shape[1:]}, but found "
            f"the shape {given.shape}. Only arrays and fixed_size_list hold vectors as steps."
        )
    with np.errstate(all="ignore"):
        step = given.astype(dtype)
    # A float may be rounded, but not to infinity. Any other value must be kept exactly.
    kept = np.isfinite(step) == np.isfinite(given) if dtype.kind == "f" else step == given
    if not kept.all():
        raise InvalidValueError(f"Expected a pad_value that {dtype} can hold, but found {given}.")
    return step


def _numbers(values: ArrayLike, name: str) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except ValueError:
        raise InvalidValueError(f"Expected {name} to be rectangular, but it is ragged.") from None
    if array.dtype.kind not in "biuf":
        raise InvalidTypeError(
            f"Expected {name} to hold numbers of 64 bits at most, but found {array.dtype}."
        )
    return array


def _normalized(ragged: Ragged) -> Ragged:
    values, lengths = ragged
    if values.dtype.kind != "f" and len(values):
        raise InvalidTypeError(f"Expected floats to normalize, but found {values.dtype}.")
    divisors = np.repeat(lengths, lengths).reshape(-1, *[1] * (values.ndim - 1))
    return Ragged((values / divisors).astype(values.dtype), lengths)
