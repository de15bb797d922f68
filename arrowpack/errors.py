"""What arrowpack raises, and how it warns."""

from __future__ import annotations

import difflib
import importlib
import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, SupportsInt


class ArrowpackError(Exception):
    """Base of every error that arrowpack raises. Each is also the built-in a caller expects."""


class ArrowpackWarning(UserWarning):
    """Tokens were left out, or something was assumed, without the caller asking for it."""


class InvalidValueError(ArrowpackError, ValueError):
    """An option or an input has a value that can't be used."""


class InvalidTypeError(ArrowpackError, TypeError):
    """An option or an input is of the wrong kind."""


class RowError(InvalidValueError):
    """One input row is at fault.

    The message is kept in two halves around the row's number, so that code which packs a part of
    a larger input can say where the row lies in the whole.
    """

    def __init__(self, before: str, row: SupportsInt, after: str) -> None:
        super().__init__(before, int(row), after)
        self.before, self.row, self.after = before, int(row), after

    def __str__(self) -> str:
        return f"{self.before} row {self.row}{self.after}"

    def at(self, row: int) -> RowError:
        return RowError(self.before, row, self.after)


class FileError(ArrowpackError, OSError):
    """A file can't be read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """A source isn't there."""


class ExistsError(FileError, FileExistsError):
    """Something is in the way of the output."""


class NewerFormatError(InvalidValueError):
    """The data was written by a later release."""


class MissingExtraError(ArrowpackError, ImportError):
    """An optional dependency isn't installed."""


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs {error.name}, which comes with arrowpack's {extra!r} extra. "
            f"From the checkout, run: pip install '.[{extra}]'"
        ) from None


@contextmanager
def counting_rows_from(first: int) -> Iterator[None]:
    """Number the rows in errors as in a larger input, where this part starts at row `first`."""
    try:
        yield
    except RowError as error:
        raise error.at(first + error.row) from None


def suggest(word: object, choices: Iterable[str]) -> str:
    """The sentence that follows "there is no such name"."""
    choices = list(choices)
    if close := difflib.get_close_matches(str(word), choices, n=1, cutoff=0.75):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from {', '.join(map(repr, choices))}." if choices else "There are none."


def warn(message: str) -> None:
    """Warn at the nearest caller outside this package, however deep the call came from."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ArrowpackWarning, stacklevel=level)
