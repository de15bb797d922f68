"""The advice for a column that a job can't carry."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from arrowpack.errors import Arg, ArrowpackError


def _leave_out(option: str) -> tuple[str | Arg, ...]:
    return " Or leave the column out: with ", Arg(option, ...), ", name only the columns to keep."


LEAVE_OUT = _leave_out("columns")
"""The last sentence of such an error."""


@contextmanager
def advising(option: str) -> Iterator[None]:
    """For a job in which this option names the columns to keep."""
    try:
        yield
    except ArrowpackError as error:
        cause, advice = error.parts[: -len(LEAVE_OUT)], error.parts[-len(LEAVE_OUT) :]
        if advice != LEAVE_OUT:
            raise
        raise type(error)(*cause, *_leave_out(option)) from None
