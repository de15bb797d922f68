"""Matching two streams of digests against each other, keeping only what is still unmatched."""

from __future__ import annotations

import numpy as np

from arrowpack.util.arrays import Ints

SOURCE, OUTPUT = 0, 1
_MIN_TO_CANCEL = 1 << 20


class Matcher:
    """The entries of the source and of the output that have no match yet.

    An entry is a digest, then a file's number, a row in that file, and a piece of that row.
    """

    def __init__(self) -> None:
        self._sides: list[list[Ints]] = [[np.empty((0, 4), np.int64)] for _ in (SOURCE, OUTPUT)]
        self._held = 0
        self._cancel_at = _MIN_TO_CANCEL

    def add(self, side: int, digests: Ints, file: int, rows: Ints, pieces: Ints) -> None:
        self._sides[side].append(
            np.stack([digests, np.full_like(rows, file), rows, pieces], axis=1)
        )
        self._held += len(digests)
        if self._held >= self._cancel_at:
            self.cancel()

    def cancel(self) -> tuple[Ints, Ints]:
        """Cancel equal digests one for one, and return what is left on each side."""
        source, output = (_by_digest(np.concatenate(side)) for side in self._sides)
        source, output = _unmatched(source, output), _unmatched(output, source)
        self._sides = [[source], [output]]
        self._held = len(source) + len(output)
        self._cancel_at = max(2 * self._held, _MIN_TO_CANCEL)
        return source, output


def _by_digest(entries: Ints) -> Ints:
    return entries[np.argsort(entries[:, 0], kind="stable")]


def _unmatched(entries: Ints, others: Ints) -> Ints:
    """The entries that remain after each one in `others` cancels one with the same digest."""
    digests = entries[:, 0].copy()
    other_digests = others[:, 0].copy()
    rank = np.arange(len(digests)) - np.searchsorted(digests, digests)
    first_match = np.searchsorted(other_digests, digests)
    matched = np.searchsorted(other_digests, digests, "right") - first_match
    left: Ints = entries[rank >= matched]
    return left
