"""The image and video inputs of a batch, checked against the tokens of each sequence."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray

from arrowpack.core.batches import to_numpy
from arrowpack.core.columns.index import is_list
from arrowpack.errors import InvalidTypeError, InvalidValueError
from arrowpack.torch.collate.batching.rows import PackedRows
from arrowpack.util.arrays import Ints, offsets_of

TOKEN_TYPES = "mm_token_type_ids"
Array = NDArray[Any]
SequenceMedia = dict[str, list[Array]]
"""The arrays of one sequence, by column."""


@dataclass(frozen=True, eq=False)
class Modality:
    """How one model takes images, or videos."""

    name: str
    type_id: int
    """Its value in `mm_token_type_ids`."""
    token: int
    """The placeholder in `input_ids`."""
    axes: Mapping[str, int]
    """The number of axes of each column. The pixels come first."""
    required: tuple[str, ...]
    tokens_per_item: Fraction | None
    """For each item on the pixels' first axis. None if that depends on its size."""

    def check(self, inputs: SequenceMedia, tokens: int, where: str) -> None:
        """Check that a sequence's pixels fit its tokens. The model checks only a batch's totals."""
        pixels = self.required[0]
        items = sum(map(len, inputs.get(pixels, ())))
        missing = [name for name in self.required if name not in inputs]
        if missing and (tokens or len(missing) < len(self.required)):
            raise InvalidValueError(
                f"{where} has {tokens} {self.name} tokens, but no {missing[0]!r}. Add what the "
                f"model's processor returns, and pack with carry={list(self.required)}."
            )
        expected = None if self.tokens_per_item is None else items * self.tokens_per_item
        if items and (not tokens or expected not in (None, tokens)):
            raise InvalidValueError(
                f"{where} has {tokens} {self.name} tokens, but its {pixels!r} need "
                f"{expected or 'some'}. Take both from the model's processor, and pack with "
                "overflow='drop' so that no sequence is cut."
            )


class MultiAxisPositions:
    """The model's own `get_rope_index`, without the weights, so that loader workers can get it."""

    def __init__(self, owner: torch.nn.Module) -> None:
        cls = next(base for base in type(owner).__mro__ if "get_rope_index" in vars(base))
        self._model = cast(Any, object.__new__(cls))
        torch.nn.Module.__init__(self._model)
        self._model.config = deepcopy(owner.config)
        self._names = frozenset(inspect.signature(self._model.get_rope_index).parameters)

    def __call__(self, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """`(axes, tokens)`, for a batch of one sequence."""
        positions, _ = self._model.get_rope_index(**{k: inputs[k] for k in self._names & {*inputs}})
        return torch.as_tensor(positions[:, 0], device="cpu")


@dataclass(frozen=True, eq=False)
class Vision:
    """What `for_model` found out about a vision-language model."""

    modalities: tuple[Modality, ...]
    dtype: torch.dtype
    positions: MultiAxisPositions | None
    padded: frozenset[str] = frozenset()
    """The names of the modalities that can't be packed."""

    @property
    def columns(self) -> set[str]:
        return {name for modality in self.modalities for name in modality.axes}

    def token_types(self, input_ids: Ints) -> Ints:
        types = np.zeros_like(input_ids)
        for modality in self.modalities:
            types[input_ids == modality.token] = modality.type_id
        return types

    def tensors(self, sequences: list[SequenceMedia]) -> dict[str, torch.Tensor]:
        found = {}
        for modality in self.modalities:
            # Processors pad uneven images with zeros, and their models remove the padding.
            pads = modality.name == "image" and modality.tokens_per_item is None
            for name in modality.axes:
                if arrays := [array for inputs in sequences for array in inputs.get(name, ())]:
                    values = torch.from_numpy(_joined(name, arrays, pads))
                    found[name] = values.to(self._dtype_of(name))
        return found

    def _dtype_of(self, name: str) -> torch.dtype:
        if name.startswith("pixel_values"):
            return self.dtype
        return torch.float32 if name == "second_per_grid_ts" else torch.int64


class Media:
    """The images and videos of packed rows."""

    def __init__(self, vision: Vision, given: PackedRows) -> None:
        self.vision = vision
        self._ids = given.input_ids
        types = vision.token_types(given.input_ids)
        self.is_placeholder = types != 0
        self.token_types = given.integers(TOKEN_TYPES) if TOKEN_TYPES in given.names else types
        self._sequences: list[tuple[slice, SequenceMedia]] = []
        if self.is_placeholder.any() or vision.columns & given.names:
            given.require_known_sequences()
            self._sequences = [(at, inputs) for at, inputs in self._read(given) if inputs]

    def __bool__(self) -> bool:
        return bool(self._sequences)

    @property
    def can_be_packed(self) -> bool:
        columns = {name for _, inputs in self._sequences for name in inputs}
        present = {
            modality.name for modality in self.vision.modalities if modality.required[0] in columns
        }
        return present.isdisjoint(self.vision.padded)

    def tensors(self) -> dict[str, torch.Tensor]:
        """The pixels and grids, in the order of their tokens in the batch."""
        return self.vision.tensors([inputs for _, inputs in self._sequences])

    def position_offsets(self) -> Ints:
        """`(tokens, 4)`: a token's position on each axis, minus its plain position.

        The first axis stays plain: the model finds the boundaries there.
        """
        assert self.vision.positions is not None
        offsets = np.zeros((len(self._ids), 4), np.int64)
        for at, inputs in self._sequences:
            ids = torch.tensor(self._ids[None, at], device="cpu")
            types = torch.tensor(self.token_types[None, at], device="cpu")
            grids = {name: inputs[name] for name in inputs if not name.startswith("pixel_")}
            try:
                positions = self.vision.positions(
                    {"input_ids": ids, TOKEN_TYPES: types, **self.vision.tensors([grids])}
                )
                offsets[at, 1:] = (positions.numpy() - np.arange(ids.shape[1])).T
            except (LookupError, RuntimeError, StopIteration, TypeError, ValueError) as error:
                raise InvalidValueError(
                    f"The model finds no positions for a sequence ({error!r:.200}). Take its "
                    f"tokens, {TOKEN_TYPES!r} and grids from one call of the model's processor."
                ) from error
        return offsets

    def _read(self, given: PackedRows) -> Iterator[tuple[slice, SequenceMedia]]:
        row_starts = offsets_of(given.widths)
        for number, (lengths, is_padding) in enumerate(given.segments):
            edges = row_starts[number] + offsets_of(lengths)
            entries = {name: given.entries(number, name) for name in self.vision.columns}
            for piece, segment in enumerate(np.flatnonzero(~is_padding)):
                at = slice(edges[segment], edges[segment + 1])
                inputs = {}
                for modality in self.vision.modalities:
                    for name, axes in modality.axes.items():
                        if arrays := list(_arrays_of(name, entries[name][piece], axes)):
                            inputs[name] = arrays
                    tokens = int(np.count_nonzero(self._ids[at] == modality.token))
                    modality.check(inputs, tokens, f"Sequence {piece} of the batch's row {number}")
                yield at, inputs


def _arrays_of(name: str, entry: Any, axes: int) -> Iterator[Array]:
    """One sequence's value, as arrays of `axes` axes. There are none for a null or empty value.

    The value may lack the first axis, have more leading axes, or be a list of uneven arrays.
    """
    if isinstance(entry, pa.ExtensionScalar):
        entry = _storage(entry)
    array = _dense(entry)
    if array is None:
        for part in entry:
            yield from _arrays_of(name, part, axes)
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


def _joined(name: str, arrays: Sequence[Array], pads: bool) -> Array:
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
    """The entry as one array, or None if its parts differ in shape."""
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
    """Like `_dense`, without a Python object for each number."""
    shape = [len(values)]
    while is_list(values.type) and len(values):
        sizes = pc.unique(pc.list_value_length(values)).to_pylist()
        if len(sizes) > 1 or None in sizes:
            return None
        shape += sizes
        values = values.flatten()
    if isinstance(values, pa.ExtensionArray):
        return None
    return np.reshape(values.to_numpy(zero_copy_only=False), shape)


def _storage(entry: pa.ExtensionScalar) -> Any:
    """Arrow stores a tensor flat, and `datasets` as nested lists."""
    return entry.to_numpy() if entry.is_valid and hasattr(entry, "to_numpy") else entry.value
