"""Forms of batch: the ways to tell a model where each sequence starts and ends.

To add one, subclass `Form` and list it in `PACKED_FORMS`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch

from arrowpack.columns.schema import POSITION_IDS
from arrowpack.torch.batching.grid import Grid
from arrowpack.torch.batching.masks import Attention, MaskEncoding, attention_mask
from arrowpack.util.arrays import Ints, offsets_of

BOUNDARIES = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"


@dataclass(frozen=True)
class Form:
    """The first five attributes are the settings of `Collator` that select the form."""

    packed: ClassVar[bool] = True
    mask: ClassVar[bool] = False
    flash_attention: ClassVar[bool] = False
    flatten: bool = True
    seq_idx: bool = False

    def settings(self) -> dict[str, bool]:
        names = "packed", "mask", "flash_attention", "flatten", "seq_idx"
        return {name: getattr(self, name) for name in names}

    def suits(self, uses_flash: bool, is_seq2seq: bool) -> bool:
        """Whether it is worth a trial on such a model."""
        return not is_seq2seq

    def rows(self, counts: Ints) -> Ints:
        """The number of segments in each row of the batch, from that in each pack."""
        return counts.sum(keepdims=True) if self.flatten else counts

    def inputs(self, grid: Grid, attention: Attention, first_position: int) -> dict[str, Any]:
        found = {POSITION_IDS: grid.positions() + first_position}
        if self.seq_idx:
            found["seq_idx"] = grid.per_segment(np.arange(len(grid.lengths), dtype=np.int32))
        return found

    def seq2seq_inputs(
        self, source: Grid, target: Grid, encoder: Attention, decoder: Attention
    ) -> dict[str, Any]:
        raise NotImplementedError


class Positions(Form):
    """The model finds the boundaries where `position_ids` restart."""

    def suits(self, uses_flash: bool, is_seq2seq: bool) -> bool:
        return not is_seq2seq and (self.flatten or not uses_flash)  # it reads them in one row only


class Boundaries(Form):
    """With the boundaries that flash attention and recurrent kernels take."""

    flash_attention = True

    def suits(self, uses_flash: bool, is_seq2seq: bool) -> bool:
        return not is_seq2seq and (self.flatten or uses_flash)

    def inputs(self, grid: Grid, attention: Attention, first_position: int) -> dict[str, Any]:
        return super().inputs(grid, attention, first_position) | boundaries(grid)


def boundaries(grid: Grid) -> dict[str, Any]:
    """Of all rows, end to end."""
    offsets = (torch.from_numpy(offsets_of(grid.lengths).astype(np.int32)) for _ in "qk")
    return dict(zip(BOUNDARIES, (*offsets, *[int(grid.lengths.max())] * 2), strict=True))


@dataclass(frozen=True)
class Masks(Form):
    """A block-diagonal mask for each type of layer."""

    mask = True
    encoding: MaskEncoding = "additive"

    def suits(self, uses_flash: bool, is_seq2seq: bool) -> bool:
        return not uses_flash

    def inputs(self, grid: Grid, attention: Attention, first_position: int) -> dict[str, Any]:
        segments = grid.per_segment(np.arange(len(grid.lengths), dtype=np.int32))
        mask = attention_mask(segments, segments, grid.positions(), attention, self.encoding)
        return {**super().inputs(grid, attention, first_position), "attention_mask": mask}

    def seq2seq_inputs(
        self, source: Grid, target: Grid, encoder: Attention, decoder: Attention
    ) -> dict[str, Any]:
        """Padding after a source or a target sees that sequence, and no token sees the padding."""
        sources, targets = source.sequence_ids(), target.sequence_ids()
        positions = source.positions() * (sources >= 0), target.positions() * (targets >= 0)
        slots, cells = torch.maximum(sources, targets), torch.maximum(*positions)
        return {
            "attention_mask": attention_mask(slots, sources, cells, encoder, self.encoding),
            "decoder_attention_mask": attention_mask(slots, slots, cells, decoder, self.encoding),
            POSITION_IDS: positions[0],
            "decoder_position_ids": positions[1],
        }


class PaddedRows(Form):
    """No packing: each sequence has a padded row of its own."""

    packed = False

    def rows(self, counts: Ints) -> Ints:
        return np.ones(counts.sum(), np.int64)

    def inputs(self, grid: Grid, *_: Any, **__: Any) -> dict[str, Any]:
        return {"attention_mask": (grid.sequence_ids() >= 0).long()}

    def seq2seq_inputs(self, source: Grid, *_: Any, **__: Any) -> dict[str, Any]:
        return self.inputs(source)


PACKED_FORMS = (
    Positions(flatten=False),
    Boundaries(),
    Positions(),
    Boundaries(seq_idx=True),
    Boundaries(flatten=False),
    Masks(flatten=False),
    Masks(flatten=False, encoding="boolean"),
    Masks(flatten=False, encoding="3d"),
)
"""Cheapest first: sdpa and eager attention pay for the square of a row's length."""


def form_with(mask: bool, flash: bool, flatten: bool, seq_idx: bool, proved: Form | None) -> Form:
    """The packed form that has these settings. Of several, `proved` is preferred."""
    forms = (one for one in (proved, *PACKED_FORMS) if one)
    found = next(one for one in forms if (one.mask, one.flash_attention) == (mask, flash))
    return replace(found, flatten=flatten, seq_idx=seq_idx)
