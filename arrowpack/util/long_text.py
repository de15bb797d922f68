"""A text that is too long to hold as one Python string, which takes up to 4 bytes a character."""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

LONG = 1 << 23
"""A text with more bytes or characters than this is long."""
CHUNK = 1 << 19


@dataclass(frozen=True)
class LongText:
    chunks: Callable[[], Iterator[str]]
    """Each call gives the text from its start, about `CHUNK` characters at a time."""

    @classmethod
    def of(cls, text: str) -> LongText:
        return cls(lambda: (text[start : start + CHUNK] for start in range(0, len(text), CHUNK)))

    def checked(self) -> LongText:
        """Read it once, so that an error in its bytes comes now."""
        deque(self.chunks(), maxlen=0)
        return self

    def __str__(self) -> str:
        return "".join(self.chunks())


def decoded_chunks(stream: Any, encoding: str, newline: str | None) -> Iterator[str]:
    """The text of a binary stream. `encoding` and `newline` are as for `open`."""
    with io.TextIOWrapper(stream, encoding, newline=newline) as text:
        yield from iter(partial(text.read, CHUNK), "")
