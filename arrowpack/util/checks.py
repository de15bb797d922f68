"""Checks of arguments. Each takes the argument's name and value, and returns the value."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

from arrowpack.errors import Arg, InvalidTypeError, InvalidValueError, suggest


def integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    """`value` as a plain int, from any integer type, within bounds."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise InvalidTypeError(Arg(name), f" must be an integer, not {value!r}.")
    if number < low or (high is not None and number > high):
        bounds = f"at least {low:,}" if high is None else f"from {low:,} to {high:,}"
        raise InvalidValueError(Arg(name), f" must be {bounds}, not {number:,}.")
    return number


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InvalidTypeError(Arg(name), f" must be True or False, not {value!r}.")
    return value


def one_of(name: str, value: Any, choices: Sequence[str]) -> Any:
    if value not in choices:
        raise InvalidValueError(f"There is no {name} {value!r}. {suggest(value, choices)}")
    return value


def column_name(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InvalidTypeError(Arg(name), f" takes the name of a column, not {value!r}.")
    return value


def column_names(name: str, value: Any) -> tuple[str, ...]:
    """One column name or several, without repeats."""
    several = isinstance(value, Iterable) and not isinstance(value, str)
    return tuple(dict.fromkeys(column_name(name, item) for item in (value if several else [value])))


def share(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise InvalidValueError(
            Arg(name), f" must be a share between 0 and 1, such as 0.01, not {value!r}."
        )
    return float(value)
