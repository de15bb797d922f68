"""Many files as one sequence of rows, divided into shards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import pyarrow as pa

from arrowpack.core.columns.schema import (
    Roles,
    require_column,
    require_unique,
    roles_of,
    with_features_only,
)
from arrowpack.core.columns.values import with_nested_fields
from arrowpack.errors import InvalidValueError, naming
from arrowpack.jobs.reading.schemas import common_schema, storable
from arrowpack.jobs.reading.stages import Stage
from arrowpack.jobs.runner import Runner
from arrowpack.options import Options
from arrowpack.sources.base import Description, File, Format, Scan, Unit, reading, runs_of
from arrowpack.storage.manifest import digest
from arrowpack.util.threads import map_in_order

_UNITS_PER_SHARD = 4
_MAX_UNIT_SIZE = 1 << 23


@dataclass(frozen=True)
class ReadOptions:
    """How the tables of any file become rows of the corpus."""

    stored: pa.Schema
    """The schema that all files are cast to."""
    inferred: Mapping[Format, pa.Schema] = field(default_factory=dict)
    """For each format that stores no types, the schema for parsing it, before that cast."""
    selects: bool = False
    """Whether the files may have other columns."""
    records: tuple[str, ...] | None = None
    """For files of text: the columns that are read as Python values, beside the `stored` ones."""
    checked: bool = False
    """Whether to use `Format.read_checked`."""
    max_bad_rows: int = 0
    has_groups: bool = False
    """Whether a stored column groups the rows. A row that can't be read then can't be skipped."""


@dataclass(frozen=True)
class Shard:
    """Adjacent rows that are packed separately. A worker needs nothing else to read them."""

    units: tuple[Unit, ...]
    read_options: ReadOptions
    size: int
    stages: tuple[Stage, ...] = ()
    first_row: int = 0
    """The number of its first row in the corpus. It is computed only if an option needs it."""
    skip: int = 0
    """Rows at the start of its units that belong to the shard before."""
    rows: int | None = None
    """How many rows the shard has. None means all rows of its units after `skip`."""
    first_sequence: int | None = None
    """The number of its first sequence. It is set only if it doesn't follow from `first_row`."""

    @classmethod
    def of(cls, units: Sequence[Unit], read_options: ReadOptions, *stages: Stage) -> Shard:
        return cls(tuple(units), read_options, sum(unit.size for unit in units), stages)

    @property
    def sequences_per_row(self) -> int:
        return prod(stage.sequences_per_row for stage in self.stages)

    def only(self, names: Sequence[str]) -> Shard:
        """The same rows, reading only these columns, unless a stage makes one of them."""
        given = self.read_options
        if not set(names) <= set(given.stored.names):
            return self
        inferred = {kind: _selected(schema, names) for kind, schema in given.inferred.items()}
        stored = _selected(given.stored, names)
        records = None if given.records is None else ()
        read_options = replace(
            given, stored=stored, inferred=inferred, selects=True, records=records
        )
        stages = filter(None, (stage.only(names) for stage in self.stages))
        return replace(self, read_options=read_options, stages=tuple(stages))

    def name(self) -> str:
        """A name that no other shard of the corpus has."""
        return digest([(unit.file.name, unit.group) for unit in self.units], self.skip)


@dataclass(frozen=True)
class Corpus:
    """The rows of all source files, in order, with one schema."""

    files: list[File]
    units: list[Unit]
    read_options: ReadOptions
    schema: pa.Schema
    found_columns: Mapping[File, list[str]]
    """All columns of each file, selected or not. In an untyped file, the columns of any row."""
    stages: tuple[Stage, ...] = ()

    @classmethod
    def open(
        cls,
        files: list[File],
        columns: Sequence[str] | None = None,
        scan: Scan | None = None,
        shard_size: int | None = None,
        is_text: bool = False,
    ) -> Corpus:
        """Read each footer, and all rows of untyped files. A `shard_size` splits large files."""
        sized = None if is_text else columns  # the columns that count towards a unit's size
        unit_size = None
        if shard_size is not None:
            unit_size = min(max(shard_size // _UNITS_PER_SHARD, 1), _MAX_UNIT_SIZE)
        described = list(map_in_order(lambda file: _describe(file, sized, unit_size), files))
        stored = {file: schema for file, (schema, _) in zip(files, described, strict=True)}
        units = [unit for _, its_units in described for unit in its_units]

        # Formats that store no types, such as JSON, find them by reading their files.
        inferred = dict[Format, pa.Schema]()
        names = {file: schema.names for file, schema in stored.items() if schema is not None}
        for kind in dict.fromkeys(file.format for file in files if stored[file] is None):
            untyped_units = [unit for unit in units if unit.file.format == kind]
            found = kind.infer(untyped_units, columns, scan or Runner().scan)
            empty = set(untyped_units) - found.units.keys()
            units = [found.units.get(unit, unit) for unit in units if unit not in empty]
            if found.units:
                inferred[kind] = found.schema
            names |= found.columns

        schemas = {}
        files_with_rows = {unit.file for unit in units}
        for file, schema in stored.items():
            if schema is None:
                if file not in files_with_rows:
                    continue
                schema = inferred[file.format]
            with naming(file.name):
                schemas[file.name] = _schema_to_read(schema, columns, names.get(file, ()), is_text)
        if not schemas:
            raise InvalidValueError(f"{files[0].name} is empty, so there is nothing to read.")
        common = storable(common_schema(schemas.items()))
        inferred = {kind: _selected(schema, columns) for kind, schema in inferred.items()}
        read_options = ReadOptions(common, inferred, columns is not None)
        found_columns = {file: names[file] for file in files if file in names}
        return cls(files, units, read_options, common, found_columns)

    def reading(self, **options: Any) -> Corpus:
        """The same corpus, with these `ReadOptions` changed."""
        return replace(self, read_options=replace(self.read_options, **options))

    def then(self, stage: Stage, schema: pa.Schema | None = None) -> Corpus:
        """The rows after one more stage, which may give them another schema."""
        return replace(self, stages=(*self.stages, stage), schema=schema or self.schema)

    @property
    def adds_sequences(self) -> bool:
        return any(stage.adds_sequences for stage in self.stages)

    def roles(self, options: Options) -> Roles:
        with naming(self.files[0].name):
            roles = roles_of(self.schema, options)
        for file, names in self.found_columns.items():
            if roles.column not in names and self.read_options.records is None:
                raise InvalidValueError(
                    f"No row of {file.name} has the column {roles.column!r}. Leave that file out."
                )
        return roles

    def shards(self, size: int) -> list[Shard]:
        return [Shard.of(run, self.read_options, *self.stages) for run in runs_of(self.units, size)]


def _describe(file: File, columns: Sequence[str] | None, unit_size: int | None) -> Description:
    with reading(file):
        return file.format.describe(file, columns, unit_size)


def _schema_to_read(
    schema: pa.Schema, columns: Sequence[str] | None, found: Sequence[str], is_text: bool
) -> pa.Schema:
    """A file's schema with only the wanted `columns`. `found` has all columns of the file."""
    if is_text:
        schema = with_nested_fields(schema, columns or ())
    for name in columns or ():
        if name not in schema.names:
            others = [other for other in found if other != name]
            require_column(others, name, None if is_text else "columns")
    schema = _selected(schema, columns)
    # In a job on text, other metadata describes the text columns.
    return with_features_only(schema) if is_text else schema


def _selected(schema: pa.Schema, columns: Sequence[str] | None) -> pa.Schema:
    require_unique([name for name in schema.names if columns is None or name in columns])
    if columns is None:
        return schema
    return pa.schema([schema.field(name) for name in columns], schema.metadata)
