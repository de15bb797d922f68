"""Decoding a long JSON string a chunk at a time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from arrowpack.util.long_text import CHUNK, LONG, LongText

_LONGEST_ESCAPE = 12  # bytes of a surrogate pair


def long_string(raw: Any) -> LongText | None:
    """The string that this JSON text spells. None unless that is a long and valid string."""
    data = memoryview(raw)
    if len(data) <= LONG or data[0] != ord('"'):
        return None
    text = LongText(partial(_chunks, data[1:-1]))
    with suppress(ValueError):
        return text.checked()
    return None


def _chunks(data: memoryview) -> Iterator[str]:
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
