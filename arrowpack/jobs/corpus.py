"""Many files as one sequence of rows, divided into shards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import pyarrow as pa

from arrowpack.columns.schema import (
    Roles,
    require_column,
    require_unique,
    roles_of,
    with_features_only,
)
from arrowpack.errors import InvalidValueError, naming
from arrowpack.formats.base import Description, File, Unit, reading
from arrowpack.jobs.schemas import common_schema, with_integer_ids
from arrowpack.jobs.text import TextStep
from arrowpack.options import Options
from arrowpack.util.threads import map_in_order


@dataclass(frozen=True)
class ReadOptions:
    """How the tables of any file become rows of the corpus."""

    stored: pa.Schema
    """The schema that all files are cast to."""
    inferred: pa.Schema | None
    """The schema for parsing formats that store no types, before that cast."""
    selects: bool
    as_records: bool = False
    """Whether the files hold text. `stored` then has only the columns that are carried along."""
    text: TextStep | None = None

    @property
    def sequences_per_row(self) -> int:
        return self.text.encoder.row_format.sequences_per_row if self.text else 1


@dataclass(frozen=True)
class Shard:
    """Adjacent rows that are packed separately. A worker needs nothing else to read them."""

    units: tuple[Unit, ...]
    read_options: ReadOptions
    size: int
    first_row: int = 0
    """The number of its first row in the corpus. It is computed only if an option needs it."""
    skip: int = 0
    """Rows at the start of its units that belong to the shard before."""
    rows: int | None = None
    """How many rows are its own, if not all that follow."""

    @classmethod
    def of(cls, units: Sequence[Unit], read_options: ReadOptions) -> Shard:
        return cls(tuple(units), read_options, sum(unit.size for unit in units))

    def only(self, names: Sequence[str]) -> Shard:
        """The same rows, reading only these columns if possible."""
        read_options = self.read_options
        if read_options.text and not set(names) <= set(read_options.stored.names):
            return self
        inferred = read_options.inferred
        if inferred is not None:
            inferred = _selected(inferred, names)
        return replace(
            self,
            read_options=ReadOptions(
                _selected(read_options.stored, names), inferred, True, read_options.as_records
            ),
        )


@dataclass(frozen=True)
class Corpus:
    files: list[File]
    units: list[Unit]
    read_options: ReadOptions
    schema: pa.Schema

    @classmethod
    def open(
        cls,
        files: list[File],
        columns: Sequence[str] | None = None,
        text: TextStep | None = None,
    ) -> Corpus:
        """Read each file's footer or first block, and nothing more."""
        schemas, units = {}, []
        if text is not None:
            columns = text.encoder.options.keep
        described = map_in_order(lambda file: _describe(file, columns, text), files)
        for file, (schema, its_units) in zip(files, described, strict=True):
            units += its_units
            if schema is not None:
                with naming(file.name):
                    schemas[file] = _selected(schema, columns, "keep" if text else "columns")
        if not schemas:
            raise InvalidValueError(f"{files[0].name} is empty, so there is nothing to read.")

        if text is not None:  # other metadata describes the text columns
            schemas = {file: with_features_only(schema) for file, schema in schemas.items()}
        stored = common_schema(
            (file.name, schema if file.format.stores_types else with_integer_ids(schema))
            for file, schema in schemas.items()
        )
        untyped = [
            (file.name, schema) for file, schema in schemas.items() if not file.format.stores_types
        ]
        inferred = common_schema(untyped) if untyped else None
        with naming(files[0].name):
            schema = text.encoder.schema(stored) if text else stored
        return cls(
            files,
            units,
            ReadOptions(stored, inferred, columns is not None, text is not None, text),
            schema,
        )

    def roles(self, options: Options) -> Roles:
        with naming(self.files[0].name):
            return roles_of(self.schema, options)

    def by_file(self) -> list[tuple[File, Shard]]:
        units = {file: tuple(own) for file, own in groupby(self.units, lambda unit: unit.file)}
        return [(file, Shard.of(units.get(file, ()), self.read_options)) for file in self.files]

    def shards(self, size: int) -> list[Shard]:
        """Runs of units of about `size` tokens. There is always one, which may be empty."""
        runs: list[list[Unit]] = [[]]
        filled = 0
        for unit in self.units:
            if filled and filled + unit.size / 2 > size:
                runs.append([])
                filled = 0
            runs[-1].append(unit)
            filled += unit.size
        return [Shard.of(run, self.read_options) for run in runs]


def _describe(file: File, columns: Sequence[str] | None, text: TextStep | None) -> Description:
    with reading(file):
        if text is not None:
            return file.format.describe_records(file, columns or ())
        return file.format.describe(file, columns)


def _selected(
    schema: pa.Schema, columns: Sequence[str] | None, option: str = "columns"
) -> pa.Schema:
    require_unique([name for name in schema.names if columns is None or name in columns])
    if columns is None:
        return schema
    for name in columns:
        require_column(schema.names, name, option)
    return pa.schema([schema.field(name) for name in columns], schema.metadata)
