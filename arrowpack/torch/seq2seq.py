"""The batch of an encoder-decoder model.

transformers takes one `attention_mask` for the encoder and for cross-attention. Row `i` of it must
be right for cell `i` of both sides, so a packed sequence gets the same cells on both:

    input_ids   a a a b . . c c
    labels      A A . B B B C .
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from arrowpack.columns.schema import POSITION_IDS
from arrowpack.errors import InvalidValueError
from arrowpack.options import IGNORE_INDEX
from arrowpack.torch.guards import check_two_streams, refuse_dropped_inputs, refuse_kept_twice
from arrowpack.torch.masks import LayerType, attention_mask
from arrowpack.torch.results import DECODER_SEQUENCE_IDS, SEQUENCE_IDS
from arrowpack.torch.rows import PackedRows
from arrowpack.util.arrays import Ints, offsets_of, ranges

if TYPE_CHECKING:
    from arrowpack.torch.collator import Collator


@dataclass(frozen=True)
class Decoder:
    """How a model makes its decoder's input from `labels`."""

    start: int | Literal["last"] | None
    """The first input. mBART takes the last label. None if only the model can make the input."""
    pad: int
    """Replaces -100."""
    layers: tuple[LayerType, ...]

    def shifted(self, labels: Ints, lengths: Ints) -> Ints:
        """The labels of each sequence, moved one step to the right."""
        tokens = np.where(labels == IGNORE_INDEX, self.pad, labels)
        firsts, inputs = offsets_of(lengths)[:-1][lengths > 0], np.roll(tokens, 1)
        if self.start == "last":
            counts = np.add.reduceat(tokens != self.pad, firsts, dtype=np.int64)
            inputs[firsts] = tokens[firsts + np.maximum(counts - 1, 0)]
        else:
            inputs[firsts] = self.start
        return inputs


class Side:
    """The cells of the encoder's tokens, or of the decoder's."""

    def __init__(self, lengths: Ints, slots: Ints, counts: Ints, width: int | None) -> None:
        """Sequence `i` has `slots[i]` cells, and row `j` has `counts[j]` sequences."""
        edges, ends = offsets_of(slots), offsets_of(counts)
        longest = int(np.diff(edges[ends]).max(initial=1))
        if width is not None and longest > width:
            raise InvalidValueError(
                f"A row needs {longest} cells, above seq_length={width}. A packed sequence takes "
                "the longer of its source and target, so allow the sum of the two budgets."
            )
        self.lengths, self._shape = lengths, (len(counts), width or longest)
        row_starts = np.arange(len(counts)) * self._shape[1] - edges[ends[:-1]]
        self._cells = ranges(edges[:-1] + np.repeat(row_starts, counts), lengths)

    def place(self, values: NDArray[Any], fill: int) -> torch.Tensor:
        """From one value per token, without padding."""
        cells = np.full((self._shape[0] * self._shape[1], *values.shape[1:]), fill, values.dtype)
        cells[self._cells] = values
        return torch.from_numpy(cells.reshape(*self._shape, *values.shape[1:]))

    def numbers(self) -> torch.Tensor:
        """The sequence in each cell, or -1."""
        return self.place(np.repeat(np.arange(len(self.lengths)), self.lengths), -1)

    def positions(self) -> torch.Tensor:
        return self.place(ranges(np.zeros_like(self.lengths), self.lengths), 0)


def seq2seq_batch(
    collator: Collator, decoder: Decoder, given: PackedRows
) -> tuple[dict[str, Any], bool]:
    """The batch, and whether the first axis of all its values is its rows."""
    check_two_streams(given)
    refuse_dropped_inputs(given, set(collator.keep), collator._model_inputs)
    labels, lengths = given.stream("labels")
    source, target = _sides(collator, given, lengths)
    batch: dict[str, Any] = {
        "input_ids": source.place(given.input_ids[given.is_token], collator.pad_token_id),
        "labels": target.place(labels, IGNORE_INDEX),
    }
    if decoder.start is not None:
        batch["decoder_input_ids"] = target.place(decoder.shifted(labels, lengths), decoder.pad)
    if collator.packed:
        batch |= _boundaries(collator, decoder, source, target)
    else:
        batch["attention_mask"] = (source.numbers() >= 0).long()
    if collator.sequence_ids:
        batch |= {SEQUENCE_IDS: source.numbers(), DECODER_SEQUENCE_IDS: target.numbers()}

    refuse_kept_twice(collator.keep, batch.keys())
    has_only_rows = True
    for name in collator.keep:
        if given.is_stream(name) and np.array_equal((stream := given.stream(name))[1], lengths):
            batch[name] = target.place(stream[0], 0)
            continue
        values, per_token = given.kept(name)
        if isinstance(values, list):
            batch[name] = values
        elif per_token:
            batch[name] = source.place(values[given.is_token], 0)
        else:
            batch[name] = torch.from_numpy(values)
        has_only_rows &= per_token
    return batch, has_only_rows


def _sides(collator: Collator, given: PackedRows, targets: Ints) -> tuple[Side, Side]:
    sources, width = given.lengths, collator.seq_length
    if not collator.packed:
        ones = np.ones_like(sources)
        return Side(sources, sources, ones, width), Side(targets, targets, ones, None)
    slots = np.maximum(sources, targets)
    counts = np.array([len(slots)] if collator.flatten else given.counts)
    return Side(sources, slots, counts, width), Side(targets, slots, counts, width)


def _boundaries(collator: Collator, decoder: Decoder, source: Side, target: Side) -> dict[str, Any]:
    """Padding after a source or a target sees that sequence, and no token sees the padding."""
    sources = source.numbers()
    slots, form = torch.maximum(sources, target.numbers()), collator._mask_form
    positions = {POSITION_IDS: source.positions(), "decoder_position_ids": target.positions()}
    cells, dtype = torch.maximum(*positions.values()), collator.mask_dtype
    return {
        "attention_mask": attention_mask(
            slots, cells, False, collator._layers, form, dtype, sources
        ),
        "decoder_attention_mask": attention_mask(slots, cells, True, decoder.layers, form, dtype),
        **{name: positions[name] for name in positions if name in (collator._model_inputs or ())},
    }
