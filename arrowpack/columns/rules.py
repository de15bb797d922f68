"""Checking packs against the options that they are said to follow."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from arrowpack.columns.packs import Packs
from arrowpack.columns.schema import POSITION_IDS, Roles
from arrowpack.jit import ranges
from arrowpack.options import Options


def broken_rules(packs: Packs, roles: Roles, options: Options) -> Iterator[tuple[str, int]]:
    """Each broken rule, in words that follow "row 3", with the first pack that breaks it."""
    for rule, broken in _rules(packs, roles, options):
        if broken.any():
            yield rule, int(broken.argmax())


def _rules(packs: Packs, roles: Roles, options: Options) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    yield "is empty", packs.fills == 0
    yield f"is longer than {options.seq_length:,} tokens", packs.fills > options.seq_length
    if options.max_sequences is not None:
        yield f"has more than {options.max_sequences} pieces", packs.counts > options.max_sequences
    if roles.adds_positions:
        expected = ranges(np.full_like(packs.lengths, options.position_start), packs.lengths)
        yield f"has wrong {POSITION_IDS}", _differs(packs, POSITION_IDS, expected)


def _differs(packs: Packs, name: str, expected: NDArray[np.int64]) -> NDArray[np.bool_]:
    """For each pack, whether a token column is other than `expected`."""
    found = packs.values(name).to_numpy(zero_copy_only=False)
    broken = np.ones(len(packs.fills), np.bool_)
    if len(found) == len(expected):
        broken[:] = False
        broken[
            np.searchsorted(packs.fills.cumsum(), np.flatnonzero(found != expected), "right")
        ] = True
    return broken
