"""The three forms of batch: the ways to tell a model where each sequence starts and ends."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from arrowpack.core.columns.schema import POSITION_IDS
from arrowpack.torch.collate.batching.grid import Grid
from arrowpack.torch.collate.batching.masks import Attention, MaskEncoding, attention_mask
from arrowpack.util.arrays import Ints, offsets_of

BOUNDARIES = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"


@dataclass(frozen=True)
class Flat:
    """Sequences lie end to end, and `position_ids` restart for each."""

    flatten: bool = True
    """One row for the batch, or else one for each pack."""
    boundaries: bool = False
    """With those that flash attention and recurrent kernels take."""
    seq_idx: bool = False

    def inputs(self, grid: Grid, attention: Attention, first_position: int) -> dict[str, Any]:
        found: dict[str, Any] = {POSITION_IDS: grid.positions() + first_position}
        if self.seq_idx:
            found["seq_idx"] = grid.segment_numbers()
        return found | (boundaries(grid.lengths) if self.boundaries else {})


@dataclass(frozen=True)
class Masked:
    """Like `Flat`, with a block-diagonal mask for each type of layer."""

    flatten: bool = False
    encoding: MaskEncoding = "additive"
    seq_idx: bool = False

    def inputs(self, grid: Grid, attention: Attention, first_position: int) -> dict[str, Any]:
        segments = grid.segment_numbers()
        mask = attention_mask(segments, segments, grid.positions(), attention, self.encoding)
        flat = Flat(seq_idx=self.seq_idx).inputs(grid, attention, first_position)
        return flat | {"attention_mask": mask}


@dataclass(frozen=True)
class Padded:
    """No packing: each sequence has a padded row of its own."""

    def inputs(self, grid: Grid, *_: Any) -> dict[str, Any]:
        return {"attention_mask": (grid.sequence_ids() >= 0).long()}


Form = Flat | Masked | Padded


def segments_by_row(form: Form, counts: Ints) -> Ints:
    """The number of segments in each row of the batch, from that in each pack."""
    if isinstance(form, Padded):
        return np.ones(counts.sum(), np.int64)
    return counts.sum(keepdims=True) if form.flatten else counts


def boundaries(lengths: Ints) -> dict[str, Any]:
    """Flash attention's arguments, for the sequences of all rows end to end."""
    offsets = [torch.tensor(offsets_of(lengths), dtype=torch.int32, device="cpu") for _ in "qk"]
    longest = int(lengths.max())
    return dict(zip(BOUNDARIES, (*offsets, longest, longest), strict=True))
