"""The options that every entry point shares, validated once."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, SupportsIndex, TypedDict, get_args

from arrowpack.errors import InvalidTypeError, InvalidValueError, suggest

Strategy = Literal["bfd", "ffd", "sequential", "wrapped", "bfd_split"]
Overflow = Literal["truncate", "truncate_left", "split", "drop", "error"]

STRATEGIES: tuple[str, ...] = get_args(Strategy)
OVERFLOWS: tuple[str, ...] = get_args(Overflow)
MAX_SEQ_LENGTH = 1 << 24
INT32_MAX = (1 << 31) - 1


class Keywords(TypedDict, total=False):
    """The keyword form of `Options`, for editors and type checkers."""

    column: str | None
    overflow: Overflow | None
    keep_last: int
    position_ids: bool
    position_start: int
    carry: Sequence[str]
    row_index: str | None
    max_sequences: int | None


@dataclass(frozen=True)
class Options:
    """How to pack. Equal options give equal packs. See docs/reference.md for each one."""

    seq_length: int
    strategy: Strategy = "bfd"
    column: str | None = None
    overflow: Overflow | None = None  # None truncates too, but warns when it does
    keep_last: int = 0
    position_ids: bool = True
    position_start: int = 0
    carry: tuple[str, ...] = ()
    row_index: str | None = None
    max_sequences: int | None = None

    @classmethod
    def parse(cls, seq_length: SupportsIndex, strategy: str, given: Mapping[str, Any]) -> Options:
        """Check what a caller passed, and bring it to one spelling."""
        capacity = integer("seq_length", seq_length, 1, MAX_SEQ_LENGTH)
        _one_of("strategy", strategy, STRATEGIES)
        values = {name: _checked(name, value, capacity) for name, value in given.items()}
        if strategy in ("wrapped", "bfd_split"):
            if values.get("overflow") not in (None, "split"):
                raise InvalidValueError(
                    f"strategy={strategy!r} splits long sequences, so it can't honour "
                    f"overflow={values['overflow']!r}. Leave one of the two out."
                )
            values["overflow"] = "split"
        values["strategy"] = "bfd" if strategy == "bfd_split" else strategy
        options = cls(capacity, **values)
        options._refuse_conflicts()
        return options

    def to_json(self) -> dict[str, Any]:
        """What `parse` takes to give these options again."""
        return dict(vars(self))

    @property
    def truncates(self) -> bool:
        """Whether a long sequence loses its end."""
        return self.overflow in (None, "truncate")

    def _refuse_conflicts(self) -> None:
        if self.strategy == "wrapped" and self.max_sequences is not None:
            raise InvalidValueError(
                "strategy='wrapped' cuts only where a pack is full, so it can't honour "
                "max_sequences. Use strategy='sequential' with overflow='split'."
            )


def integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    """`value` as a plain int, from any integer type, within bounds."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise InvalidTypeError(f"{name} must be an integer, not {value!r}.")
    if number < low or (high is not None and number > high):
        bounds = f"at least {low:,}" if high is None else f"from {low:,} to {high:,}"
        raise InvalidValueError(f"{name} must be {bounds}, not {number:,}.")
    return number


def _checked(name: str, value: Any, seq_length: int) -> Any:
    if name not in Keywords.__annotations__:
        hint = suggest(name, Keywords.__annotations__)
        raise InvalidTypeError(f"There is no option {name!r}. {hint}")
    if value is None and getattr(Options, name) is None:
        return None
    match name:
        case "overflow":
            return _one_of(name, value, OVERFLOWS)
        case "keep_last":
            return integer(name, value, 0, seq_length)
        case "position_start":
            return integer(name, value, 0, INT32_MAX - seq_length)
        case "max_sequences":
            return min(integer(name, value, 1), seq_length)
        case "position_ids":
            if not isinstance(value, bool):
                raise InvalidTypeError(f"{name} must be True or False, not {value!r}.")
            return value
        case "carry":
            return tuple(sorted(column_names(name, value)))
        case _:
            return _column_name(name, value)


def column_names(name: str, value: Any) -> list[str]:
    """One column name or several, as a list without repeats."""
    several = isinstance(value, Iterable) and not isinstance(value, str)
    return list(dict.fromkeys(_column_name(name, item) for item in (value if several else [value])))


def _column_name(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InvalidTypeError(f"{name} takes the name of a column, not {value!r}.")
    return value


def _one_of(name: str, value: Any, choices: Sequence[str]) -> Any:
    if value not in choices:
        raise InvalidValueError(f"There is no {name} {value!r}. {suggest(value, choices)}")
    return value
