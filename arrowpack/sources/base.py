"""What a file format must provide."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa
import pyarrow.fs as pafs

from arrowpack.core.columns.values import (
    python_values,
    records_of,
    root_of,
    with_nested,
    with_null_rows,
)
from arrowpack.errors import ArrowpackError, FileError, InvalidValueError, RowError, failing_rows

CODECS = {
    ".gz": "gzip",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".bz2": "bz2",
    ".lz4": "lz4",
    ".br": "brotli",
}
MAX_ROW_BYTES = 1 << 28
"""The limit for a line of JSON, or a text file. A row is held in memory several times over."""


@dataclass(frozen=True)
class File:
    """One input file."""

    name: str
    """Its absolute path, or its URI without any credentials."""
    size: int
    modified_ns: int | None
    format: Format
    path: str
    filesystem: pafs.FileSystem = field(compare=False)
    companions: tuple[File, ...] = ()
    """The files beside it that are read with it, such as its index."""

    def open(self) -> pa.NativeFile:
        return self.filesystem.open_input_file(self.path)

    @property
    def fsspec(self) -> Any:
        """The file system of fsspec that reads it, or None if pyarrow does."""
        return getattr(getattr(self.filesystem, "handler", None), "fs", None)

    @property
    def codec(self) -> str | None:
        return CODECS.get(PurePosixPath(self.path).suffix.lower())


class Unit(NamedTuple):
    """The smallest part of a file that is read alone, such as a Parquet row group."""

    file: File
    size: int
    """Its number of tokens, or an estimate from its bytes."""
    group: int = 0
    """Its number in the file."""
    first_row: int = 0
    """Its first row in the file, if that is known without reading. See `Format.first_row`."""
    rows: int | None = None
    extent: range | None = None
    """The unit's place, such as its bytes. None for a whole file, or if the format needs none."""
    head: int | None = None
    """If set, `Format.infer` reads only the unit's first rows: about this many bytes of them."""


Description = tuple[pa.Schema | None, list[Unit]]
"""A file's schema, if it stores one, and its units."""


class Batch(NamedTuple):
    table: pa.Table
    share: float
    """How much of `Unit.size` it stands for."""
    records: Sequence[dict[str, Any] | None] = ()
    """From `read_records`: a dict for each row."""
    errors: Sequence[RowError] = ()
    """The errors of the rows that can't be read. In the table, those rows hold nulls."""


Batches = Iterator[Batch]
Tick = Callable[[float, int], None]
"""Reports progress, in units of size and in tokens. It raises if the job must stop."""
Scan = Callable[[Callable[[Unit, Tick], Any], Sequence[Unit]], list[Any]]
"""Calls a function on each unit, on the workers of a job, and returns the results."""


class Inferred(NamedTuple):
    schema: pa.Schema
    units: dict[Unit, Unit]
    """Each given unit that has rows, with their number and its first row where those are known."""
    columns: dict[File, list[str]]
    """The columns that any row of a file has, selected or not."""


class ColumnNames(NamedTuple):
    """The names that a job looks for."""

    known: tuple[str, ...] = ()
    """The names that mean something to a row format."""
    given: tuple[str, ...] = ()
    """The names that the user gave."""
    samples: tuple[tuple[str, ...], ...] = ()
    """Each set of columns that is enough for a sample."""


@dataclass(frozen=True)
class Format(ABC):
    suffixes: ClassVar[tuple[str, ...]]
    compressible: ClassVar[bool] = False
    """Whether a suffix of `CODECS` may follow."""

    def looking_for(self, wanted: ColumnNames) -> Format:
        """This format for one job. It differs if people type the column names in such files."""
        return self

    @abstractmethod
    def describe(
        self, file: File, columns: Sequence[str] | None, unit_size: int | None = None
    ) -> Description:
        """The schema, if the file stores one, and the units.

        A format without units of its own cuts the file into units of about `unit_size` tokens.
        """

    def infer(self, units: Sequence[Unit], columns: Sequence[str] | None, scan: Scan) -> Inferred:
        """One schema for all units, from their values. Needed if `describe` gives no schema."""
        raise NotImplementedError

    @abstractmethod
    def read(self, units: Sequence[Unit], schema: pa.Schema, selects: bool) -> Batches:
        """Read adjacent units of one file in bounded batches.

        `selects` says that the file may have columns that `schema` leaves out.
        """

    def first_row(self, unit: Unit) -> int:
        """The number of the unit's first row in its file."""
        return unit.first_row

    def read_checked(self, units: Sequence[Unit], schema: pa.Schema, selects: bool) -> Batches:
        """`read` for `verify`. If arrowpack converts the values itself, it checks them too."""
        return self.read(units, schema, selects)

    def column_names(self, file: File) -> list[str] | None:
        """The columns, or those of the first row if rows may differ. None if that is unknown."""
        schema, _ = self.describe(file, None)
        return None if schema is None else list(schema.names)

    def read_records(
        self, units: Sequence[Unit], schema: pa.Schema, names: Sequence[str]
    ) -> Batches:
        """`read`, and also the columns `names` as the Python values that were written."""
        file_schema, _ = self.describe(units[0].file, None)
        stored = file_schema or pa.schema([])
        names = [name for name in names if name in stored.names]
        roots = [root_of(name, stored.names) for name in schema.names]
        wanted = pa.schema([stored.field(name) for name in dict.fromkeys([*names, *roots])])

        def records(table: pa.Table) -> list[dict[str, Any]]:
            return records_of(
                {name: python_values(name, table[name]) for name in names}, len(table)
            )

        for table, share, _, errors in self.read(units, wanted, True):
            try:
                found = records(table)
            except RowError:
                value_errors = failing_rows(records, table)
                table = with_null_rows(table, value_errors)
                found = records(table)
                errors = [*errors, *value_errors]
            yield Batch(with_nested(table, schema.names), share, found, errors)


def runs_of(units: Sequence[Unit], size: int) -> list[list[Unit]]:
    """Runs of adjacent units of about `size` tokens. There is always one, which may be empty."""
    runs: list[list[Unit]] = [[]]
    filled = 0
    for unit in units:
        if filled and filled + unit.size / 2 > size:
            runs.append([])
            filled = 0
        runs[-1].append(unit)
        filled += unit.size
    return runs


@contextmanager
def reading(file: File) -> Iterator[None]:
    """Turn a failed read into an error that names the file."""
    try:
        yield
    except (ArrowpackError, MemoryError):
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        # Arrow reports damage as an OSError too, but without an errno.
        if isinstance(error, OSError) and (error.errno or "://" in file.name):
            raise FileError(f"Can't read {file.name}: {error}") from None
        reason = str(error).strip().rstrip(".")
        raise InvalidValueError(
            f"{file.name} is damaged, or not in the format its name says: {reason}. "
            "Repair the file or leave it out."
        ) from None
