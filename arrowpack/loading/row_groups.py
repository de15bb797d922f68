"""The row groups of one packed output, as NumPy arrays."""

from __future__ import annotations

from typing import Any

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
from arrowpack.sources.base import reading
from arrowpack.storage.pack_reader import PackReader, changed
from arrowpack.storage.packed_output import PackedOutput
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


def decoded_columns(stored: list[str]) -> set[str]:
    """The stored columns to decode. `position_ids` is left out if `RowGroup` can compute it."""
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


class RowGroups:
    """The row groups of all parts of an output, numbered from 0."""

    def __init__(self, packed: PackedOutput) -> None:
        self.packed = packed
        self._reader = PackReader.of(packed)
        files = self._reader.files
        described = map_in_order(self._describe, range(len(files)))
        schemas, rows, tokens, sizes = zip(*described, strict=True)
        self.schema: pa.Schema = schemas[0]
        expected = [part.packs for part in packed.parts] or [packed.report.packs]
        for file, schema, found, packs in zip(files, schemas, rows, expected, strict=True):
            if sum(found) != packs or not schema.equals(self.schema):
                raise changed(file)
        self._decoded = decoded_columns(self.schema.names)
        self.rows = np.array([count for counts in rows for count in counts], np.int64)
        """The number of packs in each row group."""
        group_tokens = np.array([count for counts in tokens for count in counts], np.int64)
        mean = _stored_tokens(packed) // max(packed.report.packs, 1)
        self.fills = np.where(group_tokens, group_tokens // np.maximum(self.rows, 1), max(mean, 1))
        """The mean length of a pack in each row group, or in the whole output if unknown."""
        total_bytes = max(sum(sizes), _token_bytes(self.schema, packed))
        self.mean_bytes = total_bytes / max(len(self.rows), 1)
        """The mean size of a row group in memory."""
        self._first_groups = np.cumsum([0, *map(len, rows)])

    def read(self, group: int) -> RowGroup:
        part = int(np.searchsorted(self._first_groups, group, "right")) - 1
        table = self._reader.row_group(part, group - self._first_groups[part], self._decoded)
        return RowGroup(table, self.schema.names, self.packed.settings.options.position_start)

    def _describe(self, part: int) -> tuple[pa.Schema, list[int], list[int], int]:
        """The schema, each row group's rows and tokens, and their bytes before compression.

        The tokens are 0 unless the footer has a checksum: pyarrow aborts the process if the
        metadata of a column is damaged.
        """
        parquet = self._reader.footer(part)
        parts = self.packed.parts
        with reading(self._reader.files[part]):
            schema = parquet.schema_arrow
            groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
        tokens = [0] * len(groups)
        if parts and parts[part].footer_crc32 is not None:
            columns = [path[0] for path in parquet.reader.column_paths]
            leaf = columns.index(
                stored_name(self.packed.token_column(schema), self.packed.settings.options)
            )
            tokens = [group.column(leaf).num_values for group in groups]
        size = sum(group.total_byte_size for group in groups)
        return schema, [group.num_rows for group in groups], tokens, size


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
