"""A very long text: tokenising it in sections, and keeping its tokens in a temporary file.

The ids are those that the text has as a whole. Each section starts with the end of the one before.
In that overlap, the ids near an edge may be wrong. Two sections are joined where both give the same
ids as the overlap alone:

    section 1   ....................|=========xx
    overlap                       xx|===========
    section 2                     xx|===========..............
"""

from __future__ import annotations

import mmap
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrowpack.errors import FileError

Ids = NDArray[np.int32]

_OVERLAP = 2000  # characters
_MIN_AGREEMENT = 32  # tokens
_SHIFTS = 32
MAX_HELD = 1 << 27
"""The bytes of one column that a job holds in memory."""
_RELEASE_SECONDS = 0.01


def ids_in_sections(chunks: Iterator[str], encode: Callable[[str], Ids]) -> Iterator[Ids]:
    section = next(chunks, "")
    ids = encode(section)
    given = 0  # how many of `ids` an earlier section has given
    for chunk in chunks:
        overlap, alone, agrees_from = _overlap(section, ids[given:], encode)
        following = encode(overlap + chunk)
        agrees_to = _equal_start(alone, following)
        if agrees_to - agrees_from >= _MIN_AGREEMENT:
            yield ids[given : len(ids) - len(alone) + agrees_to]
            section, ids, given = overlap + chunk, following, agrees_to
        else:
            section += chunk + _at_least(len(section) // 2, chunks)  # so that time stays linear
            ids = encode(section)
    yield ids[given:]


def _overlap(section: str, ids: Ids, encode: Callable[[str], Ids]) -> tuple[str, Ids, int]:
    """The end of a section, its ids alone, and the first of those from which they end as `ids` do.

    In a run of digits or of one character, tokens are counted from the run's start, such as three
    digits at a time. So several starts are tried.
    """
    for shift in range(_SHIFTS):
        overlap = section[-_OVERLAP - shift :]
        alone = encode(overlap)
        agreeing = _equal_start(ids[::-1], alone[::-1])
        if agreeing >= _MIN_AGREEMENT:
            break
    return overlap, alone, len(alone) - agreeing


def _equal_start(first: Ids, second: Ids) -> int:
    is_equal = first[: len(second)] == second[: len(first)]
    return int(np.append(is_equal, False).argmin())


def _at_least(length: int, chunks: Iterator[str]) -> str:
    text = ""
    while len(text) < length and (chunk := next(chunks, "")):
        text += chunk
    return text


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
