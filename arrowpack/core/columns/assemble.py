"""Applying a plan: each column is copied once, and gets new offsets."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arrowpack.core.columns.copying.blocks import block_count, block_ranges, build_blocks
from arrowpack.core.columns.copying.gather import Runs, gatherer_for
from arrowpack.core.columns.copying.kernels import INDEX_BITS
from arrowpack.core.columns.copying.scatter import Scatter
from arrowpack.core.columns.index import as_arrow, list_array
from arrowpack.core.columns.names import PREFIX_LENGTHS
from arrowpack.core.columns.padding import interleaved, pads_after
from arrowpack.core.columns.schema import POSITION_IDS, SEGMENT_IDS, SEQ_LENGTHS, added_name
from arrowpack.core.columns.sequences import Sequences
from arrowpack.core.planning.pack_plan import PackPlan
from arrowpack.util.arrays import Ints, offsets_of, ranges

_INDEX_BYTES = 64  # the size of a block's temporary arrays, per piece


@dataclass
class Assembly:
    """The packs that `plan` makes of `sequences`."""

    sequences: Sequences
    plan: PackPlan
    numbers: Ints | int = 0
    """For `row_index`: the number of each row, or of the first if the others follow it."""

    def __post_init__(self) -> None:
        plan = self.plan
        self._streams = [
            Assembly(sequences, PackPlan(pieces, plan.order, plan.offsets))
            for sequences, pieces in self.sequences.stream_pieces(plan.pieces)
        ]

    def batches(self) -> Iterator[pa.RecordBatch]:
        """In bounded memory."""
        return build_blocks(partial(self._block, None), self._row_ranges(*self._byte_costs(())))

    def table(self, on_progress: Callable[[float], object] | None = None) -> pa.Table:
        """All at once. `on_progress` gets the fraction that is done."""
        plan, scatter = self.plan, Scatter(self.sequences, self.plan)
        per_token, per_piece = self._byte_costs(scatter.gatherers)
        rest = plan.tokens * per_token + len(plan.order) * per_piece
        for done in scatter.run():
            if on_progress:
                on_progress(done / (scatter.bytes + rest))
        batches, packs = [], 0
        row_ranges = self._row_ranges(per_token, per_piece, scatter.edges[1:-1])
        for batch in build_blocks(partial(self._block, scatter), row_ranges):
            batches.append(batch)
            packs += len(batch)
            if on_progress:
                on_progress((scatter.bytes + rest * packs / len(plan)) / (scatter.bytes + rest))
        return pa.Table.from_batches(batches, self.sequences.roles.packed)

    def _byte_costs(self, copied: Collection[str]) -> tuple[float, float]:
        """The bytes that a block makes for each token, and for each piece."""
        roles, columns = self.sequences.roles, self.sequences.columns
        tokens = sum(columns[n].gatherer.value_bytes for n in roles.tokens if n not in copied)
        carried = sum(columns[name].gatherer.value_bytes for name in roles.carried)
        added = roles.adds_positions + self.sequences.options.pads
        return tokens + 4 * added, carried + _INDEX_BYTES

    def _row_ranges(
        self, per_token: float, per_piece: float, edges: Sequence[int] = ()
    ) -> list[tuple[int, int]]:
        """The packs of each block. A block also ends at each of `edges`."""
        plan, options = self.plan, self.sequences.options
        most = len(plan) * options.seq_length if options.pads else plan.tokens
        size = most * per_token + len(plan.order) * per_piece
        if not (edges or self._streams) and block_count(size) == 1:
            return [(0, len(plan))]
        sizes = self._pack_bytes(per_token, per_piece)
        for stream in self._streams:
            sizes += stream._pack_bytes(*stream._byte_costs(()))
        return block_ranges(sizes, edges)

    def _pack_bytes(self, per_token: float, per_piece: float) -> NDArray[np.float64]:
        widths = self.plan.widths(self.sequences.options).astype(np.float64)
        return widths * per_token + np.diff(self.plan.offsets) * per_piece

    def _block(self, scatter: Scatter | None, start: int, stop: int) -> pa.RecordBatch:
        sequences, plan = self.sequences, self.plan
        roles, options = sequences.roles, sequences.options
        first, last = plan.offsets[start], plan.offsets[stop]
        output_offsets = plan.output_offsets[first : last + 1]
        lengths = output_offsets[1:] - output_offsets[:-1]
        piece_offsets = plan.offsets[start : stop + 1] - first
        token_offsets = output_offsets[piece_offsets] - output_offsets[0]
        pads = pads_after(lengths, piece_offsets, options) if options.pads else None
        if pads is not None:
            token_offsets += offsets_of(pads)[piece_offsets]
        total = int(token_offsets[-1])

        per_token = {} if scatter is None else scatter.values(int(output_offsets[0]), total)
        per_piece = {SEQ_LENGTHS: as_arrow(lengths.astype(np.int32))}
        shared = None if plan.shared is None else plan.shared[plan.order[first:last]]
        if shared is not None:
            per_piece[PREFIX_LENGTHS] = as_arrow(shared.astype(np.int32))
        if len(per_token) < len(sequences.columns) or options.row_index is not None:
            pieces = plan.stored.take(plan.order[first:last])
            fragments = sequences.fragments(pieces)
            for name in roles.tokens:
                if name not in per_token:
                    per_token[name] = sequences.tokens(name, fragments, total, pads)
            for name in roles.carried:
                per_piece[name] = sequences.columns[name].at(pieces.rows)
            if options.row_index is not None:
                per_piece[options.row_index] = as_arrow(self._numbers(pieces.rows))
        if roles.adds_positions:
            per_token[POSITION_IDS] = _positions(
                lengths, shared, pads, total, options.position_start
            )
        if pads is not None:
            per_token[SEGMENT_IDS] = _segments(lengths, pads, piece_offsets)
        per_token[roles.stored_column] = per_token.pop(roles.column)

        types, arrays = roles.packed_types, {}
        for offsets, columns in ((token_offsets, per_token), (piece_offsets, per_piece)):
            for name, values in columns.items():
                arrays[name] = list_array(types[name], offsets, values)
        for stream in self._streams:
            block = stream._block(None, start, stop)
            stream_column = stream.sequences.roles.column
            for name in block.column_names:
                new_name = name if name == stream_column else added_name(stream_column, name)
                arrays[new_name] = block[name]
        return pa.RecordBatch.from_arrays([arrays[name] for name in types], schema=roles.packed)

    def _numbers(self, rows: Ints) -> Ints:
        return rows + self.numbers if isinstance(self.numbers, int) else self.numbers[rows]


def _positions(
    lengths: Ints, shared: Ints | None, pads: Ints | None, total: int, start: int
) -> pa.Array:
    """Every piece's positions are copied from one `arange`, after those of its shared prefix.

    Padding gets zeros. To a model that finds boundaries by position, each pad token is then a
    sequence of its own, which attends to nothing and has no target.
    """
    locations = np.zeros(len(lengths), np.int64) if shared is None else shared
    chunks = [as_arrow(np.arange(start, start + (locations + lengths).max(), dtype=np.int32))]
    if pads is not None:
        chunks.append(as_arrow(np.zeros(pads.max(), np.int32)))
        locations = interleaved(locations, 1 << INDEX_BITS, len(pads))
        lengths = interleaved(lengths, pads, len(pads))
    return gatherer_for(chunks, chunks[0].type).gather(Runs(locations, lengths, total))


def _segments(lengths: Ints, pads: Ints, offsets: Ints) -> pa.Array:
    counts = np.diff(offsets)
    numbers = interleaved(ranges(np.ones_like(counts), counts), 0, len(pads)).astype(np.int32)
    return as_arrow(np.repeat(numbers, interleaved(lengths, pads, len(pads))))
