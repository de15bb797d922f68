"""The advice for a column that a job can't carry."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from arrowpack.errors import Arg, ArrowpackError


def _leave_out(option: str) -> tuple[str | Arg, ...]:
    return " Or leave the column out: with ", Arg(option, ...), ", name only the columns to keep."


LEAVE_OUT = _leave_out("columns")
"""The last sentence of an error about a column that a job can't carry."""


@contextmanager
def advising(option: str) -> Iterator[None]:
    """In this block, errors that end with `LEAVE_OUT` name this option in place of `columns`."""
    try:
        yield
    except ArrowpackError as error:
        cause = error.parts[: -len(LEAVE_OUT)]
        advice = error.parts[-len(LEAVE_OUT) :]
        if advice != LEAVE_OUT:
            raise
        raise type(error)(*cause, *_leave_out(option)) from None
