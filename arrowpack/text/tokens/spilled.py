"""The token columns of a very long text, which a job keeps in a temporary file."""

from __future__ import annotations

import mmap
import tempfile
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from arrowpack.errors import FileError

MAX_HELD = 1 << 27
"""The bytes of one column that a job holds in memory."""
_RELEASE_SECONDS = 0.01


def joined(sections: Iterable[Any], may_spill: bool) -> bytearray | mmap.mmap:
    """The bytes of these arrays, one after the other, without a second copy."""
    arrays = iter(sections)
    held = bytearray()
    for array in arrays:
        held += array.data
        if may_spill and len(held) > MAX_HELD:
            return _in_file(held, arrays)
    return held


def _in_file(start: bytearray, rest: Iterator[Any]) -> mmap.mmap:
    with tempfile.TemporaryFile(buffering=0) as file:
        for data in chain([start], rest):
            _write(file, data)
            start.clear()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if hasattr(mmap, "MADV_DONTNEED"):
        threading.Thread(target=_release_pages, args=[weakref.ref(mapped)], daemon=True).start()
    return mapped


def _write(file: Any, data: Any) -> None:
    with memoryview(data) as whole, whole.cast("B") as view:
        written = 0
        try:
            while written < len(view):
                written += file.write(view[written:])
        except OSError as error:
            raise FileError(
                f"Can't write the tokens of a very long text to {tempfile.gettempdir()}: {error}. "
                "Set TMPDIR to a folder with room for 4 bytes a token."
            ) from None


def _release_pages(reference: weakref.ref[mmap.mmap]) -> None:
    """Unmap the pages that were read, for as long as the file is in use.

    The system could drop them at any time. But Dask and Slurm count them as the worker's memory,
    and end a worker that has too much.
    """
    while (mapped := reference()) is not None:
        mapped.madvise(mmap.MADV_DONTNEED)
        del mapped
        time.sleep(_RELEASE_SECONDS)
