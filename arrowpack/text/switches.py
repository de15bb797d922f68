"""Switches: the keys and columns by which data says that something must not be trained."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from arrowpack.errors import Arg, BadRowError, InvalidValueError
from arrowpack.util.checks import column_names

KNOWN = {
    **dict.fromkeys(["weight", "loss", "loss_mask", "step_loss_mask"], False),
    **dict.fromkeys(["train", "training", "trainable"], False),
    "masked": True,
}
"""The keys that trainers use, and the value that switches training off."""

ALL_UNKNOWN = "*"
"""In `ignore_keys`, it says that no unknown key or column is a switch."""

_CONDITIONS = {"true": True, "false": False, "missing": None}
_FLAGS = {
    **dict.fromkeys(["true", "yes", "1", "1.0"], True),
    **dict.fromkeys(["false", "no", "0", "0.0"], False),
}
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_ABOUT_TRAINING = re.compile(
    "(un)?(train(ed|ing|able)?|learn(able)?|supervis(e|ed|ion)|mask(s|ed)?)"
    "|loss|weights?|grad|skip(ped)?|ignored?|excluded?"
)
_NEGATIVE = re.compile(
    "no|not|non|dont|un(train|learn|supervis).*|mask(s|ed)?|skip(ped)?|ignored?|excluded?"
    "|drop(ped)?|discard(ed)?|disabled?|off|bad|wrong|incorrect|invalid|rejected|frozen"
)
_MEASURE = re.compile(
    "id|identifier|idx|index|number|num|turn|step|round|rank|position|depth|version|count|length"
    "|tokens|score|rating|reward|confidence|probability|temperature|cost|latency|time|duration"
)


def as_flag(value: Any) -> bool | None:
    """True or false in any spelling, such as 0 or "false". None for any other value."""
    if isinstance(value, str):
        return _FLAGS.get(value.strip().lower())
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else None


@lru_cache(1024)
def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(str(name))]


def is_about_training(name: str) -> bool:
    """Whether a word of the name is one such as `train`, `loss` or `skip`."""
    words = _words(name)
    return "attention" not in words and any(map(_ABOUT_TRAINING.fullmatch, words))


def is_negative(name: str) -> bool:
    """Whether the name suggests that true switches training off, as `skip` and `no_loss` do."""
    return any(map(_NEGATIVE.fullmatch, _words(name)))


def is_measure(name: str, value: Any) -> bool:
    """Whether a 0 or a 1 is just a number here, as under `turn_id` or `score`."""
    words = _words(name)
    return not isinstance(value, bool) and bool(words) and bool(_MEASURE.fullmatch(words[-1]))


def conditions(name: str, value: Any) -> tuple[str, ...]:
    """Check the value of `untrained_if`, and return it in lower case after each `=`."""
    checked = []
    for condition in column_names(name, value):
        key, _, state = condition.rpartition("=")
        if not key or state.lower() not in _CONDITIONS:
            raise InvalidValueError(
                Arg(name), f" takes KEY=false, KEY=true or KEY=missing, not {condition!r:.80}."
            )
        checked.append(f"{key}={state.lower()}")
    return tuple(checked)


@dataclass(frozen=True)
class Switches:
    """The known switches, with the user's decisions."""

    off: Mapping[str, set[bool | None]]
    """For each key, the flags that switch training off. None stands for a missing key."""
    conditions: tuple[str, ...]
    """The value of `untrained_if`."""
    declared: frozenset[str]
    """The keys that the user named as switches."""
    ignored: frozenset[str]
    required: tuple[str, ...]
    """The keys without which an answer is switched off."""

    @property
    def needs_decisions(self) -> bool:
        return ALL_UNKNOWN not in self.ignored

    def says_off(self, key: str, value: Any) -> bool:
        flag = as_flag(value)
        if flag is None:
            raise BadRowError(
                f"The switch {key!r} must be 0 or 1, not {value!r:.80}. Correct it. ",
                *self.if_metadata(key),
            )
        return flag in self.off[key]

    def any_says_off(self, holder: Mapping[str, Any]) -> bool:
        """For a turn, a part of its content, or a tool call."""
        if self.off.keys().isdisjoint(holder):
            return False
        keys = [key for key in holder if key in self.off and holder[key] is not None]
        return sum(self.says_off(key, holder[key]) for key in keys) > 0

    def with_conditions(self, *more: str) -> Arg:
        return Arg("untrained_if", [*self.conditions, *more])

    def if_switch(self, key: str, what: str) -> tuple[str | Arg, ...]:
        """The advice for a key that holds true or false. It keeps the decisions so far."""
        return (
            *(f"If false switches {what} off, pass ", self.with_conditions(f"{key}=false"), ". "),
            *("If true does, pass ", self.with_conditions(f"{key}=true"), ". "),
        )

    def if_metadata(self, key: str) -> tuple[str | Arg, ...]:
        ignored = Arg("ignore_keys", [*sorted(self.ignored), key])
        return "If it is only metadata, pass ", ignored, "."


@lru_cache(8)
def switches_of(untrained_if: tuple[str, ...], ignore_keys: tuple[str, ...]) -> Switches:
    declared: dict[str, set[bool | None]] = {}
    for condition in untrained_if:
        key, _, state = condition.rpartition("=")
        declared.setdefault(key, set()).add(_CONDITIONS[state])
    off: dict[str, set[bool | None]] = {
        key: {flag} for key, flag in KNOWN.items() if key not in ignore_keys
    }
    for key, flags in declared.items():
        off[key] = flags | off.get(key, set()) if flags == {None} else flags
    required = tuple(key for key in declared if None in declared[key])
    return Switches(off, untrained_if, frozenset(declared), frozenset(ignore_keys), required)
