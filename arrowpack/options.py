"""The options that every entry point shares, validated once."""

from __future__ import annotations

import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, SupportsIndex, TypedDict, get_args

import numpy as np
from numpy.typing import NDArray

from arrowpack.errors import InvalidTypeError, InvalidValueError, suggest

Strategy = Literal["bfd", "ffd", "tight", "sequential", "wrapped", "bfd_split"]
Overflow = Literal["truncate", "truncate_left", "split", "drop", "error"]

STRATEGIES: tuple[str, ...] = get_args(Strategy)
OVERFLOWS: tuple[str, ...] = get_args(Overflow)
MAX_SEQ_LENGTH = 1 << 24
INT32_MAX = (1 << 31) - 1
ALL = 1 << 62
"""A count that no input reaches, and to which any real one can be added in 64 bits."""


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
    group_by: str | None
    align: int
    pad: bool
    pad_values: Mapping[str, Any] | None
    seed: int | None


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
    group_by: str | None = None
    align: int = 1
    pad: bool = False
    pad_values: tuple[tuple[str, Any], ...] = ()
    seed: int | None = None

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
        return {**vars(self), "pad_values": dict(self.pad_values)}

    @property
    def truncates(self) -> bool:
        """Whether a long sequence loses its end."""
        return self.overflow in (None, "truncate")

    @property
    def keeps_order(self) -> bool:
        return self.strategy in ("sequential", "wrapped")

    @property
    def pads(self) -> bool:
        return self.pad or self.align > 1

    @property
    def capacity(self) -> int:
        """Of a pack, in the units that are planned: `align` tokens each."""
        return self.seq_length // self.align

    @property
    def room(self) -> int:
        """The longest piece."""
        return self.capacity * self.align

    @property
    def slots(self) -> int:
        """The most pieces in a pack."""
        return self.max_sequences or self.seq_length

    def sizes(self, lengths: NDArray[np.int64]) -> NDArray[np.int64]:
        """In the units of `capacity`."""
        return lengths if self.align == 1 else -(-lengths // self.align)

    def aligned(self, lengths: NDArray[np.int64]) -> NDArray[np.int64]:
        return lengths if self.align == 1 else self.sizes(lengths) * self.align

    def _refuse_conflicts(self) -> None:
        wrapped = self.strategy == "wrapped"
        if wrapped and self.max_sequences is not None:
            raise InvalidValueError(
                "strategy='wrapped' cuts only where a pack is full, so it can't honour "
                "max_sequences. Use strategy='sequential' with overflow='split'."
            )
        if wrapped and self.seed is not None and self.row_index is not None:
            raise InvalidValueError(
                "strategy='wrapped' can't honour both seed and row_index: once its packs are "
                "shuffled, nothing tells in which order a sequence's pieces join. Leave one out."
            )
        if self.group_by is not None and self.overflow == "split":
            splitter = "strategy='wrapped'" if wrapped else "overflow='split' (or bfd_split)"
            raise InvalidValueError(
                f"{splitter} spreads a sequence over packs, so it can't honour group_by, which "
                "keeps sequences in one. Leave one of the two out."
            )
        if self.keep_last > self.room:
            raise InvalidValueError(
                f"keep_last={self.keep_last} is more than the {self.room} tokens that "
                f"align={self.align} leaves of seq_length={self.seq_length}."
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


def integers(values: Any, name: str) -> NDArray[np.integer[Any]]:
    """A flat array of integers, in their own type."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise InvalidTypeError(f"Expected {name} to be flat, but found nested lists.") from None
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InvalidTypeError(
            f"Expected {name} to be a flat array of integers without nulls, but found "
            f"{array.dtype} of shape {array.shape}."
        )
    return np.ascontiguousarray(array if array.dtype.kind in "iu" else array.astype(np.int64))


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
        case "align":
            return integer(name, value, 1, seq_length)
        case "seed":
            return integer(name, value, 0)
        case "pad_values":
            return _pad_values({} if value is None else value)
        case "position_ids" | "pad":
            if not isinstance(value, bool):
                raise InvalidTypeError(f"{name} must be True or False, not {value!r}.")
            return value
        case "carry":
            return tuple(sorted(column_names(name, value)))
        case _:
            return _column_name(name, value)


def _pad_values(given: Any) -> tuple[tuple[str, Any], ...]:
    """As plain JSON values, since they go into manifests and cache keys."""
    try:
        plain = json.loads(json.dumps(dict(given.items()), default=lambda value: value.tolist()))
    except (AttributeError, TypeError, ValueError):
        raise InvalidTypeError(
            "pad_values must map each column to a number, a string or a list, as in "
            f"{{'input_ids': 0}}, not {given!r}."
        ) from None
    return tuple(sorted(plain.items()))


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
