"""Noticing that a source file has changed since its job listed it."""

from __future__ import annotations

from collections.abc import Sequence

import pyarrow.fs as pafs

from arrowpack.errors import InvalidValueError
from arrowpack.sources.base import File, reading
from arrowpack.storage.manifest import Input, sha256_of
from arrowpack.util.threads import map_in_order

_SECOND_NS = 10**9


def require_unchanged(files: Sequence[File]) -> None:
    """Compare each file's size and time with the listed ones. Call this after reading."""
    files = [one for file in files for one in (file, *file.companions)]
    for file, is_same in zip(files, map_in_order(_is_unchanged, files), strict=True):
        if not is_same:
            raise _changed(file)


def require_same_content(files: Sequence[File], recorded: Sequence[Input]) -> None:
    """`require_unchanged`, and a file without a time is also compared by its checksum."""
    require_unchanged(files)
    for file, before in zip(files, recorded, strict=True):
        if before.sha256 is not None and sha256_of(file) != before.sha256:
            raise _changed(file)


def _is_unchanged(file: File) -> bool:
    with reading(file):
        if (fsspec := file.fsspec) is not None:
            fsspec.invalidate_cache(file.path)
        now = file.filesystem.get_file_info(file.path)
    if now.type != pafs.FileType.File or now.size != file.size:
        return False
    if now.mtime_ns is None or file.modified_ns is None:
        return True
    # A store may list milliseconds, and give whole seconds when it is asked for one file.
    unit = _SECOND_NS if "://" in file.name else 1
    return bool(now.mtime_ns // unit == file.modified_ns // unit)


def _changed(file: File) -> InvalidValueError:
    return InvalidValueError(
        f"{file.name} was changed or removed while the job ran, so rows could be lost or "
        "repeated. Wait until nothing writes to the source."
    )
