"""The row groups of packed outputs, as NumPy arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arrowpack.core.columns.index import as_numpy
from arrowpack.core.columns.names import PREFIX_LENGTHS
from arrowpack.core.columns.schema import (
    POSITION_IDS,
    SEGMENT_IDS,
    SEQ_LENGTHS,
    added_name,
    recorded_tokens,
    stored_name,
    streams_in,
)
from arrowpack.core.columns.sizes import fixed_size
from arrowpack.sources.base import File, reading
from arrowpack.storage.pack_reader import PackReader, changed
from arrowpack.storage.packed_output import PackedOutput
from arrowpack.util.arrays import Ints
from arrowpack.util.jit import kernel
from arrowpack.util.threads import map_in_order

Pack = dict[str, NDArray[Any]]

_NOT_DECODED: NDArray[Any] = np.empty(0)
"""Keeps a column's place in a pack until its values are there."""


class RowGroup:
    """One decoded row group. `group[row]` is a copy of that pack."""

    def __init__(self, table: pa.Table, names: list[str], position_start: int) -> None:
        """The table may lack `position_ids`. Computing them is faster than decoding them."""
        self._names = names
        self._position_start = position_start
        self._columns = {
            name: (as_numpy(lists.offsets).tolist(), _values(lists.values))
            for name, column in zip(table.column_names, table.columns, strict=True)
            for lists in column.chunks
        }

    def __getitem__(self, row: int) -> Pack:
        pack = dict.fromkeys(self._names, _NOT_DECODED)
        for name, (offsets, values) in self._columns.items():
            pack[name] = values[offsets[row] : offsets[row + 1]].copy()
        if pack.get(POSITION_IDS) is _NOT_DECODED:
            pack[POSITION_IDS] = _positions(pack[SEQ_LENGTHS], self._position_start)
        return pack


def decoded_columns(packed: PackedOutput, stored: list[str]) -> set[str]:
    """The stored columns to decode. `position_ids` is left out if `RowGroup` can compute it."""
    if packed.is_saved:  # the user may have changed the positions
        return set(stored)
    added = stored[stored.index(SEQ_LENGTHS) :]
    is_computed = POSITION_IDS in added and {SEGMENT_IDS, PREFIX_LENGTHS}.isdisjoint(added)
    if is_computed:
        return set(stored) - {POSITION_IDS}
    return set(stored)


@kernel
def _positions(lengths: NDArray[np.int32], start: int) -> NDArray[np.int32]:
    lengths = np.maximum(lengths, 0)
    positions = np.empty(lengths.sum(), np.int32)
    at = 0
    for length in lengths:
        piece = positions[at : at + length]
        at += length
        for step in range(length):
            piece[step] = start + step
    return positions


def _values(values: pa.Array) -> NDArray[Any]:
    if pa.types.is_primitive(values.type) and not values.null_count:
        return as_numpy(values)
    return np.fromiter(values.to_pylist(), object, len(values))


class _Footer(NamedTuple):
    """What the footer of a part says."""

    schema: pa.Schema
    rows: list[int]
    tokens: list[int]
    """For each row group, as `rows`. They are 0 if they are unknown."""
    size: int
    """The bytes before compression."""


class RowGroups:
    """The row groups of all parts of these outputs, numbered from 0."""

    def __init__(self, outputs: Sequence[PackedOutput]) -> None:
        self.outputs = outputs
        self.packs = sum(packed.report.packs for packed in outputs)
        self.tokens = sum(packed.report.tokens_out for packed in outputs)
        self._reader = PackReader.of(*outputs)
        parts = [(packed, number) for packed in outputs for number in range(len(packed.parts) or 1)]
        footers = list(map_in_order(lambda at: self._footer(at, *parts[at]), range(len(parts))))
        self._first_groups = np.cumsum([0, *(len(footer.rows) for footer in footers)])
        self.rows = np.array([count for footer in footers for count in footer.rows], np.int64)
        """The number of packs in each row group."""
        self.columns: list[tuple[PackedOutput, list[str]]] = []
        """For each part, its output and its stored columns."""
        fills = []
        total_bytes = 0
        unread = zip(self._reader.files, footers, strict=True)
        for packed in outputs:
            its_parts = dict(islice(unread, len(packed.parts) or 1))
            schema = _checked_schema(packed, its_parts)
            self.columns += [(packed, schema.names)] * len(its_parts)
            fills += [_fills(packed, footer) for footer in its_parts.values()]
            stored_bytes = sum(footer.size for footer in its_parts.values())
            total_bytes += max(stored_bytes, _token_bytes(schema, packed))
        self.fills = np.concatenate(fills)
        """The mean length of a pack in each row group, or in its whole output if unknown."""
        self.mean_bytes = total_bytes / max(len(self.rows), 1)
        """The mean size of a row group in memory."""

    def read(self, group: int) -> RowGroup:
        part = int(np.searchsorted(self._first_groups, group, "right")) - 1
        packed, names = self.columns[part]
        number = group - self._first_groups[part]
        table = self._reader.row_group(part, number, decoded_columns(packed, names))
        return RowGroup(table, names, packed.settings.options.position_start)

    def _footer(self, part: int, packed: PackedOutput, number: int) -> _Footer:
        """The footer of a part, which has this `number` in its output.

        The tokens are 0 unless the footer has a checksum: pyarrow aborts the process if the
        metadata of a column is damaged.
        """
        parquet = self._reader.footer(part)
        with reading(self._reader.files[part]):
            schema = self._reader.schema_of(part) if packed.is_saved else parquet.schema_arrow
            groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
        tokens = [0] * len(groups)
        if packed.parts and packed.parts[number].footer_crc32 is not None:
            columns = [path[0] for path in parquet.reader.column_paths]
            leaf = columns.index(stored_name(packed.token_column(schema), packed.settings.options))
            tokens = [group.column(leaf).num_values for group in groups]
        size = sum(group.total_byte_size for group in groups)
        return _Footer(schema, [group.num_rows for group in groups], tokens, size)


def _checked_schema(packed: PackedOutput, footers: Mapping[File, _Footer]) -> pa.Schema:
    """The schema of an output's parts. Each part must have it, and its recorded packs."""
    schema = next(iter(footers.values())).schema
    expected = [part.packs for part in packed.parts] or [packed.report.packs]
    for (file, footer), packs in zip(footers.items(), expected, strict=True):
        if sum(footer.rows) != packs or not footer.schema.equals(schema):
            raise changed(file)
    return schema


def _fills(packed: PackedOutput, footer: _Footer) -> Ints:
    mean = max(_stored_tokens(packed) // max(packed.report.packs, 1), 1)
    tokens = np.array(footer.tokens, np.int64)
    rows = np.array(footer.rows, np.int64)
    return np.where(tokens, tokens // np.maximum(rows, 1), mean)


def _stored_tokens(packed: PackedOutput) -> int:
    return packed.report.tokens_out - packed.report.tokens_shared


def _token_bytes(schema: pa.Schema, packed: PackedOutput) -> int:
    """The size of the token columns in memory. Encoding can make them much smaller in a file."""
    options = packed.settings.options
    report = packed.report
    names = {*(recorded_tokens(schema) or ()), POSITION_IDS, SEGMENT_IDS}
    tokens = report.packs * options.seq_length if options.pad else _stored_tokens(packed)
    totals = dict.fromkeys(names, tokens)
    for name in streams_in(schema):
        use = report.budgets[name]
        stream_columns = name, added_name(name, POSITION_IDS), added_name(name, SEGMENT_IDS)
        stream_tokens = report.packs * use.capacity if options.pad else use.total_out
        totals |= dict.fromkeys(stream_columns, stream_tokens)
    return sum(
        totals[field.name] * (fixed_size(field.type.value_type) or 0)
        for field in schema
        if field.name in totals
    )
