"""What arrowpack raises, and how it warns."""

from __future__ import annotations

import difflib
import importlib
import inspect
import re
import sys
import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, SupportsInt

_SENTENCES = re.compile(r"(?<=\.)(?= (?:[A-Z]|$))|^(?= [A-Z])")


class Arg(NamedTuple):
    """An option that a message names. Python and the command line each spell it their own way.

    `Arg("seed")` is the name alone, `Arg("seed", 0)` is a value, and `Arg("seed", ...)` stands for
    a value that the user chooses.
    """

    name: str
    value: Any = None

    def __str__(self) -> str:
        if self.value is None:
            return self.name
        return f"{self.name}={'' if self.value is ... else repr(self.value)}"


class Placeholder(str):
    """A word such as ID that stands for a value in an `Arg`. It is shown without quotes."""

    def __repr__(self) -> str:
        return str(self)


Advice = tuple[str | Arg, ...]
"""Parts of a message that say what to do."""
NO_SHUFFLE = Arg("seed", Placeholder("None"))


class _Message(Exception):
    """A message in parts: text, and the options that it names."""

    def __init__(self, *parts: str | Arg) -> None:
        self.parts = parts
        super().__init__(self.spelled(str))

    def spelled(self, spell: Callable[[Arg], str], known: Container[str] | None = None) -> str:
        """The text. Advice, which follows the first sentence, may name only `known` options."""
        sentences, unusable = [""], set()
        for part in self.parts:
            if isinstance(part, Arg) and known is not None and part.name not in known:
                unusable.add(len(sentences) - 1)
            rest, *more = [spell(part)] if isinstance(part, Arg) else _SENTENCES.split(str(part))
            sentences[-1:] = sentences[-1] + rest, *more
        return "".join(
            sentence for at, sentence in enumerate(sentences) if at not in unusable - {0}
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.parts


class ArrowpackError(_Message):
    """The base class of every error that arrowpack raises.

    Each error is also a `ValueError`, `TypeError`, `OSError`, `ImportError` or `RuntimeError`. Row
    numbers in messages count from 0.
    """


class ArrowpackWarning(_Message, UserWarning):
    """The class of every warning that arrowpack gives.

    A warning says that tokens were left out, or that something was assumed, although you didn't ask
    for it.
    """


class InvalidValueError(ArrowpackError, ValueError):
    """An option or an input has a value that can't be used."""


class InvalidTypeError(ArrowpackError, TypeError):
    """An option or an input has the wrong type."""


class NotTokenisedError(InvalidTypeError):
    """The input has no column of token ids."""


class RowError(InvalidValueError):
    """An error in one input row.

    The row number is stored apart from the text. Code that packs a part of a larger input can then
    replace it with the row's number in the whole input.
    """

    def __init__(self, before: str, row: SupportsInt, *after: str | Arg) -> None:
        super().__init__(f"{before} row {int(row)}", *after)
        self.before, self.row, self.after = before, int(row), after

    def at(self, row: int) -> RowError:
        return RowError(self.before, row, *self.after)

    def __reduce__(self) -> tuple[Any, ...]:
        return RowError, (self.before, self.row, *self.after)


class BadRowError(InvalidValueError):
    """What is wrong with one row of text. The caller adds which row it is."""


class UnusableOutputError(InvalidValueError):
    """A job's finished parts can't be used either, so they are removed."""


class FileError(ArrowpackError, OSError):
    """A file can't be read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """A source isn't there."""


class ExistsError(FileError, FileExistsError):
    """The destination already holds something else."""


class NewerFormatError(InvalidValueError):
    """The data was written by a later release."""


class MissingExtraError(ArrowpackError, ImportError):
    """An optional dependency isn't installed, or is too old."""


class UnknownLibraryError(ArrowpackError, RuntimeError):
    """A release of another library lacks a name that one of arrowpack's checks needs."""

    @classmethod
    def lacking(cls, name: str) -> UnknownLibraryError:
        """`name` starts with that of the library, which is imported."""
        library = name.partition(".")[0]
        version = getattr(sys.modules[library], "__version__", "of an unknown version")
        return cls(
            f"{library} {version} has no {name}, which arrowpack needs to check that training is "
            f"right. Upgrade arrowpack, or install an earlier release of {library}."
        )


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs {error.name}, which comes with arrowpack's {extra!r} extra. "
            f"From the checkout, run: pip install '.[{extra}]'"
        ) from None


def require_version(what: str, package: str, allowed: str, why: str) -> None:
    """For a feature that needs a newer release than arrowpack's install does."""
    from packaging.specifiers import SpecifierSet

    found = importlib.import_module(package).__version__
    if not SpecifierSet(allowed).contains(found, prereleases=True):
        raise MissingExtraError(
            f"{what} needs {package}{allowed}, but this is {found}, in which {why}. Run: pip "
            f"install '{package}{allowed}'"
        )


@contextmanager
def counting_rows_from(first: int) -> Iterator[None]:
    """Number the rows in errors as in a larger input, where this part starts at row `first`."""
    try:
        yield
    except RowError as error:
        raise error.at(first + error.row) from None


@contextmanager
def naming(file: object) -> Iterator[None]:
    """Put a file's name before errors about its contents."""
    try:
        yield
    except (InvalidValueError, InvalidTypeError) as error:
        error_type = InvalidValueError if isinstance(error, RowError) else type(error)
        raise error_type(f"{file}: ", *error.parts) from None


def failing_rows(check: Callable[[Any], object], rows: Any, first: int = 0) -> list[RowError]:
    """The error of each row on which `check` fails. They are found by halving a list or a table."""
    try:
        check(rows)
    except RowError as error:
        if len(rows) == 1:
            return [error.at(first)]
        half = len(rows) // 2
        return failing_rows(check, rows[:half], first) + failing_rows(
            check, rows[half:], first + half
        )
    return []


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def suggest(word: object, choices: Iterable[str]) -> str:
    """The sentence that follows "there is no such name"."""
    choices = list(choices)
    if close := difflib.get_close_matches(str(word), choices, n=1, cutoff=0.75):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from {', '.join(map(repr, choices))}." if choices else "There are none."


def warn(*parts: str | Arg) -> None:
    """Warn at the nearest caller outside this package, however deep the call came from."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(ArrowpackWarning(*parts), stacklevel=level)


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
