"""The rows of a JSON file as lines of bytes, in bounded batches."""

from __future__ import annotations

import io
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from typing import TypeVar

import pyarrow as pa

from arrowpack.errors import RowError
from arrowpack.sources.base import MAX_ROW_BYTES, Unit
from arrowpack.sources.json.layouts import AsLines, JsonLayout, layout_of
from arrowpack.util.threads import map_ahead

_BYTES_PER_BATCH = 4 << 20
_OPEN_OBJECT = ord("{")
_T = TypeVar("_T")


def map_lines(function: Callable[[list[bytes], float], _T], unit: Unit) -> Iterator[_T]:
    """The function's result for each batch of `read_lines`, on the workers that are free."""
    return map_ahead(lambda batch: function(*batch), read_lines(unit))


def read_lines(unit: Unit) -> Iterator[tuple[list[bytes], float]]:
    """Lines that aren't blank, with their share of `unit.size`. Errors count rows from the batch.

    A unit with an `extent` has the lines that start in those bytes.
    """
    file, extent = unit.file, unit.extent or range(unit.file.size)
    layout = JsonLayout.LINES if unit.extent else layout_of(file)
    with file.open() as raw:
        raw.seek(max(extent.start - 1, 0))
        source = pa.input_stream(raw, compression=file.codec)
        if layout is not JsonLayout.LINES:
            source = AsLines(source, layout)
        stream = io.BufferedReader(source, 1 << 16)
        left = len(extent) if unit.extent else 1 << 62
        if extent.start:
            left -= len(stream.readline(left + 1)) - 1
        done = extent.start
        while left > 0 and (block := stream.read(min(_BYTES_PER_BATCH, left))):
            if not block.endswith(b"\n"):
                block += stream.readline(MAX_ROW_BYTES)
            left -= len(block)
            lines = block.splitlines() if b"\r" in block else io.BytesIO(block).readlines()
            del block  # a long line must not be held twice
            lines = [
                line for line in lines if line and (line[0] == _OPEN_OBJECT or not _is_blank(line))
            ]
            if lines and len(lines[-1]) - lines[-1].endswith(b"\n") > MAX_ROW_BYTES:
                after = f": it has over {MAX_ROW_BYTES:,} bytes, the limit. Split that row."
                raise RowError("Can't read", len(lines) - 1, after)
            reached = min(raw.tell(), extent.stop)
            share = (reached - done) / len(extent)
            done = reached
            if lines:
                yield lines, unit.size * share


def _is_blank(line: bytes) -> bool:
    return not line.removeprefix(BOM_UTF8).strip()
