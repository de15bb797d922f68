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


def ids_in_sections(chunks: Iterator[str], encode: Callable[[str], Ids]) -> Iterator[Ids]:
    section = next(chunks, "")
    ids = encode(section)
    given = 0  # how many of `ids` an earlier section has given
    for chunk in chunks:
        overlap = section[-_OVERLAP:]
        alone = encode(overlap)
        following = encode(overlap + chunk)
        agrees_from = len(alone) - _equal_start(ids[given:][::-1], alone[::-1])
        agrees_to = _equal_start(alone, following)
        if agrees_to - agrees_from >= _MIN_AGREEMENT:
            yield ids[given : len(ids) - len(alone) + agrees_to]
            section, ids, given = overlap + chunk, following, agrees_to
        else:
            section += chunk + _at_least(len(section) // 2, chunks)  # so that time stays linear
            ids = encode(section)
    yield ids[given:]


def _equal_start(first: Ids, second: Ids) -> int:
    is_equal = first[: len(second)] == second[: len(first)]
    return int(np.append(is_equal, False).argmin())


def _at_least(length: int, chunks: Iterator[str]) -> str:
    text = ""
    while len(text) < length and (chunk := next(chunks, "")):
        text += chunk
    return text
