"""What a file format must provide."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import pyarrow as pa
import pyarrow.fs as pafs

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
Batches = Iterator[tuple[pa.Table, float]]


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
        """Read adjacent units of one file in bounded batches, each with its share of `Unit.size`.

        `selects` says that the file may have columns that `schema` leaves out.
        """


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
