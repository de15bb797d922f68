"""Many files as one run of rows, and its division into shards."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Protocol

import pyarrow as pa

from arrowpack.columns.schema import Roles, require_column, require_unique, roles_of
from arrowpack.errors import InvalidTypeError, InvalidValueError
from arrowpack.files.formats import Unit, describe
from arrowpack.files.schemas import common_schema, with_integer_ids
from arrowpack.files.sources import File
from arrowpack.options import Options
from arrowpack.threads import map_in_order


class Transform(Protocol):
    """A step between reading and packing that keeps the number of rows, such as tokenising.

    Its `repr` goes into the manifest, to tell whether a job may be resumed.
    """

    def __call__(self, table: pa.Table) -> pa.Table: ...


@dataclass(frozen=True)
class Reading:
    """What turns the tables of any file into rows of the corpus."""

    stored: pa.Schema
    """What all files are cast to."""
    as_json: pa.Schema | None
    """The types in which JSON is parsed, before that cast."""
    selects: bool
    transform: Transform | None


@dataclass(frozen=True)
class Shard:
    """Adjacent rows that are packed apart from all others. It is all that a worker needs."""

    units: tuple[Unit, ...]
    reading: Reading
    size: int
    first_row: int = 0
    """Its place in the corpus. It is worked out only where something needs it."""
    skip: int = 0
    """Rows at the start of its units that belong to the shard before."""
    rows: int | None = None
    """How many rows are its own, if not all that follow."""

    @classmethod
    def of(cls, units: Sequence[Unit], reading: Reading) -> Shard:
        return cls(tuple(units), reading, sum(unit.size for unit in units))

    def only(self, names: Sequence[str]) -> Shard:
        """The same rows, with no more columns read than it takes to get these."""
        reading = self.reading
        if reading.transform is not None:
            return self
        as_json = reading.as_json and _selected(reading.as_json, names)
        return replace(self, reading=Reading(_selected(reading.stored, names), as_json, True, None))


@dataclass(frozen=True)
class Corpus:
    files: list[File]
    units: list[Unit]
    reading: Reading
    schema: pa.Schema

    @classmethod
    def open(
        cls,
        files: list[File],
        columns: Sequence[str] | None = None,
        transform: Transform | None = None,
    ) -> Corpus:
        """Read each file's footer or first block, and nothing more."""
        schemas, units = {}, []
        described = map_in_order(lambda file: describe(file, columns), files)
        for file, (schema, its_units) in zip(files, described, strict=True):
            units += its_units
            if schema is not None:
                with naming(file.name):
                    schemas[file] = _selected(schema, columns)
        if not schemas:
            raise InvalidValueError(f"{files[0].name} is empty, so there is nothing to read.")

        stored = common_schema(
            (file.name, with_integer_ids(schema) if file.format == "jsonl" else schema)
            for file, schema in schemas.items()
        )
        of_json = [
            (file.name, schema) for file, schema in schemas.items() if file.format == "jsonl"
        ]
        as_json = common_schema(of_json) if of_json else None
        with naming(files[0].name):
            schema = transform(stored.empty_table()).schema if transform else stored
        return cls(files, units, Reading(stored, as_json, columns is not None, transform), schema)

    def roles(self, options: Options) -> Roles:
        with naming(self.files[0].name):
            return roles_of(self.schema, options)

    def by_file(self) -> list[tuple[File, Shard]]:
        units = {file: tuple(own) for file, own in groupby(self.units, lambda unit: unit.file)}
        return [(file, Shard.of(units.get(file, ()), self.reading)) for file in self.files]

    def shards(self, size: int) -> list[Shard]:
        """Runs of units of about `size` tokens. There is at least one, if only an empty one."""
        runs: list[list[Unit]] = [[]]
        filled = 0
        for unit in self.units:
            if filled and filled + unit.size / 2 > size:
                runs.append([])
                filled = 0
            runs[-1].append(unit)
            filled += unit.size
        return [Shard.of(run, self.reading) for run in runs]


@contextmanager
def naming(file: str) -> Iterator[None]:
    """Put a file's name before errors about what it holds."""
    try:
        yield
    except InvalidValueError as error:
        raise InvalidValueError(f"{file}: {error}") from None
    except InvalidTypeError as error:
        raise InvalidTypeError(f"{file}: {error}") from None


def _selected(schema: pa.Schema, columns: Sequence[str] | None) -> pa.Schema:
    require_unique([name for name in schema.names if columns is None or name in columns])
    if columns is None:
        return schema
    for name in columns:
        require_column(schema.names, name, "columns")
    return pa.schema([schema.field(name) for name in columns], schema.metadata)
