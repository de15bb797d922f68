"""A text file, as one row with the column `text`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import pyarrow as pa

from arrowpack.errors import Arg, InvalidValueError
from arrowpack.sources.base import (
    MAX_ROW_BYTES,
    Batch,
    Batches,
    Description,
    File,
    Format,
    Unit,
    reading,
)
from arrowpack.util.long_text import LONG, LongText, decoded_chunks

TEXT_SCHEMA = pa.schema([("text", pa.string())])
BYTES_PER_TOKEN = 4


class TextFile(Format):
    suffixes = (".txt", ".md")
    compressible = True

    def describe(
        self, file: File, columns: Sequence[str] | None, unit_size: int | None = None
    ) -> Description:
        return TEXT_SCHEMA, [Unit(file, file.size // BYTES_PER_TOKEN + 1, rows=1)]

    def read(self, units: Sequence[Unit], schema: pa.Schema, selects: bool) -> Batches:
        [unit] = units
        yield Batch(pa.table({"text": [str(_text_of(unit.file))]}), unit.size)

    def read_records(
        self, units: Sequence[Unit], schema: pa.Schema, names: Sequence[str]
    ) -> Batches:
        [unit] = units
        text = _text_of(unit.file)
        kept = pa.table({"text": [str(text) if len(schema) else None]}).select(schema.names)
        yield Batch(kept, unit.size, [{"text": text} if "text" in names else {}])


def _text_of(file: File) -> str | LongText:
    """The file's text. A long text is only checked here, and is read again to be tokenised."""
    first_chunks = []
    length = 0
    for chunk in text_chunks(file):
        length += len(chunk)
        if length <= LONG:
            first_chunks.append(chunk)
        if length > MAX_ROW_BYTES:
            raise InvalidValueError(
                f"{file.name} has over {MAX_ROW_BYTES:,} characters, the limit for one "
                "document. Split it into several files. If it holds many documents, pass ",
                *(Arg("separator", ...), " with the text between them."),
            )
    return "".join(first_chunks) if length <= LONG else LongText(partial(text_chunks, file))


def text_chunks(file: File, span: range | None = None) -> Iterator[str]:
    """The text of a file, or of these bytes of it. Each kind of line end becomes \\n."""
    with reading(file), file.open() as raw:
        stream = raw if span is None else raw.get_stream(span.start, len(span))
        encoding = "utf-8" if span and span.start else "utf-8-sig"
        try:
            yield from decoded_chunks(pa.input_stream(stream, file.codec), encoding, None)
        except UnicodeError as error:
            raise InvalidValueError(
                f"{file.name} isn't UTF-8 text ({error}). Save it as UTF-8."
            ) from None
