"""Packing a call that has images.

Two placeholders are equal only if they stand for the same part of equal images. The tower gets each
distinct image once, and the model gets the features of the row's placeholders as its
`mm_encoder_outputs`. From there on its own code places them, with any deepstack features.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from arrowpack.torch import internals
from arrowpack.torch.engine.host import Host
from arrowpack.torch.engine.layout import Layout
from arrowpack.torch.engine.packed import off_row
from arrowpack.torch.engine.sequences import CantPackError, CellRuns
from arrowpack.util.arrays import Ints, offsets_of, ranges

PIXELS, GRID, FEATURES = "pixel_values", "image_grid_thw", "mm_encoder_outputs"
IMAGE_INPUTS = PIXELS, GRID, "pixel_attention_mask"
Image = dict[str, Tensor]
"""The tower's inputs for one image, or for one tile of it."""


class Images:
    """The images of one call, and the cells of their placeholders."""

    def __init__(self, backbone: Any, given: Mapping[str, Any], host: Host) -> None:
        self._backbone = backbone
        self._inputs = {name: given[name] for name in IMAGE_INPUTS if given.get(name) is not None}
        ids = host[given["input_ids"]]
        self.is_placeholder: NDArray[np.bool_] = ids == backbone.config.image_token_id
        self._parts, self._groups = _split(self._inputs, host)
        items = np.array([len(image[PIXELS]) for image in self._parts])
        self._tokens, rest = divmod(items * self.is_placeholder.sum(), max(items.sum(), 1))
        if not len(items) or rest.any() or not self._tokens.all():
            raise CantPackError("images that don't fit their placeholders")
        self._equals = _first_equals(self._parts)
        self._images = self._per_cell(np.repeat(np.arange(len(items)), self._tokens))
        self._steps = self._per_cell(ranges(np.zeros_like(self._tokens), self._tokens))
        """For each cell, the image that it belongs to and its index there, or -1."""
        self._computed = np.arange(len(items))
        """The images that the tower gets."""

    @property
    def has_copies(self) -> bool:
        return bool((self._equals != np.arange(len(self._equals))).any())

    def keys(self, ids: Ints) -> Ints:
        """A number for each cell, which is equal for equal tokens, and negative in images."""
        features = offsets_of(self._tokens)[self._equals[self._images]] + self._steps
        return np.where(self.is_placeholder, -1 - features.reshape(ids.shape), ids)

    def add_features(self, layout: Layout, has_noise: Callable[[], bool]) -> None:
        """Under noise, equal images share their features only within a shared prefix."""
        cells = self._cells_in(layout)
        cells = cells[self._images[cells] >= 0]
        images = self._images[cells]
        if self.has_copies and not has_noise():
            images = self._equals[images]
        self._computed, numbers = np.unique(images, return_inverse=True)
        starts = offsets_of(self._tokens[self._computed])
        layout.arrays["features"] = starts[numbers] + self._steps[cells]

    def add_blocks(self, layout: Layout, sequences: CellRuns) -> None:
        """For a model in which the tokens of an image see each other. Each is shared as a whole."""
        continues = np.roll(self._images >= 0, 1) & (self._images >= 0)
        continues[sequences.starts] = False
        if (continues != (self._steps > 0)).any():
            raise CantPackError("images with no token between them")
        ahead = np.where(self._images >= 0, self._tokens[self._images] - 1 - self._steps, 0)
        layout.arrays["ahead"] = ahead[self._cells_in(layout)]

    def run_tower(self, layout: Layout) -> tuple[Any, Any]:
        """The features of the row's placeholders, and the `image_outputs` for the caller."""
        inputs = self._inputs
        is_whole = len(self._computed) == len(self._parts)
        if not is_whole:
            chosen = [self._parts[number] for number in self._computed]
            inputs = {name: torch.cat([image[name] for image in chosen]) for name in inputs}
            if self._inputs[PIXELS].ndim == 5:
                inputs = {name: tiles[None] for name, tiles in inputs.items()}
        output = self._backbone.get_image_features(**inputs, return_dict=True)
        sizes = self._tokens[self._computed].tolist()

        def for_row(features: Tensor) -> list[Tensor]:
            if len(features) != sum(sizes):
                raise CantPackError("images that don't fit their placeholders")
            return [layout.select("features", features)]

        def for_caller(features: Tensor) -> list[Tensor]:
            firsts = self._equals[self._computed].tolist()
            by_first = dict(zip(firsts, torch.split(features, sizes), strict=True))
            parts = [by_first[first] for first in self._equals.tolist()]
            return [torch.cat([features[:0], *parts[a:b]]) for a, b in pairwise(self._groups)]

        return _regrouped(output, for_row), output if is_whole else _regrouped(output, for_caller)

    def _per_cell(self, values: Ints) -> Ints:
        cells = np.full(self.is_placeholder.size, -1)
        cells[self.is_placeholder.ravel()] = values
        return cells

    def _cells_in(self, layout: Layout) -> Ints:
        return layout.arrays.get("sources", np.arange(layout.size))


class Tower:
    """It stands for the tower's output, and runs the tower when the model first reads that.

    So the modules run in the order of an ordinary call, which all ranks of a sharded model need.
    """

    def __init__(self, images: Images, layout: Layout) -> None:
        self._images = images
        self._layout = layout
        self._outputs: tuple[Any, Any] | None = None

    @property
    def pooler_output(self) -> Any:
        return self._run()[0].pooler_output

    @property
    def deepstack_features(self) -> Any:
        return self._run()[0].deepstack_features

    @property
    def for_caller(self) -> Any:
        return self._run()[1]

    def to_tuple(self) -> Any:
        """A head that reads the backbone's output by index makes tuples of all its fields."""
        return self._run()[0].to_tuple()

    @internals.uncompiled
    def _run(self) -> tuple[Any, Any]:
        if self._outputs is None:
            with off_row():
                self._outputs = self._images.run_tower(self._layout)
        return self._outputs


def _split(inputs: Mapping[str, Tensor], host: Host) -> tuple[list[Image], Ints]:
    """The images, and the offsets of the groups in which the tower gives their features."""
    pixels = inputs[PIXELS]
    if pixels.ndim == 5:  # each row has tiles, and tiles of zeros as padding
        is_real = host[pixels.flatten(2).any(dim=2)]
        tiles = [
            {name: values[row, tile][None] for name, values in inputs.items()}
            for row, tile in np.argwhere(is_real)
        ]
        return tiles, offsets_of(is_real.sum(axis=1))
    items = host[inputs[GRID]].prod(axis=1).tolist() if GRID in inputs else [1] * len(pixels)
    if sum(items) != len(pixels):
        raise CantPackError(f"{PIXELS} that don't fit their {GRID}")
    parts = {
        name: torch.split(values, items if name == PIXELS else 1) for name, values in inputs.items()
    }
    images = [{name: parts[name][number] for name in parts} for number in range(len(items))]
    return images, np.arange(len(images) + 1)


def _first_equals(images: Sequence[Image]) -> Ints:
    """For each image, the first that is equal. A checksum only finds candidates."""
    firsts = np.arange(len(images))
    pixels = [image[PIXELS] for image in images]
    if len(images) == 1 or pixels[0].requires_grad:  # equal values then have gradients of their own
        return firsts
    bits = torch.int16 if pixels[0].element_size() > 1 else torch.uint8
    sums = torch.stack([values.flatten().view(bits).sum() for values in pixels]).tolist()
    seen: dict[Any, int] = {}
    candidates = [seen.setdefault((sums[at], len(values)), at) for at, values in enumerate(pixels)]
    pairs = [(at, first) for at, first in enumerate(candidates) if first != at]
    if pairs:
        verdicts = torch.stack([_are_equal(images[at], images[first]) for at, first in pairs])
        for (at, first), is_equal in zip(pairs, verdicts.tolist(), strict=True):
            firsts[at] = first if is_equal else at
    return firsts


def _are_equal(image: Image, other: Image) -> Tensor:
    device = image[PIXELS].device
    return torch.stack([(image[name] == other[name]).all().to(device) for name in image]).all()


def _regrouped(output: Any, change: Callable[[Tensor], list[Tensor]]) -> Any:
    """The tower's features, in its own containers. `change` gets one row for each token."""

    def changed(features: Any) -> Any:
        if not isinstance(features, Tensor):
            return type(features)(change(torch.cat(features)))
        parts = change(features.flatten(0, -2))
        return torch.stack(parts) if features.ndim == 3 else torch.cat(parts)

    fields = {"pooler_output": changed(output.pooler_output)}
    if output.get("deepstack_features") is not None:
        fields["deepstack_features"] = [changed(level) for level in output.deepstack_features]
    return type(output)(**fields)
