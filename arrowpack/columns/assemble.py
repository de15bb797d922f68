"""Applying a layout: each column is copied once, and new offsets are laid over it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from arrowpack.columns.blocks import block_count, build_blocks, spans_of
from arrowpack.columns.gather import Runs, source_of
from arrowpack.columns.index import list_array, wrap
from arrowpack.columns.kernels import INDEX_BITS
from arrowpack.columns.padding import interleaved, pads_after
from arrowpack.columns.scatter import Scatter
from arrowpack.columns.schema import POSITION_IDS, SEGMENT_IDS, SEQ_LENGTHS
from arrowpack.columns.sequences import Sequences
from arrowpack.jit import Ints, offsets_of, ranges
from arrowpack.planning.layout import Layout

_INDEX_BYTES = 64  # a piece's share of the arrays that a block is worked out in


@dataclass
class Assembly:
    """The packs that `layout` makes of `sequences`."""

    sequences: Sequences
    layout: Layout
    numbers: Ints | int = 0
    """For `row_index`: the number of each row, or of the first if the others follow it."""

    def batches(self) -> Iterator[pa.RecordBatch]:
        """In bounded memory."""
        return build_blocks(partial(self._block, None), self._spans(*self._weights(())))

    def table(self, on_progress: Callable[[float], object] = float) -> pa.Table:
        """All at once. `on_progress` is told the share that is done."""
        layout, scatter = self.layout, Scatter(self.sequences, self.layout)
        per_token, per_piece = self._weights(scatter.sources)
        rest = layout.tokens * per_token + len(layout.order) * per_piece
        for done in scatter.run():
            on_progress(done / (scatter.bytes + rest))
        batches, packs = [], 0
        cuts = {pack for span in self._spans(per_token, per_piece) for pack in span}
        spans = list(pairwise(sorted(cuts.union(scatter.edges))))
        for batch in build_blocks(partial(self._block, scatter), spans):
            batches.append(batch)
            packs += len(batch)
            on_progress((scatter.bytes + rest * packs / len(layout)) / (scatter.bytes + rest))
        return pa.Table.from_batches(batches, self.sequences.roles.packed)

    def _weights(self, copied: Collection[str]) -> tuple[float, float]:
        """The bytes that a block makes for each token, and for each piece."""
        roles, columns = self.sequences.roles, self.sequences.columns
        tokens = sum(columns[n].source.value_bytes for n in roles.tokens if n not in copied)
        carried = sum(columns[name].source.value_bytes for name in roles.carried)
        added = roles.adds_positions + self.sequences.options.pads
        return tokens + 4 * added, carried + _INDEX_BYTES

    def _spans(self, per_token: float, per_piece: float) -> list[tuple[int, int]]:
        layout, options = self.layout, self.sequences.options
        most = len(layout) * options.seq_length if options.pads else layout.tokens
        if block_count(most * per_token + len(layout.order) * per_piece) == 1:
            return [(0, len(layout))]
        return spans_of(layout.widths(options) * per_token + np.diff(layout.offsets) * per_piece)

    def _block(self, scatter: Scatter | None, start: int, stop: int) -> pa.RecordBatch:
        sequences, layout = self.sequences, self.layout
        roles, options = sequences.roles, sequences.options
        first, last = layout.offsets[start], layout.offsets[stop]
        places = layout.places[first : last + 1]
        lengths = places[1:] - places[:-1]
        piece_offsets = layout.offsets[start : stop + 1] - first
        token_offsets = places[piece_offsets] - places[0]
        pads = pads_after(lengths, piece_offsets, options) if options.pads else None
        if pads is not None:
            token_offsets += offsets_of(pads)[piece_offsets]
        total = int(token_offsets[-1])

        per_token = {} if scatter is None else scatter.values(int(places[0]), total)
        per_piece = {SEQ_LENGTHS: wrap(lengths.astype(np.int32))}
        if len(per_token) < len(sequences.columns) or options.row_index is not None:
            pieces = layout.pieces.take(layout.order[first:last])
            spans = sequences.spans(pieces)
            for name in roles.tokens:
                if name not in per_token:
                    per_token[name] = sequences.tokens(name, spans, total, pads)
            for name in roles.carried:
                per_piece[name] = sequences.columns[name].at(pieces.rows)
            if options.row_index is not None:
                per_piece[options.row_index] = wrap(self._numbers(pieces.rows))
        if roles.adds_positions:
            per_token[POSITION_IDS] = _positions(lengths, pads, total, options.position_start)
        if pads is not None:
            per_token[SEGMENT_IDS] = _segments(lengths, pads, piece_offsets)

        arrays = [
            list_array(kind, token_offsets, per_token[name])
            if name in per_token
            else list_array(kind, piece_offsets, per_piece[name])
            for name, kind in roles.packed_types
        ]
        return pa.RecordBatch.from_arrays(arrays, schema=roles.packed)

    def _numbers(self, rows: Ints) -> Ints:
        return rows + self.numbers if isinstance(self.numbers, int) else self.numbers[rows]


def _positions(lengths: Ints, pads: Ints | None, total: int, start: int) -> pa.Array:
    """Every piece's positions are a copy of the start of one ramp.

    Padding gets zeros. To a model that finds boundaries by position, each pad token is then a
    sequence of its own, which attends to nothing and has no target.
    """
    chunks = [wrap(np.arange(start, start + lengths.max(), dtype=np.int32))]
    locations = np.zeros(len(lengths), np.int64)
    if pads is not None:
        chunks.append(wrap(np.zeros(pads.max(), np.int32)))
        locations = interleaved(locations, 1 << INDEX_BITS, len(pads))
        lengths = interleaved(lengths, pads, len(pads))
    return source_of(chunks, chunks[0].type).gather(Runs(locations, lengths, total))


def _segments(lengths: Ints, pads: Ints, offsets: Ints) -> pa.Array:
    counts = np.diff(offsets)
    numbers = interleaved(ranges(np.ones_like(counts), counts), 0, len(pads)).astype(np.int32)
    return wrap(np.repeat(numbers, interleaved(lengths, pads, len(pads))))
