"""Finding how a model takes images and videos, by trying made-up ones on it."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch

from arrowpack.torch.collate.batching.vision import (
    TOKEN_TYPES,
    Array,
    Modality,
    MultiAxisPositions,
    Vision,
)
from arrowpack.torch.proof.probe import Probe

_PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}
_OPTIONAL = {
    "image": {"image_sizes": 2, "batch_num_images": 1, "pixel_attention_mask": 4},
    "video": {"second_per_grid_ts": 1},
}
"""Columns that some processors add, and their numbers of axes."""


class MediaExample(NamedTuple):
    """One image or video that the model takes."""

    modality: Modality
    inputs: Mapping[str, Array]
    tokens: int

    def sequence(self, probe: Probe, before: int, after: int) -> dict[str, Array]:
        """The model's inputs for new random pixels, between so many tokens of text."""
        marker = getattr(probe.root_config, "vision_start_token_id", None)
        opening = probe.tokens(before)
        if marker is not None and marker in range(probe.vocabulary_size):
            opening.append(marker)
        ids = np.array([opening + [self.modality.token] * self.tokens + probe.tokens(after)])
        types = (ids == self.modality.token).astype(np.int64)
        pixels = self.modality.required[0]
        per_token = {TOKEN_TYPES: types * self.modality.type_id, "token_type_ids": types}
        return {
            "input_ids": ids,
            **{name: per_token[name] for name in per_token if name in probe.inputs},
            **self.inputs,
            pixels: probe.noise(self.inputs[pixels].shape),
        }


def find_examples(probe: Probe, names: Container[str] = ("image", "video")) -> list[MediaExample]:
    """One for each modality of the model, unless none of the usual layouts runs on it."""
    found = []
    for type_id, name in enumerate(_PIXELS, 1):
        if name in names and _PIXELS[name] in probe.inputs and not probe.is_seq2seq:
            with suppress(AttributeError, TypeError, StopIteration):
                found.append(next(_examples(probe, name, type_id)))
    return found


def vision_of(probe: Probe, examples: list[MediaExample]) -> Vision:
    owners = [module for module in probe.inner.modules() if hasattr(type(module), "get_rope_index")]
    positions = MultiAxisPositions(owners[0]) if owners else None
    return Vision(tuple(example.modality for example in examples), probe.dtype, positions)


def _examples(probe: Probe, name: str, type_id: int) -> Iterator[MediaExample]:
    token = getattr(probe.root_config, f"{name}_token_id")
    optional = {column: axes for column, axes in _OPTIONAL[name].items() if column in probe.inputs}
    for inputs, is_even in _layouts(probe, name):
        try:
            tokens = _count_tokens(probe, name, inputs)
            per_item = Fraction(tokens, len(inputs[_PIXELS[name]])) if is_even else None
            axes = {column: values.ndim for column, values in inputs.items()}
            modality = Modality(name, type_id, token, axes | optional, tuple(inputs), per_item)
            example = MediaExample(modality, inputs, tokens)
            probe.run(example.sequence(probe, 2, 2))
        except torch.OutOfMemoryError:
            raise
        except Exception:
            continue
        yield example


def _layouts(probe: Probe, name: str) -> Iterator[tuple[dict[str, Array], bool]]:
    """What processors give for one image or video, and whether items have equally many tokens."""
    config = probe.root_config.vision_config
    pixels = _PIXELS[name]
    if f"{name}_grid_thw" in probe.inputs:  # a list of patches, as in Qwen-VL
        merge = getattr(config, "spatial_merge_size", 1)
        grid = np.array([[1, 2 * merge, 3 * merge]])
        width = 3 * getattr(config, "temporal_patch_size", 1) * config.patch_size**2
        yield {pixels: probe.noise((grid.prod(), width)), f"{name}_grid_thw": grid}, True
        return
    side = int(np.max(config.image_size))
    tiles = probe.noise((1, 2, 3, side, side))
    if name == "video":
        yield {pixels: tiles}, False
        return
    if "image_sizes" in probe.inputs:
        if hasattr(probe.root_config, "image_grid_pinpoints"):  # tiles, as in LLaVA-NeXT
            height, width = min(probe.root_config.image_grid_pinpoints, key=np.prod)
            tiles = probe.noise((1, 1 + height * width // side**2, 3, side, side))
            yield {pixels: tiles, "image_sizes": np.array([[height, width]])}, False
        small = 4 * config.patch_size  # any size, as in Pixtral
        yield {pixels: tiles[:, 0, :, :small, :small], "image_sizes": np.full((1, 2), small)}, False
    yield {pixels: tiles[:, 0]}, True
    yield {pixels: tiles[:, :1]}, False  # all images of a sequence in one item, as in Idefics3


def _count_tokens(probe: Probe, name: str, inputs: Mapping[str, Array]) -> int:
    with torch.no_grad():
        features: Any = getattr(probe.inner, f"get_{name}_features")(*probe.moved(inputs).values())
    features = getattr(features, "pooler_output", features)
    return int(sum(part.numel() // part.shape[-1] for part in features))
