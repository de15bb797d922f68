"""Matching globs, and finding the glob that an error should offer."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from os.path import commonprefix
from pathlib import PurePosixPath

from arrowpack.errors import InvalidValueError, first_few

WILDCARD = re.compile(r"[*?[]")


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
