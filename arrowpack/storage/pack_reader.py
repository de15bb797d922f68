"""The reader of stored packs, for the loader and for every command."""

from __future__ import annotations

import sys
import zlib
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from arrowpack.core.columns.index import as_numpy, is_list
from arrowpack.errors import InvalidValueError, counting_rows_from, naming
from arrowpack.sources.base import File, Tick, Unit, reading
from arrowpack.storage.footer import footer_bytes
from arrowpack.storage.manifest import PartRecord, checksum_of
from arrowpack.storage.packed_output import PackedOutput, require_all_intact
from arrowpack.storage.saved_packs import SavedPacks
from arrowpack.util.threads import map_in_order

Columns = Sequence[str] | None


class PackBatch(NamedTuple):
    file: File
    first_row: int
    table: pa.Table

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Give errors about the table the file's name, and the row's number in the file."""
        with naming(self.file.name), counting_rows_from(self.first_row):
            yield


class Footers:
    """A cache of recent footers.

    A parsed footer takes several times its stored bytes, so the parsed ones have a second limit.
    """

    def __init__(self, count: int = 256, parsed_bytes: int = sys.maxsize) -> None:
        self._count = count
        self._parsed_bytes = parsed_bytes
        self._stored: OrderedDict[File, bytes] = OrderedDict()
        self._parsed: dict[File, tuple[pq.FileMetaData, int]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Footers, (self._count, self._parsed_bytes)

    def get(self, file: File, read: Callable[[], bytes]) -> pq.FileMetaData:
        """The file's parsed footer. `read` gives its bytes, if they aren't in the cache.

        Threads may call this at once. It takes no lock, because a fork could inherit a held lock.
        """
        stored = self._stored.pop(file, None) or read()
        self._stored[file] = stored  # now it is the newest entry
        if len(self._stored) > self._count:
            oldest, _ = self._stored.popitem(last=False)
            self._parsed.pop(oldest, None)
        if (cached := self._parsed.get(file)) is not None:
            return cached[0]
        metadata = pq.read_metadata(pa.BufferReader(stored))
        # Lanes take turns, so evicting the oldest would evict the one that is needed next.
        if sum(size for _, size in list(self._parsed.values())) < self._parsed_bytes:
            self._parsed[file] = metadata, len(stored)
        return metadata


class PackReader:
    """Reads packs a row group at a time. It holds no open file, so it can fork and pickle."""

    def __init__(
        self,
        files: Sequence[File],
        outputs: Sequence[PackedOutput] = (),
        footers: Footers | None = None,
    ) -> None:
        """With `outputs`, the files are their parts, and are checked against their manifests."""
        self.files = files
        self._outputs: dict[File, PackedOutput] = {}
        self._records: dict[File, PartRecord] = {}
        self._unchecked: set[File] = set()
        """The parts whose whole checksum must be compared before their first read."""
        remaining = iter(files)
        for packed in outputs:
            its_files = list(islice(remaining, len(packed.parts) or 1))
            self._outputs |= dict.fromkeys(its_files, packed)
            if packed.parts:
                self._records.update(zip(its_files, packed.parts, strict=True))
                if not packed.settings.splits_files:  # 0.1 wrote no page checksums
                    self._unchecked.update(its_files)
        self._numbers = {file: number for number, file in enumerate(files)}
        self._footers = footers or Footers()

    @classmethod
    def of(cls, *outputs: PackedOutput) -> PackReader:
        """One reader for the parts of all these outputs, in order."""
        require_all_intact(outputs, names=())
        return cls([file for packed in outputs for file in packed.part_files()], outputs)

    @cached_property
    def schema(self) -> pa.Schema:
        return self.schema_of(0)

    def schema_of(self, part: int) -> pa.Schema:
        """The schema of the tables that are read from a part."""
        packed = self._outputs.get(self.files[part])
        return packed.schema if isinstance(packed, SavedPacks) else self.footer(part).schema_arrow

    def units(self, columns: Columns = None) -> list[Unit]:
        """All row groups that have packs, with the size of these columns."""

        def describe(file: File) -> list[Unit]:
            self.footer(self._numbers[file])  # pyarrow aborts on some damaged footers
            with reading(file):
                return file.format.describe(file, columns)[1]

        return [unit for units in map_in_order(describe, self.files) for unit in units]

    def batches(
        self, units: Iterable[Unit], columns: Columns = None, tick: Tick = lambda *_: None
    ) -> Iterator[PackBatch]:
        for unit in units:
            row = unit.first_row
            for table in self._tables(unit, columns, tick):
                yield PackBatch(unit.file, row, table)
                row += len(table)

    def _tables(self, unit: Unit, columns: Columns, tick: Tick) -> Iterator[pa.Table]:
        tick(unit.size, 0)
        yield self.row_group(self._numbers[unit.file], unit.group, columns)

    def row_group(self, part: int, number: int, columns: Collection[str] | None) -> pa.Table:
        """Read and check one row group of a part. Each column has one chunk."""
        file = self.files[part]
        if file in self._unchecked and checksum_of(file) != self._records[file].sha256:
            raise changed(file)
        self._unchecked.discard(file)
        metadata = self.metadata(part)
        with reading(file), file.open() as stream:
            if stream.size() != file.size:
                raise changed(file)
            parquet = pq.ParquetFile(stream, metadata=metadata, page_checksum_verification=True)
            paths = parquet.reader.column_paths
            leaves = [n for n, path in enumerate(paths) if columns is None or path[0] in columns]
            table = parquet.reader.read_row_group(number, leaves, False).combine_chunks()
            _require_all_values(table, metadata.row_group(number), leaves)
        packed = self._outputs.get(file)
        return packed.checked(table, number) if isinstance(packed, SavedPacks) else table

    def metadata(self, part: int) -> pq.FileMetaData:
        file = self.files[part]
        with reading(file):
            return self._footers.get(file, lambda: self._footer_bytes(part))

    def footer(self, part: int) -> pq.ParquetFile:
        """A file's metadata and schema, without its rows. This doesn't use the cache."""
        with reading(self.files[part]):
            return pq.ParquetFile(pa.BufferReader(self._footer_bytes(part)))

    def _footer_bytes(self, part: int) -> bytes:
        with self.files[part].open() as stream:
            stored = footer_bytes(stream)
        record = self._records.get(self.files[part])
        if record is not None and record.footer_crc32 not in (None, zlib.crc32(stored)):
            raise changed(self.files[part])
        return stored


def changed(file: File) -> InvalidValueError:
    return InvalidValueError(
        f"{file.name} has changed since it was written. Run the command that packed it again."
    )


def _require_all_values(table: pa.Table, stored: pq.RowGroupMetaData, leaves: list[int]) -> None:
    """Checksums don't cover a page's header, and a wrong count there cuts the last row short."""
    columns = [chunk for column in table.columns for chunk in column.chunks]
    found = [count for column in columns for count in _leaf_counts(column)]
    expected = [stored.column(leaf).num_values for leaf in leaves]
    if set(map(len, columns)) != {stored.num_rows} or found != expected:
        raise pa.ArrowInvalid("a row group has lost values")


def _leaf_counts(array: pa.Array) -> list[int]:
    """The number of values in each leaf column. Parquet counts a null or an empty list as one."""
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
