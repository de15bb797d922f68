"""Checks of arguments. Each takes the argument's name and value, and returns the value."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable, Sequence
from fractions import Fraction
from numbers import Real
from typing import Any

from arrowpack.errors import Arg, InvalidTypeError, InvalidValueError, suggest

NOT_UTF8 = re.compile("[\ud800-\udfff]")
"""In a path or a command's argument, Python holds each byte that isn't UTF-8 as one of these."""
_NUMBER = r"(?P<number>(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:e[-+]?\d{1,2})?)"
_COUNT = re.compile(rf"{_NUMBER} ?(?P<unit>[a-z]*)")
_SHARE = re.compile(rf"{_NUMBER} ?(?P<percent>%?)")
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d)[,_](?=\d{3}(?!\d))")
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30, "ti": 1 << 40}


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


def token_count(name: str, value: Any, high: int | None = None) -> int:
    """A positive integer, or one as people write it.

    >>> [token_count("size", text) for text in ("100M", "1.5B", "8Mi", "2e6", "50,000")]
    [100000000, 1500000000, 8388608, 2000000, 50000]
    """
    if not isinstance(value, str):
        return integer(name, value, 1, high)
    found = _COUNT.fullmatch(_THOUSANDS_SEPARATOR.sub("", value.strip().lower()))
    if found and found["unit"] in _UNITS:
        count = Fraction(found["number"]) * _UNITS[found["unit"]]
        if count.denominator == 1:
            return integer(name, count.numerator, 1, high)
    if found and found["unit"].endswith("b") and found["unit"] != "b":
        raise InvalidValueError(
            *(Arg(name), f" counts tokens, but {value!r} is a size in bytes. "),
            *("For 100 million tokens, pass ", Arg(name, "100M"), "."),
        )
    raise InvalidValueError(
        Arg(name), f" must be a whole number of tokens, such as 50000 or 100M, not {value!r}."
    )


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
    if NOT_UTF8.search(value):
        raise InvalidValueError(Arg(name), f" takes a name in UTF-8, not {value!r}.")
    return value


def column_names(name: str, value: Any) -> tuple[str, ...]:
    """One column name or several, without repeats."""
    several = isinstance(value, Iterable) and not isinstance(value, str)
    return tuple(dict.fromkeys(column_name(name, item) for item in (value if several else [value])))


def share(name: str, value: Any) -> float:
    """A number between 0 and 1, or its text, which may be a percentage.

    >>> share("holdout", "0.7%")
    0.007
    """
    number = value
    if isinstance(value, str) and (found := _SHARE.fullmatch(value.strip().lower())):
        number = Fraction(found["number"]) / (100 if found["percent"] else 1)
    if not isinstance(number, Real) or not 0 < float(number) < 1:
        raise InvalidValueError(
            Arg(name), f" must be a share between 0 and 1, such as 0.01 or 1%, not {value!r}."
        )
    return float(number)
