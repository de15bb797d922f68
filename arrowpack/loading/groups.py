"""The row groups of one packed output, read one at a time and checked."""

from __future__ import annotations

import zlib
from collections import OrderedDict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from arrowpack.columns.index import as_numpy, is_list
from arrowpack.columns.schema import (
    POSITION_IDS,
    SEGMENT_IDS,
    SEQ_LENGTHS,
    added_name,
    packed_column,
    recorded_tokens,
    streams_in,
)
from arrowpack.columns.sizes import fixed_size
from arrowpack.errors import InvalidValueError
from arrowpack.formats.base import File, reading
from arrowpack.storage.footer import footer_bytes
from arrowpack.storage.manifest import checksum_of
from arrowpack.storage.packed import PackedOutput
from arrowpack.util.threads import map_in_order

Pack = dict[str, NDArray[Any]]

_FOOTERS_KEPT = 256
_NOTHING: NDArray[Any] = np.empty(0)


class RowGroup:
    def __init__(self, columns: dict[str, pa.Array], names: list[str], position_start: int) -> None:
        """`position_ids` may be in `names` alone. Computing it is faster than decoding it."""
        self._names, self._position_start = names, position_start
        self._columns = {
            name: (as_numpy(lists.offsets).tolist(), _values(lists.values))
            for name, lists in columns.items()
        }

    def __getitem__(self, row: int) -> Pack:
        pack = dict.fromkeys(self._names, _NOTHING)
        for name, (offsets, values) in self._columns.items():
            pack[name] = values[offsets[row] : offsets[row + 1]].copy()
        if pack.get(POSITION_IDS) is _NOTHING:
            lengths = pack[SEQ_LENGTHS]
            ends, start = np.add.accumulate(lengths, dtype=np.int32), self._position_start
            pack[POSITION_IDS] = positions = np.arange(start, start + int(ends[-1]), dtype=np.int32)
            positions -= (ends - lengths).repeat(lengths)
        return pack


def _values(values: pa.Array) -> NDArray[Any]:
    if pa.types.is_primitive(values.type) and not values.null_count:
        return as_numpy(values)
    return np.fromiter(values.to_pylist(), object, len(values))


class RowGroups:
    """Holds no open file, so it can be forked and pickled."""

    def __init__(self, packed: PackedOutput) -> None:
        packed.require_intact(names=())
        self.packed, self._files = packed, packed.files()
        # Jobs of release 0.1.0 wrote no page checksums.
        self._unchecked = set(range(0 if packed.settings.splits_files else len(packed.parts)))
        self._footers: OrderedDict[int, pq.FileMetaData] = OrderedDict()
        described = map_in_order(self._describe, range(len(self._files)))
        schemas, rows, values, sizes = zip(*described, strict=True)
        self.schema: pa.Schema = schemas[0]
        expected = [part.packs for part in packed.parts] or [packed.report.packs]
        for file, schema, found, packs in zip(self._files, schemas, rows, expected, strict=True):
            if sum(found) != packs or not schema.equals(self.schema):
                raise _changed(file)
        added = self.schema.names[self.schema.get_field_index(SEQ_LENGTHS) :]
        self._rebuilt = POSITION_IDS if POSITION_IDS in added and SEGMENT_IDS not in added else None
        self.rows = np.array([count for counts in rows for count in counts], np.int64)
        stored = np.array([count for counts in values for count in counts], np.int64)
        mean = packed.report.tokens_out // max(packed.report.packs, 1)
        self.fills = np.where(stored, stored // np.maximum(self.rows, 1), max(mean, 1))
        """The mean length of a pack in each row group, or in the whole output if unknown."""
        self.mean_bytes = max(sum(sizes), _token_bytes(self.schema, packed)) / max(
            len(self.rows), 1
        )
        self._firsts = np.cumsum([0, *map(len, rows)])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_footers": OrderedDict()}

    def read(self, group: int) -> RowGroup:
        part = int(np.searchsorted(self._firsts, group, "right")) - 1
        if part in self._unchecked:
            self._require_unchanged(part)
            self._unchecked.discard(part)
        file = self._files[part]
        with reading(file), file.open() as stream:
            if stream.size() != file.size:
                raise InvalidValueError(f"{file.name} changed after the dataset was opened.")
            metadata = self._footers.pop(part, None) or self._footer(part, stream).metadata
            parquet = pq.ParquetFile(stream, metadata=metadata, page_checksum_verification=True)
            self._footers[part] = parquet.metadata
            if len(self._footers) > _FOOTERS_KEPT:
                self._footers.popitem(last=False)
            number = group - self._firsts[part]
            paths = parquet.reader.column_paths
            leaves = [leaf for leaf, path in enumerate(paths) if path[0] != self._rebuilt]
            table = parquet.reader.read_row_group(number, leaves, use_threads=False)
            columns = dict(zip(table.column_names, map(_one_chunk, table.columns), strict=True))
            _require_all_values(columns, parquet.metadata.row_group(number), leaves)
        return RowGroup(columns, self.schema.names, self.packed.settings.options.position_start)

    def _require_unchanged(self, part: int) -> None:
        file, parts = self._files[part], self.packed.parts
        if parts and checksum_of(file) != parts[part].sha256:
            raise _changed(file)

    def _footer(self, part: int, stream: pa.NativeFile) -> pq.ParquetFile:
        stored, parts = footer_bytes(stream), self.packed.parts
        if parts and parts[part].footer_crc32 not in (None, zlib.crc32(stored)):
            raise _changed(self._files[part])
        return pq.ParquetFile(pa.BufferReader(stored))

    def _describe(self, part: int) -> tuple[pa.Schema, list[int], list[int], int]:
        """The schema, each row group's rows and tokens, and their bytes before compression.

        The tokens are 0 unless the footer has a checksum: pyarrow aborts the process if the
        metadata of a column is damaged.
        """
        with reading(file := self._files[part]), file.open() as stream:
            parquet = self._footer(part, stream)
            schema, parts = parquet.schema_arrow, self.packed.parts
            groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
        tokens = [0] * len(groups)
        if parts and parts[part].footer_crc32 is not None:
            columns = [path[0] for path in parquet.reader.column_paths]
            leaf = columns.index(packed_column(schema, self.packed.settings.options))
            tokens = [group.column(leaf).num_values for group in groups]
        size = sum(group.total_byte_size for group in groups)
        return schema, [group.num_rows for group in groups], tokens, size


def _changed(file: File) -> InvalidValueError:
    return InvalidValueError(
        f"{file.name} has changed since it was written. Run the command that packed it again."
    )


def _one_chunk(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _require_all_values(
    columns: dict[str, pa.Array], stored: pq.RowGroupMetaData, leaves: list[int]
) -> None:
    """Checksums don't cover a page's header, and a wrong count there cuts the last row short."""
    found = [count for column in columns.values() for count in _leaf_counts(column)]
    expected = [stored.column(leaf).num_values for leaf in leaves]
    if set(map(len, columns.values())) != {stored.num_rows} or found != expected:
        raise pa.ArrowInvalid("a row group has lost values")


def _leaf_counts(array: pa.Array) -> list[int]:
    """As Parquet counts values: a null and an empty list are one each."""
    if isinstance(array, pa.ExtensionArray):
        return _leaf_counts(array.storage)
    if pa.types.is_struct(array.type):
        return [count for field in array.flatten() for count in _leaf_counts(field)]
    if pa.types.is_map(array.type):
        array = array.cast(pa.list_(array.type.field(0)))
    if not is_list(array.type):
        return [len(array)]
    if type(array.type) is pa.ListType and not array.null_count:  # the same, but faster
        offsets = as_numpy(array.offsets)
        empty = np.count_nonzero(offsets[1:] == offsets[:-1])
        return [
            count + int(empty) for count in _leaf_counts(array.values[offsets[0] : offsets[-1]])
        ]
    empty = len(array) - np.count_nonzero(as_numpy(array.value_lengths().fill_null(0)))
    return [count + int(empty) for count in _leaf_counts(array.flatten())]


def _token_bytes(schema: pa.Schema, packed: PackedOutput) -> int:
    """The size of the token columns in memory. Encoding can make them much smaller in a file."""
    options, report = packed.settings.options, packed.report
    names = {*(recorded_tokens(schema) or ()), POSITION_IDS, SEGMENT_IDS}
    totals = dict.fromkeys(
        names, report.packs * options.seq_length if options.pad else report.tokens_out
    )
    for name in streams_in(schema):
        use = report.budgets[name]
        own = name, added_name(name, POSITION_IDS), added_name(name, SEGMENT_IDS)
        totals |= dict.fromkeys(own, report.packs * use.capacity if options.pad else use.total_out)
    return sum(
        totals[field.name] * (fixed_size(field.type.value_type) or 0)
        for field in schema
        if field.name in totals
    )
