"""The batch of an encoder-decoder model.

transformers takes one `attention_mask` for the encoder and for cross-attention. Row `i` of it must
be right for cell `i` of both sides, so a packed sequence gets the same cells on both:

    input_ids   a a a b . . c c
    labels      A A . B B B C .
"""

from __future__ import annotations

from typing import Any

import numpy as np

from arrowpack.columns.schema import POSITION_IDS
from arrowpack.columns.segments import Segments
from arrowpack.options import IGNORE_INDEX
from arrowpack.torch.batching.batch import add_kept, drop_unused
from arrowpack.torch.batching.grid import Grid
from arrowpack.torch.batching.guards import check_two_streams, refuse_dropped_inputs
from arrowpack.torch.batching.masks import Attention
from arrowpack.torch.batching.rows import PackedRows
from arrowpack.torch.batching.settings import Settings, Traits, form_of
from arrowpack.torch.results import DECODER_SEQUENCE_IDS, SEQUENCE_IDS


def seq2seq_batch(settings: Settings, traits: Traits, given: PackedRows) -> dict[str, Any]:
    check_two_streams(given)
    refuse_dropped_inputs(given, set(settings.keep), traits.inputs)
    form, decoder, width = form_of(settings, traits), traits.decoder, settings.seq_length
    assert decoder is not None
    (labels, lengths), rows = given.stream("labels"), form.rows(np.array(given.counts))
    slots = np.maximum(given.lengths, lengths) if form.packed else None
    source = Grid(Segments.of(given.lengths), rows, width, slots)
    target = Grid(Segments.of(lengths), rows, width if form.packed else None, slots)
    encoding = Attention(False, traits.layers, settings.mask_dtype)
    decoding = Attention(True, decoder.layers, settings.mask_dtype)
    batch: dict[str, Any] = {
        "input_ids": source.place(given.input_ids[given.is_token], settings.pad_token_id),
        "labels": target.place(labels, IGNORE_INDEX),
        **form.seq2seq_inputs(source, target, encoding, decoding),
    }
    drop_unused(batch, traits, POSITION_IDS, "decoder_position_ids")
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
