"""Refusing paths that pyarrow can't take. Its file systems have only UTF-8 names."""

from __future__ import annotations

import os
import re
from typing import Any

import pyarrow.fs as pafs

from arrowpack.errors import InvalidTypeError, InvalidValueError
from arrowpack.sources.uris import without_credentials
from arrowpack.util.checks import NOT_UTF8


def text_of(location: Any) -> str:
    """A path or URI that the user gave, as a string."""
    if not isinstance(location, str | os.PathLike):
        raise InvalidTypeError(f"Expected a path or a URI, not {type(location).__name__}.")
    text = os.fsdecode(location)
    if "\0" in text:
        raise InvalidValueError(f"The path {without_credentials(text)!r} has a null character.")
    return text


def require_utf8(path: str) -> str:
    if NOT_UTF8.search(path):
        raise _not_utf8(path)
    return path


def listed_path(info: pafs.FileInfo) -> str:
    try:
        return str(info.path)
    except UnicodeDecodeError as error:
        raise _not_utf8(error.object.decode(errors="surrogateescape")) from None


def _not_utf8(path: str) -> InvalidValueError:
    """The error names the first part of the path that isn't UTF-8, which may be a folder."""
    shown = without_credentials(path)
    name = next((name for name in shown.split("/") if NOT_UTF8.search(name)), shown)
    return InvalidValueError(
        f"The path {_escaped(shown)} isn't UTF-8, so arrowpack can't use it. Give "
        f"{_escaped(name)} another name."
    )


def _escaped(text: str) -> str:
    """The text with each wrong byte as a shell writes it, such as \\xff."""

    def escape(found: re.Match[str]) -> str:
        return f"\\x{ord(found[0]) & 0xFF:02x}"

    return NOT_UTF8.sub(escape, text)
