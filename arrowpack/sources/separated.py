"""A text file with many documents, and a separator between them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from arrowpack.errors import Arg, InvalidValueError
from arrowpack.sources.base import MAX_ROW_BYTES, Batch, Batches, Description, File, Unit
from arrowpack.sources.marked import MarkedFormat, equal_units
from arrowpack.sources.text import BYTES_PER_TOKEN, TEXT_SCHEMA, TextFile, text_chunks

_NEWLINE = rb"(?:\r\n|\r(?!\n)|(?<!\r)\n)"
"""The bytes that are read as one \\n."""
_SEARCH_BYTES = 1 << 16
_CHARACTERS_PER_BATCH = 1 << 21
_ROWS_PER_BATCH = 1 << 14


@dataclass(frozen=True)
class SeparatedText(MarkedFormat):
    """The rows are those of `text.split(separator)`.

    A row of only white space is empty. After the last separator, it is no row at all.
    """

    suffixes = TextFile.suffixes
    compressible = True
    separator: str

    def describe(
        self, file: File, columns: Sequence[str] | None, unit_size: int | None = None
    ) -> Description:
        if file.codec:
            return TEXT_SCHEMA, [Unit(file, file.size // BYTES_PER_TOKEN + 1)]
        return TEXT_SCHEMA, equal_units(file, file.size, unit_size, BYTES_PER_TOKEN)

    def read(self, units: Sequence[Unit], schema: pa.Schema, selects: bool) -> Batches:
        for unit in units:
            span = None if unit.extent is None else self.span(unit, unit.file.size)
            left = float(unit.size)
            for documents, characters in _batched(self._documents(unit.file, span)):
                share = min(characters / BYTES_PER_TOKEN, left)
                left -= share
                yield Batch(pa.table([documents], TEXT_SCHEMA), share)

    def occurs_in(self, file: File) -> bool:
        return any(len(texts) > 1 for texts in self._split_chunks(file, None))

    def _documents(self, file: File, span: range | None) -> Iterator[str]:
        parts: list[str] = []
        length = 0
        for *ended, unfinished in self._split_chunks(file, span):
            for text in ended:
                document = "".join([*parts, text])
                parts = []
                length = 0
                yield "" if document.isspace() else document
            parts.append(unfinished)
            length += len(unfinished)
            if length > MAX_ROW_BYTES:
                raise InvalidValueError(
                    f"{file.name} has over {MAX_ROW_BYTES:,} characters without a separator, which "
                    "is the limit for one document. Check ",
                    *(Arg("separator", self.separator), ", or split that document."),
                )
        if (last := "".join(parts)).strip():
            yield last

    def _split_chunks(self, file: File, span: range | None) -> Iterator[list[str]]:
        """The text in chunks, each split at its separators. No separator spans two chunks."""
        held = ""
        for chunk in text_chunks(file, span):
            *ended, rest = (held + chunk).split(self.separator)
            sure = max(len(rest) - len(self.separator) + 1, 0)
            held = rest[sure:]
            yield [*ended, rest[:sure]]
        yield [held]

    def next_start(self, file: File, places: range) -> int | None:
        """It passes over a separator that another may overlap, as in three newlines in a row.

        Only reading from the start of the file would tell which of those counts.
        """
        lines = self.separator.encode().split(b"\n")
        pattern = re.compile(b"(?=(%s))" % _NEWLINE.join(map(re.escape, lines)))
        longest = len(b"\r\n".join(lines))
        margin = longest + 1
        with file.open() as stream:
            for block in places[::_SEARCH_BYTES]:
                wanted = range(block, min(block + _SEARCH_BYTES, places.stop))
                offset = max(block - margin, 0)
                data = stream.read_at(min(wanted.stop + margin, file.size) - offset, offset)
                earlier_end = 0
                for found in pattern.finditer(data):
                    if offset + found.start() in wanted and found.start() >= earlier_end:
                        return offset + found.end(1)
                    earlier_end = max(earlier_end, found.end(1))
        return None


def _batched(documents: Iterator[str]) -> Iterator[tuple[list[str], int]]:
    """The documents in batches, each with its number of characters."""
    batch: list[str] = []
    characters = 0
    for document in documents:
        batch.append(document)
        characters += len(document)
        if characters >= _CHARACTERS_PER_BATCH or len(batch) == _ROWS_PER_BATCH:
            yield batch, characters
            batch = []
            characters = 0
    if batch:
        yield batch, characters
