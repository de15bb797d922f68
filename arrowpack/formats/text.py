"""A text file, as one row with the column `text`."""

from __future__ import annotations

import io
from collections.abc import Sequence

import pyarrow as pa

from arrowpack.errors import InvalidValueError
from arrowpack.formats.base import MAX_ROW_BYTES, Batch, Batches, Description, File, Format, Unit


class TextFile(Format):
    suffixes = (".txt", ".md")
    compressible = True

    def describe(
        self, file: File, columns: Sequence[str] | None, unit_size: int | None = None
    ) -> Description:
        return pa.schema([("text", pa.string())]), [Unit(file, file.size // 4 + 1, rows=1)]

    def read(self, units: Sequence[Unit], schema: pa.Schema, selects: bool) -> Batches:
        [unit] = units
        with unit.file.open() as raw:
            stream = pa.input_stream(raw, compression=unit.file.codec)
            try:
                text = io.TextIOWrapper(stream, "utf-8-sig").read(MAX_ROW_BYTES + 1)
            except UnicodeError as error:
                raise InvalidValueError(
                    f"{unit.file.name} isn't UTF-8 text ({error}). Save it as UTF-8."
                ) from None
        if len(text) > MAX_ROW_BYTES:
            raise InvalidValueError(
                f"{unit.file.name} has over {MAX_ROW_BYTES:,} characters, the limit for one "
                "document. Split it into several files."
            )
        yield Batch(pa.table({"text": [text]}), unit.size)
