"""The batch of an encoder-decoder model.

transformers takes one `attention_mask` for the encoder and for cross-attention. Row `i` of it must
be right for cell `i` of both sides, so a packed sequence gets the same cells on both:

    input_ids   a a a b . . c c
    labels      A A . B B B C .
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from arrowpack.core.columns.schema import POSITION_IDS
from arrowpack.core.columns.segments import Segments
from arrowpack.options import IGNORE_INDEX
from arrowpack.torch.collate.batching.forms import Masked, Padded, segments_by_row
from arrowpack.torch.collate.batching.grid import Grid, add_kept
from arrowpack.torch.collate.batching.guards import check_two_streams, refuse_dropped_inputs
from arrowpack.torch.collate.batching.masks import Attention, attention_mask
from arrowpack.torch.collate.batching.recipe import ModelInputs, Recipe
from arrowpack.torch.collate.batching.rows import PackedRows
from arrowpack.torch.collate.results import DECODER_SEQUENCE_IDS, SEQUENCE_IDS


def seq2seq_batch(given: PackedRows, recipe: Recipe, inputs: ModelInputs) -> dict[str, Any]:
    settings = recipe.settings
    form = recipe.form
    decoder = inputs.decoder
    assert decoder is not None
    check_two_streams(given)
    refuse_dropped_inputs(given, set(settings.keep), inputs.names)
    labels, lengths = given.stream("labels")
    rows = segments_by_row(form, np.array(given.counts))
    width = settings.seq_length
    slots = np.maximum(given.lengths, lengths) if settings.packed else None
    source = Grid(Segments.of(given.lengths), rows, width, slots)
    target = Grid(Segments.of(lengths), rows, width if settings.packed else None, slots)
    batch: dict[str, Any] = {
        "input_ids": source.place(given.input_ids[given.is_token], settings.pad_token_id),
        "labels": target.place(labels, IGNORE_INDEX),
    }
    if isinstance(form, Masked):
        # Padding after a source or a target sees that sequence, and no token sees the padding.
        sources, targets = source.sequence_ids(), target.sequence_ids()
        owners = torch.maximum(sources, targets)
        source_positions = source.positions() * (sources >= 0)
        target_positions = target.positions() * (targets >= 0)
        cells = torch.maximum(source_positions, target_positions)
        encoding = Attention(False, inputs.layers, settings.mask_dtype)
        decoding = Attention(True, decoder.layers, settings.mask_dtype)
        sides = [
            ("", sources, source_positions, encoding),
            ("decoder_", owners, target_positions, decoding),
        ]
        for prefix, keys, positions, attention in sides:
            mask = attention_mask(owners, keys, cells, attention, form.encoding)
            batch[f"{prefix}attention_mask"] = mask
            if recipe.takes(prefix + POSITION_IDS):
                batch[prefix + POSITION_IDS] = positions
    else:
        batch |= Padded().inputs(source)
    if decoder.start is not None:
        batch["decoder_input_ids"] = target.place(decoder.shifted(labels, lengths), decoder.pad)
    if settings.sequence_ids:
        batch |= {SEQUENCE_IDS: source.sequence_ids(), DECODER_SEQUENCE_IDS: target.sequence_ids()}
    for name in settings.keep:
        if given.is_stream(name) and np.array_equal((stream := given.stream(name))[1], lengths):
            add_kept(batch, name, stream[0], True, target.place)
        else:
            values, per_token = given.kept(name)
            values = np.asarray(values)[given.is_token] if per_token else values
            add_kept(batch, name, values, per_token, source.place)
    return batch
