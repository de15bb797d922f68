"""What a file format must provide."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa
import pyarrow.fs as pafs

from arrowpack.columns.values import python_values, records_of
from arrowpack.errors import ArrowpackError, FileError, InvalidValueError


@dataclass(frozen=True)
class File:
    name: str
    """Its absolute path, or its URI without any credentials."""
    size: int
    modified_ns: int | None
    format: Format
    path: str
    filesystem: pafs.FileSystem = field(compare=False)

    def open(self) -> pa.NativeFile:
        return self.filesystem.open_input_file(self.path)


class Unit(NamedTuple):
    """The smallest part of a file that can be read alone: a Parquet row group, or a whole file."""

    file: File
    size: int
    """Its number of tokens, or an estimate from its bytes."""
    group: int = 0
    first_row: int = 0
    rows: int | None = None


Description = tuple[pa.Schema | None, list[Unit]]


class Batch(NamedTuple):
    table: pa.Table
    share: float
    """How much of `Unit.size` it stands for."""
    records: Sequence[dict[str, Any]] = ()
    """From `read_records`: a dict for each row."""


Batches = Iterator[Batch]


@dataclass(frozen=True)
class Format(ABC):
    suffixes: ClassVar[tuple[str, ...]]
    stores_types: ClassVar[bool] = True
    """False if the types must be inferred from the values."""

    @abstractmethod
    def describe(self, file: File, columns: Sequence[str] | None) -> Description:
        """The schema and the units. A file without rows may have no schema."""

    @abstractmethod
    def read(self, units: Sequence[Unit], schema: pa.Schema, selects: bool) -> Batches:
        """Read adjacent units of one file in bounded batches.

        `selects` says that the file may have columns that `schema` leaves out.
        """

    def column_names(self, file: File) -> list[str] | None:
        """The columns, or those of the first row if rows may differ. None if that is unknown."""
        schema, _ = self.describe(file, None)
        return None if schema is None else list(schema.names)

    def describe_records(self, file: File, columns: Sequence[str]) -> Description:
        """`describe` for `read_records`. Only `columns` need a type."""
        return self.describe(file, None)

    def read_records(
        self, units: Sequence[Unit], schema: pa.Schema, names: Sequence[str]
    ) -> Batches:
        """`read`, and also the columns `names` as the Python values that were written."""
        stored = self.describe(units[0].file, None)[0] or pa.schema([])
        names = [name for name in names if name in stored.names]
        wanted = pa.schema([stored.field(name) for name in dict.fromkeys([*names, *schema.names])])
        for table, share, _ in self.read(units, wanted, True):
            columns = {name: python_values(name, table[name]) for name in names}
            yield Batch(table, share, records_of(columns, len(table)))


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
