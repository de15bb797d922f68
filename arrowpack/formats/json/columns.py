"""From lines of JSON to columns.

msgspec checks each line, and finds the text of each top-level value without parsing it. A kernel
parses lists of integers. Other selected columns become Python values, whose integers are exact.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arrowpack.columns.copying.gather import offsets_buffer
from arrowpack.columns.index import as_arrow
from arrowpack.errors import RowError
from arrowpack.formats.json.types import INTEGER_COLUMNS, Seen
from arrowpack.util.arrays import Ints
from arrowpack.util.jit import kernel, unsigned

_ROW = msgspec.json.Decoder(dict[str, msgspec.Raw])
_INT64_LIST = pa.list_(pa.int64())
_OPEN, _CLOSE, _COMMA, _MINUS, _ZERO, _N, _SPACE = b"[],-0n "
_MAX_DIGITS = 18  # which always fit in 64 bits


def parse_line(line: bytes, row: int) -> dict[str, Any]:
    """With Python's own parser, which also reads the NaN and Infinity that Python writes."""
    try:
        value = json.loads(line.decode("utf-8-sig").removesuffix("\n"))
        if not isinstance(value, dict):
            raise ValueError(f"it is {json.dumps(value):.40}")
    except (ValueError, RecursionError) as error:
        raise RowError(
            "Can't read",
            row,
            f": {str(error).replace('line 1 ', '')}. A file must be UTF-8, and hold one JSON "
            "object per line or one array of objects. Fix that row.",
        ) from None
    return value


class Block:
    """Some lines, as the JSON text of each value. `skip_bad` keeps the first error in `error`."""

    def __init__(self, lines: Sequence[bytes], skip_bad: bool = False) -> None:
        self.error: RowError | None = None
        self._rows: list[Mapping[str, Any]]
        try:
            self._rows = list(map(_ROW.decode, lines))
        except (ValueError, RecursionError):
            self._rows = [self._split(line, row, skip_bad) for row, line in enumerate(lines)]

    def _split(self, line: bytes, row: int, skip_bad: bool) -> Mapping[str, Any]:
        with suppress(ValueError, RecursionError):
            return _ROW.decode(line)
        try:
            values = parse_line(line, row)
        except RowError as error:
            if not skip_bad:
                raise
            self.error, values = self.error or error, {}
        return {name: json.dumps(values[name]).encode() for name in values}

    def seen(self, columns: Sequence[str] | None) -> Seen:
        names = dict.fromkeys(chain.from_iterable(self._rows))
        fields = {name: self._seen(name) for name in names if columns is None or name in columns}
        return Seen(fields=fields)

    def _seen(self, name: str) -> Seen:
        text = self._text(name)
        if (lists := self._integer_lists(text)) is None:
            return Seen.of(self._values(name, text), name in INTEGER_COLUMNS)
        values, _, is_valid = lists
        items = Seen(
            frozenset([int] if len(values) else []),
            int(values.min(initial=0)),
            int(values.max(initial=0)),
        )
        return Seen(frozenset([list]), items=items) if is_valid.any() else Seen()

    def table(self, schema: pa.Schema) -> pa.Table:
        if not len(schema):
            return pa.table([pa.nulls(len(self._rows))], [""]).select([])
        return pa.Table.from_arrays([self._array(field) for field in schema], schema=schema)

    def _array(self, field: pa.Field) -> pa.Array:
        text = self._text(field.name)
        if field.type == _INT64_LIST and (lists := self._integer_lists(text)) is not None:
            integers, offsets, is_valid = lists
            validity = (
                None if is_valid.all() else pa.py_buffer(np.packbits(is_valid, bitorder="little"))
            )
            buffers = [validity, offsets_buffer(offsets, _INT64_LIST)]
            return pa.Array.from_buffers(
                _INT64_LIST, len(is_valid), buffers, children=[as_arrow(integers)]
            )
        values = self._values(field.name, text)
        if field.type == _INT64_LIST and field.name in INTEGER_COLUMNS:
            values = [row and [one if one is None else int(one) for one in row] for row in values]
        try:
            return pa.array(values, field.type)
        except UnicodeError:
            row = next(row for row, value in enumerate(values) if not _is_unicode(value))
            after = ". Fix that row, or leave the column out."
            raise RowError(
                f"Column {field.name!r} has half of a surrogate pair in", row, after
            ) from None

    def records(self, names: Sequence[str]) -> list[dict[str, Any]]:
        """Each row's own keys among `names`, with the values as they are written."""
        records: list[dict[str, Any]] = [{} for _ in self._rows]
        for name in set(names) & set(chain.from_iterable(self._rows)):
            values = self._values(name, self._text(name))
            for record, row, value in zip(records, self._rows, values, strict=True):
                if name in row:
                    record[name] = value
        return records

    def _text(self, name: str) -> bytes:
        return b",".join([row.get(name, b"null") for row in self._rows])

    def _values(self, name: str, text: bytes) -> list[Any]:
        try:
            return list(msgspec.json.decode(b"[%b]" % text))
        except ValueError:  # NaN, for example
            rows = (b'{"": %b}' % bytes(row.get(name, b"null")) for row in self._rows)
            return [parse_line(line, number)[""] for number, line in enumerate(rows)]

    def _integer_lists(self, text: bytes) -> tuple[Ints, Ints, NDArray[np.bool_]] | None:
        values, offsets = (
            np.empty(len(text) // 2 + 1, np.int64),
            np.zeros(len(self._rows) + 1, np.int64),
        )
        is_valid = np.ones(len(self._rows), np.bool_)
        if _parse_integer_lists(np.frombuffer(text, np.uint8), values, offsets, is_valid):
            return values[: offsets[-1]], offsets, is_valid
        return None


def _is_unicode(value: Any) -> bool:
    return not re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False))


@kernel
def _parse_integer_lists(
    text: NDArray[np.uint8], values: Ints, offsets: Ints, is_valid: NDArray[np.bool_]
) -> bool:
    """`text` is valid JSON values with commas between. False unless each is null or such a list."""
    at = row = count = 0
    end = len(text)
    while at < end and row < len(is_valid):
        if text[at] == _N:
            is_valid[row], at = False, at + 4
        elif text[at] != _OPEN:
            return False
        else:
            at += 1
            while at < end:
                digit = int(text[unsigned(at)]) - _ZERO
                if 0 <= digit <= 9:
                    start, value = at, 0
                    while 0 <= digit <= 9:
                        value, at = 10 * value + digit, at + 1
                        digit = int(text[unsigned(at)]) - _ZERO if at < end else -1
                    if at - start > _MAX_DIGITS:
                        return False
                    values[unsigned(count)] = (
                        -value if text[unsigned(start - 1)] == _MINUS else value
                    )
                    count += 1
                byte, at = digit + _ZERO, at + 1
                if byte == _CLOSE:
                    break
                if byte != _COMMA and byte > _SPACE and byte != _MINUS:
                    return False
        row, at = row + 1, at + 1
        offsets[row] = count
    return row == len(is_valid)
