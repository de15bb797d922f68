"""Many files as one sequence of rows, divided into shards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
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
from arrowpack.jobs.holdout import Holdout
from arrowpack.jobs.inference import infer
from arrowpack.jobs.runner import Runner
from arrowpack.jobs.schemas import common_schema, storable
from arrowpack.jobs.text import TextStep
from arrowpack.options import Options
from arrowpack.storage.manifest import digest
from arrowpack.storage.settings import SPLITS, Settings
from arrowpack.storage.target import Target
from arrowpack.util.threads import map_in_order

_UNITS_PER_SHARD, _MAX_UNIT_SIZE = 4, 1 << 23


@dataclass(frozen=True)
class ReadOptions:
    """How the tables of any file become rows of the corpus."""

    stored: pa.Schema
    """The schema that all files are cast to."""
    inferred: pa.Schema
    """The schema for parsing formats that store no types, before that cast."""
    selects: bool
    as_records: bool = False
    """Whether the files hold text. `stored` then has only the columns that are carried along."""
    text: TextStep | None = None
    checked: bool = False
    """Whether to use `Format.read_checked`."""
    holdout: Holdout | None = None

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
        stored, inferred = _selected(read_options.stored, names), read_options.inferred
        if len(inferred):
            inferred = _selected(inferred, names)
        holdout = read_options.holdout and read_options.holdout.only(list(names))
        read_options = replace(
            read_options, stored=stored, inferred=inferred, selects=True, text=None, holdout=holdout
        )
        return replace(self, read_options=read_options)

    def name(self) -> str:
        """It differs from that of any other shard of the corpus."""
        return digest([(unit.file.name, unit.group) for unit in self.units], self.skip)


@dataclass(frozen=True)
class Corpus:
    files: list[File]
    units: list[Unit]
    read_options: ReadOptions
    schema: pa.Schema
    json_columns: Mapping[File, set[str]]

    @classmethod
    def open(
        cls,
        files: list[File],
        columns: Sequence[str] | None = None,
        text: TextStep | None = None,
        runner: Runner | None = None,
        shard_size: int | None = None,
    ) -> Corpus:
        """Read each footer, and all rows of JSON. With `shard_size`, large files are split."""
        sized = None if text else columns  # the columns that count towards a unit's size
        columns = text.encoder.options.keep if text else columns
        unit_size = shard_size and min(max(shard_size // _UNITS_PER_SHARD, 1), _MAX_UNIT_SIZE)
        described = list(map_in_order(lambda file: _describe(file, sized, unit_size), files))
        units = [unit for _, its_units in described for unit in its_units]
        # Rows of text need no types, but the units of a split file need their row numbers.
        untyped = [
            unit
            for unit in units
            if not unit.file.format.stores_types and (columns != () or unit.extent is not None)
        ]
        found = infer(untyped, columns, runner or Runner())
        skipped = set(untyped) - found.units.keys()
        units = [found.units.get(unit, unit) for unit in units if unit not in skipped]

        schemas, has_rows = {}, {unit.file for unit in units}
        for file, (schema, _) in zip(files, described, strict=True):
            if schema is not None or file in has_rows:
                with naming(file.name):
                    schema = found.schema if schema is None else schema
                    _require_columns(file, schema, columns or (), None if text else "columns")
                    schema = _selected(schema, columns)
                # In a job on text, other metadata describes the text columns.
                schemas[file.name] = with_features_only(schema) if text else schema
        if not schemas:
            raise InvalidValueError(f"{files[0].name} is empty, so there is nothing to read.")
        stored = storable(common_schema(schemas.items()))
        inferred = _selected(found.schema, columns) if found.units else pa.schema([])
        with naming(files[0].name):
            schema = text.encoder.schema(stored) if text else stored
        read_options = ReadOptions(stored, inferred, columns is not None, text is not None, text)
        return cls(files, units, read_options, schema, {} if text else found.columns)

    def roles(self, options: Options) -> Roles:
        with naming(self.files[0].name):
            roles = roles_of(self.schema, options)
        for file, names in self.json_columns.items():
            if roles.column not in names:
                raise InvalidValueError(
                    f"No row of {file.name} has the column {roles.column!r}. Leave that file out."
                )
        return roles

    def split(self, settings: Settings, saved: Target | None = None) -> Corpus:
        """The rows of the split that `settings` name, if they name one."""
        if settings.holdout is None:
            return self
        options, is_validation = settings.options, settings.split == SPLITS[1]
        column = self.roles(options).column
        holdout = Holdout(settings.holdout, is_validation, options, column, saved)
        return replace(self, read_options=replace(self.read_options, holdout=holdout))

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


def _describe(file: File, columns: Sequence[str] | None, unit_size: int | None) -> Description:
    with reading(file):
        return file.format.describe(file, columns, unit_size)


def _require_columns(
    file: File, schema: pa.Schema, columns: Sequence[str], option: str | None
) -> None:
    for name in (name for name in columns if name not in schema.names):
        with reading(file):  # an inferred schema has only the selected columns
            present = dict.fromkeys([*schema.names, *(file.format.column_names(file) or ())])
        require_column([one for one in present if one != name], name, option)


def _selected(schema: pa.Schema, columns: Sequence[str] | None) -> pa.Schema:
    require_unique([name for name in schema.names if columns is None or name in columns])
    if columns is None:
        return schema
    return pa.schema([schema.field(name) for name in columns], schema.metadata)
