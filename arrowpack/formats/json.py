"""JSON Lines."""

from __future__ import annotations

import io
import json
import re
from bisect import bisect_left
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from arrowpack.errors import Arg, InvalidValueError
from arrowpack.formats.base import Batch, Batches, Description, File, Format, Unit

_BYTES_PER_BATCH = 4 << 20


class JsonLines(Format):
    suffixes = (".jsonl", ".ndjson", ".json", ".jsonl.gz", ".ndjson.gz", ".json.gz")
    stores_types = False

    def describe(self, file: File, columns: Sequence[str] | None) -> Description:
        for block, _ in _blocks(file):
            found = _parse(file, block, 0).schema
            schema = pa.schema([field.with_type(_dates_as_text(field.type)) for field in found])
            return schema, [_unit(file)]
        return None, []

    def read(self, units: Sequence[Unit], schema: pa.Schema, selects: bool) -> Batches:
        [unit] = units
        others, row, before = "ignore" if selects else "error", 0, 0.0
        for block, share in _blocks(unit.file):
            table = _parse(
                unit.file, block, row, explicit_schema=schema, unexpected_field_behavior=others
            )
            yield Batch(table, unit.size * (share - before))
            row, before = row + len(table), share

    def column_names(self, file: File) -> list[str] | None:
        return next((list(records[0]) for records, _ in _records(file)), None)

    def describe_records(self, file: File, columns: Sequence[str]) -> Description:
        types: dict[str, pa.DataType] = {}
        row = 0
        for records, _ in _records(file) if columns else ():
            for name in columns:
                if name in types or any(name in record for record in records):
                    values = [record.get(name) for record in records]
                    types[name] = _widened(types.get(name, pa.null()), values, file, name, row)
            row += len(records)
        if not row and self.column_names(file) is None:
            return None, []
        return pa.schema(types.items()), [_unit(file)]

    def read_records(
        self, units: Sequence[Unit], schema: pa.Schema, names: Sequence[str]
    ) -> Batches:
        [unit], before = units, 0.0
        for records, share in _records(unit.file):
            table = pa.table([pa.nulls(len(records))], [""]).select([])
            for field in schema:
                values = [record.get(field.name) for record in records]
                table = table.append_column(field, pa.array(values, field.type))
            yield Batch(table, unit.size * (share - before), records)
            before = share


def _unit(file: File) -> Unit:
    bytes_per_token = 2 if file.path.lower().endswith(".gz") else 6
    return Unit(file, file.size // bytes_per_token + 1)


def _records(file: File) -> Iterator[tuple[list[dict[str, Any]], float]]:
    row = 0
    for block, share in _blocks(file):
        records: list[dict[str, Any]] = []
        try:
            for line in block.split(b"\n"):
                if text := line.decode("utf-8-sig").strip():
                    records.append(_as_object(json.loads(text)))
        except (ValueError, RecursionError) as error:
            raise InvalidValueError(
                f"{file.name}: row {row + len(records)} can't be read: {error}. Each line must be "
                "one JSON object in UTF-8. Fix that row."
            ) from None
        if records:
            yield records, share
        row += len(records)


def _as_object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"it is {json.dumps(value):.40}")
    return value


def _widened(
    dtype: pa.DataType, values: list[Any], file: File, name: str, first_row: int
) -> pa.DataType:
    """The type that holds `values` and those of `dtype`."""

    def merged(count: int) -> pa.DataType | None:
        try:
            both = [pa.schema([(name, one)]) for one in (dtype, pa.array(values[:count]).type)]
            return pa.unify_schemas(both, promote_options="permissive").types[0]
        except (pa.ArrowException, OverflowError, UnicodeError):
            return None

    if (found := merged(len(values))) is None:
        row = bisect_left(range(len(values)), True, key=lambda n: merged(n + 1) is None)
        raise InvalidValueError(
            f"{file.name}: Column {name!r} has {values[row]!r:.40} in row {first_row + row}, which "
            "doesn't fit one type with the rows before it. Fix that row, or leave the column out."
        )
    return found


def _blocks(file: File) -> Iterator[tuple[bytes, float]]:
    """Whole lines, with the share of the file that has been read."""
    with file.open() as raw:
        compression = "gzip" if file.path.lower().endswith(".gz") else None
        stream = io.BufferedReader(pa.input_stream(raw, compression=compression))
        while block := stream.read(_BYTES_PER_BATCH) + stream.readline():
            if block.removeprefix(BOM_UTF8).strip():
                yield block, raw.tell() / file.size


def _parse(file: File, block: bytes, first_row: int, **options: object) -> pa.Table:
    from pyarrow import json as arrow_json

    def parse(data: bytes) -> pa.Table | pa.ArrowInvalid:
        whole = arrow_json.ReadOptions(
            use_threads=False, block_size=min(len(data) + 1, (1 << 31) - 1)
        )
        try:
            table = arrow_json.read_json(
                pa.BufferReader(data), whole, arrow_json.ParseOptions(**options)
            )
            table.validate(full=True)  # the parser accepts text that isn't UTF-8
        except pa.ArrowInvalid as error:
            return error
        return table

    if isinstance(result := parse(block), pa.Table):
        return result
    # The parser doesn't always say where, so search for the first row that fails.
    lines = [line for line in block.removeprefix(BOM_UTF8).splitlines(True) if line.strip()]
    row = bisect_left(
        range(len(lines)),
        True,
        key=lambda n: not isinstance(parse(b"".join(lines[: n + 1])), pa.Table),
    )
    reason = re.sub(r"( in row \d+)?[ .]*$", "", str(result))
    raise InvalidValueError(
        f"{file.name}: row {first_row + row} can't be read: {reason}. Each line must be one JSON "
        "object in UTF-8, and each column must keep the type it starts with. Fix that row, or "
        "leave the column out with ",
        Arg("columns", ...),
        ".",
    )


def _dates_as_text(dtype: pa.DataType) -> pa.DataType:
    """The parser reads strings that look like dates as timestamps. Keep them as text."""
    if pa.types.is_struct(dtype):
        return pa.struct([field.with_type(_dates_as_text(field.type)) for field in dtype])
    if pa.types.is_list(dtype):
        return pa.list_(_dates_as_text(dtype.value_type))
    return pa.string() if pa.types.is_timestamp(dtype) else dtype
