"""From lines of JSON to columns.

A kernel parses the lists of integers. msgspec checks the rest of each line, and finds the text of
each top-level value without parsing it. Other selected columns become Python values, whose
integers are exact.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from typing import Any, TypeVar

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arrowpack.core.columns.index import as_numpy
from arrowpack.core.columns.values import root_of
from arrowpack.errors import RowError, failing_rows
from arrowpack.sources.json.integer_lists import INT64_LIST, IntegerLists, is_worth_searching
from arrowpack.sources.json.types import INTEGER_COLUMNS, Seen, spells_integer
from arrowpack.util.jit import kernel
from arrowpack.util.long_text import CHUNK, LONG, LongText

_ROW = msgspec.json.Decoder(dict[str, msgspec.Raw])
_OPEN, _CLOSE = b"[]"
_QUOTE, _BACKSLASH, _OPEN_OBJECT, _CLOSE_OBJECT = b'"\\{}'
_MAX_DEPTH = 40  # Arrow and Parquet have limits of their own
_T = TypeVar("_T")
_LONGEST_ESCAPE = 12  # bytes of a surrogate pair


def parse_line(line: bytes, row: int) -> dict[str, Any]:
    """Parse a row with `json`, which also reads the NaN and Infinity that Python writes."""
    try:
        value = json.loads(line.decode("utf-8-sig").removesuffix("\n"))
        if not isinstance(value, dict):
            raise ValueError(f"it is {json.dumps(value):.40}")
    except RecursionError:
        raise _too_deep(row) from None
    except ValueError as error:
        raise RowError(
            "Can't read",
            row,
            f": {str(error).replace('line 1 ', '')}. A file must be UTF-8, and hold JSON objects: "
            "one per line, all indented, or in one array. Fix that row.",
        ) from None
    return value


def _too_deep(row: int) -> RowError:
    after = f": it is nested over {_MAX_DEPTH} levels deep, the limit for a column. Remove it."
    return RowError("Can't read", row, after)


def converted(lines: list[bytes], convert: Callable[[LineBlock], _T]) -> tuple[_T, list[RowError]]:
    """The result of `convert`, with an empty row for each bad row, and the bad rows' errors."""
    with suppress(RowError):
        return convert(LineBlock(lines)), []
    errors = failing_rows(lambda some: convert(LineBlock(some)), lines)
    return convert(LineBlock(with_empty_rows(lines, errors))), errors


def with_empty_rows(lines: list[bytes], errors: Sequence[RowError]) -> list[bytes]:
    bad = {error.row for error in errors}
    return [b"{}" if row in bad else line for row, line in enumerate(lines)] if bad else lines


class LineBlock:
    """Some lines, as the JSON text of each value. `converted` gives its errors their rows."""

    def __init__(self, lines: Sequence[bytes]) -> None:
        self._lines = lines
        longest = max(lines, key=len, default=b"")
        self._has_long_line = len(longest) > LONG
        self._lists = IntegerLists(lines) if is_worth_searching(longest) else None
        try:
            self._short_rows = _rows_of(self._lists.short_lines) if self._lists else self._rows
        except RowError:
            _rows_of(lines)  # which raises too, and names the place in the line as it was written
            raise

    @cached_property
    def _rows(self) -> list[Mapping[str, Any]]:
        return _rows_of(self._lines)

    @cached_property
    def names(self) -> list[str]:
        return list(dict.fromkeys(chain.from_iterable(self._short_rows)))

    def seen(self, columns: Sequence[str] | None) -> Seen:
        names = [name for name in self.names if columns is None or name in columns]
        nested = [name for name in columns or () if root_of(name, self.names) != name]
        names += (name for name in nested if any(_nested(row, name) for row in self._short_rows))
        return Seen(fields={name: self._seen(name) for name in names})

    def _seen(self, name: str) -> Seen:
        if (lists := self._integer_lists(name)) is None:
            return Seen.of(self._storable(name), name in INTEGER_COLUMNS)
        if lists.null_count == len(lists):
            return Seen()
        values = as_numpy(lists.values)
        items = Seen(
            frozenset([int] if len(values) else []),
            int(values.min(initial=0)),
            int(values.max(initial=0)),
        )
        return Seen(frozenset([list]), items=items)

    def table(self, schema: pa.Schema, selects: bool = True) -> pa.Table:
        if not selects:
            # Only a bad row has a column that the schema lacks, and that may be why it is bad.
            for name in {*self.names} - {*schema.names}:
                self._seen(name)
        if not len(schema):
            return pa.table([pa.nulls(len(self._lines))], [""]).select([])
        return pa.Table.from_arrays([self._array(field) for field in schema], schema=schema)

    def _array(self, field: pa.Field) -> pa.Array:
        if field.type == INT64_LIST and (lists := self._integer_lists(field.name)) is not None:
            return lists
        values = self._storable(field.name)
        if field.name in INTEGER_COLUMNS and field.type in (INT64_LIST, pa.list_(pa.uint64())):
            values = [_integers(field.name, row) for row in values]
        return pa.array(values, field.type)

    def _storable(self, name: str) -> list[Any]:
        """The values, if Arrow and Parquet can hold them."""
        text = self._text(name)
        if _depth(np.frombuffer(text, np.uint8)) > _MAX_DEPTH:
            raise _too_deep(0)
        with suppress(ValueError):
            return list(msgspec.json.decode(b"[%b]" % text))
        values = self._values(text)
        if not _is_unicode(values):
            after = ". Fix that row, or leave the column out."
            raise RowError(f"Column {name!r} has half of a surrogate pair in", 0, after)
        return values

    def records(self, names: Sequence[str]) -> list[dict[str, Any]]:
        """For each row, the keys among `names` that it has, with the values as written."""
        records: list[dict[str, Any]] = [{} for _ in self._rows]
        for name in set(names) & set(self.names):
            for record, row, value in zip(records, self._rows, self._column(name), strict=True):
                if name in row:
                    record[name] = value
        return records

    def _column(self, name: str) -> list[Any]:
        if not self._has_long_line:
            return self._values(self._text(name))
        texts = (row.get(name, b"null") for row in self._rows)
        return [_long_string(text) or self._values(text)[0] for text in texts]

    def _text(self, name: str) -> bytes:
        text = _text_of(self._short_rows, name)
        if self._lists is not None and self._lists.may_be_in(text):
            return _text_of(self._rows, name)
        return text

    def _values(self, text: bytes) -> list[Any]:
        try:
            return list(msgspec.json.decode(b"[%b]" % text))
        except (ValueError, RecursionError):  # NaN, for example
            return list(parse_line(b'{"": [%b]}' % text, 0)[""])

    def _integer_lists(self, name: str) -> pa.Array | None:
        if self._lists is None or "." in name:  # a nested list is still in its line
            return None
        return self._lists.column(_text_of(self._short_rows, name))


def _rows_of(lines: Sequence[bytes]) -> list[Mapping[str, Any]]:
    try:
        return list(map(_ROW.decode, lines))
    except (ValueError, RecursionError):
        return list(map(_split, lines))


def _text_of(rows: Sequence[Mapping[str, Any]], name: str) -> bytes:
    if "." in name:
        return b",".join([_nested(row, name) or b"null" for row in rows])
    return b",".join([row.get(name, b"null") for row in rows])


def _split(line: bytes) -> Mapping[str, Any]:
    with suppress(ValueError, RecursionError):
        return _ROW.decode(line)
    values = parse_line(line, 0)
    if not _is_unicode(list(values)):
        raise RowError("A key has half of a surrogate pair in", 0, ". Fix that row.")
    return {name: json.dumps(values[name]).encode() for name in values}


def _nested(row: Mapping[str, Any], name: str) -> bytes | None:
    """The text of a column, or else of a field such as `metadata.url`."""
    if name in row:
        return bytes(row[name])
    root, _, rest = name.partition(".")
    text = bytes(row.get(root, b""))
    return _nested(_split(text), rest) if text.startswith(b"{") else None


def _integers(name: str, row: Any) -> list[int | None] | None:
    if row is not None and not (isinstance(row, list) and all(map(spells_integer, row))):
        raise RowError(
            f"Column {name!r} has a token id that isn't an integer in", 0, ". Fix that row."
        )
    if row is None:
        return None
    return [None if item is None else int(item) for item in row]


def _is_unicode(value: Any) -> bool:
    return not re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False))


@kernel
def _depth(text: NDArray[np.uint8]) -> int:
    depth = deepest = 0
    in_string = escaped = False
    for byte in text:
        if in_string:
            in_string = escaped or byte != _QUOTE
            escaped = not escaped and byte == _BACKSLASH
        else:
            in_string = byte == _QUOTE
            depth += (byte in (_OPEN, _OPEN_OBJECT)) - (byte in (_CLOSE, _CLOSE_OBJECT))
            deepest = max(deepest, depth)
    return deepest


def _long_string(raw: Any) -> LongText | None:
    """The string that this JSON text spells. None unless that is a long and valid string."""
    data = memoryview(raw)
    if len(data) <= LONG or data[0] != ord('"'):
        return None
    text = LongText(partial(_string_chunks, data[1:-1]))
    with suppress(ValueError):
        return text.checked()
    return None


def _string_chunks(data: memoryview) -> Iterator[str]:
    while data:
        text, size = _longest_start(data[:CHUNK])
        yield text
        data = data[size:]


def _longest_start(data: memoryview) -> tuple[str, int]:
    """The longest start of `data` that is a valid string, and its size in bytes.

    A start that ends inside a character or an escape is not valid.
    """
    for size in range(len(data), max(len(data) - _LONGEST_ESCAPE, 0), -1):
        with suppress(ValueError):
            return msgspec.json.decode(b'"%b"' % bytes(data[:size])), size
    raise ValueError("invalid string")
