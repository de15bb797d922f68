"""Tokenising a long text in sections, with the ids that it has as a whole.

Each section starts with the end of the one before. In that overlap, the ids near an edge may be
wrong. Two sections are joined where both give the same ids as the overlap alone:

    section 1   ....................|=========xx
    overlap                       xx|===========
    section 2                     xx|===========..............
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]

_OVERLAP = 2000  # characters
_MIN_AGREEMENT = 32  # tokens
_SHIFTS = 32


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
