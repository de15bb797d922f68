"""JSON Lines."""

from __future__ import annotations

import io
import re
from bisect import bisect_left
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence

import pyarrow as pa

from arrowpack.errors import Arg, InvalidValueError
from arrowpack.formats.base import Batches, Description, File, Format, Unit

_BYTES_PER_BATCH = 4 << 20


class JsonLines(Format):
    suffixes = (".jsonl", ".ndjson", ".json", ".jsonl.gz", ".ndjson.gz", ".json.gz")
    stores_types = False

    def describe(self, file: File, columns: Sequence[str] | None) -> Description:
        for block, _ in _blocks(file):
            found = _parse(file, block, 0).schema
            schema = pa.schema([field.with_type(_dates_as_text(field.type)) for field in found])
            bytes_per_token = 2 if file.path.lower().endswith(".gz") else 6
            return schema, [Unit(file, file.size // bytes_per_token + 1)]
        return None, []

    def read(self, units: Sequence[Unit], schema: pa.Schema, selects: bool) -> Batches:
        [unit] = units
        others, row, before = "ignore" if selects else "error", 0, 0.0
        for block, share in _blocks(unit.file):
            table = _parse(
                unit.file, block, row, explicit_schema=schema, unexpected_field_behavior=others
            )
            yield table, unit.size * (share - before)
            row, before = row + len(table), share


def _blocks(file: File) -> Iterator[tuple[bytes, float]]:
    """Whole lines, with the share of the file that has been read."""
    with file.open() as raw:
        compression = "gzip" if file.path.lower().endswith(".gz") else None
        stream = io.BufferedReader(pa.input_stream(raw, compression=compression))
        while block := stream.read(_BYTES_PER_BATCH) + stream.readline():
            if block.removeprefix(BOM_UTF8).strip():
                yield block, raw.tell() / file.size


def _parse(file: File, block: bytes, first_row: int, **options: object) -> pa.Table:
    from pyarrow import json

    def parse(data: bytes) -> pa.Table | pa.ArrowInvalid:
        whole = json.ReadOptions(use_threads=False, block_size=min(len(data) + 1, (1 << 31) - 1))
        try:
            table = json.read_json(pa.BufferReader(data), whole, json.ParseOptions(**options))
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
