"""The paths, URIs and globs that the user gives: opening, matching, and showing them in messages.

A path that isn't UTF-8 is refused, because pyarrow's file systems can't take it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from os.path import commonprefix
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote, unquote

import pyarrow as pa
import pyarrow.fs as pafs

from arrowpack.errors import FileError, InvalidTypeError, InvalidValueError, first_few
from arrowpack.util.checks import NOT_UTF8

# A secret key may hold slashes. After a host's port, an @ belongs to the path.
_USER = re.compile(r"(?:(?<=s3://)[^/:@]+:|(?<=://)[^/:@]+:(?!\d+/))(.*?)@")
_QUERY = re.compile(r"\?\w+=.*", re.DOTALL)
WILDCARD = re.compile(r"[*?[]")


def without_credentials(uri: str) -> str:
    """The URI without its user and secret, and without its query, which may hold a token."""
    return _QUERY.sub("", _USER.sub("", uri, count=1)) if "://" in uri else uri


def open_uri(uri: str) -> tuple[pafs.FileSystem, str]:
    """The file system and the path of a URI.

    A path may hold spaces and wildcards. Only `?name=` starts the file system's options.
    """
    scheme = uri.partition("://")[0]
    quoted = uri
    if not scheme.startswith("fsspec+") and scheme != "hf":  # these take the path as it is
        quoted = _quoted(uri)
    try:
        filesystem, path = pafs.FileSystem.from_uri(quoted)
    except (pa.ArrowException, OSError, ImportError, ValueError) as error:
        shown = without_credentials(uri)
        reason = str(error).replace(quoted, shown).replace(quoted.removeprefix("fsspec+"), shown)
        if user := _USER.search(uri):
            reason = reason.replace(user[1] or "***", "***")
        raise FileError(f"Can't open {shown}: {reason}") from None
    return filesystem, path


def _quoted(uri: str) -> str:
    if user := _USER.search(uri):
        uri = uri[: user.start(1)] + quote(unquote(user[1]), safe="") + uri[user.end(1) :]
    scheme, _, rest = uri.partition("://")
    address = _QUERY.sub("", rest)
    host, slash, path = address.partition("/")
    return f"{scheme}://{host}{slash}{quote(unquote(path), safe='/:=')}{rest[len(address) :]}"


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


def matches(pattern: str, name: str) -> bool:
    return bool(_compiled(pattern).match(name))


@lru_cache
def _compiled(pattern: str) -> re.Pattern[str]:
    from fsspec.utils import glob_translate

    try:
        return re.compile(glob_translate(pattern))
    except ValueError as error:
        raise InvalidValueError(f"The glob {pattern!r} can't be used: {error}") from None


@dataclass(frozen=True)
class Listing:
    """The folder of a source. Names are paths below it."""

    source: str
    folder: str
    unmatched: Collection[str]
    """The names that the source leaves out, if it is a glob."""

    def sources_for(
        self, wanted: Sequence[str], data: Collection[str], preferred: Sequence[str] = ()
    ) -> str:
        """A glob that matches `wanted` and no other `data`, or else their paths. For messages."""
        unwanted = {*data, *self.unmatched} - {*wanted}
        patterns = [] if WILDCARD.search(self.folder) else [*preferred, *_patterns(wanted)]
        for pattern in patterns:
            has_all = all(matches(pattern, name) for name in wanted)
            if has_all and not any(matches(pattern, name) for name in unwanted):
                return f"'{self.folder}/{pattern}'"
        return first_few([f"'{self.folder}/{name}'" for name in wanted])


def _patterns(names: Sequence[str]) -> Iterator[str]:
    """Globs that may match these names, the simplest first."""
    if len(names) == 1:
        return
    suffixes = {PurePosixPath(name).suffix for name in names}
    suffix = suffixes.pop() if len(suffixes) == 1 else ""
    prefix = commonprefix(names)  # noqa: RUF071
    folder = prefix[: prefix.rfind("/") + 1]
    yield f"{folder}*{suffix}"
    yield f"{prefix}*{suffix}"
    yield f"{folder}**/*{suffix}"
    yield f"{prefix}*/**/*{suffix}"
