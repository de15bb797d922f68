"""Finding a key of an answer that arrowpack doesn't know, and that looks like a switch.

The user must then decide. Each chat is judged alone, so no result depends on other rows.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from arrowpack.errors import Arg, BadRowError
from arrowpack.text.chat.messages import OWN_KEYS, Chat, Message, parts_of
from arrowpack.text.chat.switched import DETAILS
from arrowpack.text.chat.template import Template
from arrowpack.text.switches import (
    KNOWN,
    Switches,
    as_flag,
    is_about_training,
    is_measure,
    is_negative,
)

_NO_SWITCHES = {*OWN_KEYS, *DETAILS, "type", "text", "function", "id", "name", "arguments"}
_DESCRIPTIONS = {
    *("toxic", "redacted", "deleted", "synthetic", "review_result"),
    *("prefix", "partial", "done", "truncated", "cached"),
}
"""Flags by which public data sets and chat APIs describe a turn."""


class _Holder(NamedTuple):
    """A turn, a part of a turn's content, or a tool call."""

    values: Mapping[str, Any]
    turn: int
    is_answer: bool


def require_decisions(template: Template, chat: Chat, switches: Switches) -> None:
    if not switches.needs_decisions or not any(map(_has_other_keys, chat.messages)):
        return
    turns = [
        _Holder(turn, number, turn["role"] == "assistant" and number >= chat.prompt_turns)
        for number, turn in enumerate(chat.messages)
    ]
    parts = [
        turn._replace(values=part) for turn in turns for part in parts_of(chat.messages[turn.turn])
    ]
    calls = [
        turn._replace(values={**call["function"], **call})
        for turn in turns
        for call in turn.values.get("tool_calls", ())
    ]
    for what, holders in (("an answer", turns), ("a part", parts), ("a call", calls)):
        answers = sum(holder.is_answer for holder in holders)
        for key, having in _unknown_keys(holders, switches):
            if _looks_like_switch(key, having, len(holders), answers) and not template.reads(key):
                raise _undecided(key, having, answers, what, switches)


def _has_other_keys(turn: Message) -> bool:
    """A quick test, which most chats end at."""
    if turn["role"] != "assistant":
        return False
    holders = [turn, *parts_of(turn)]
    for call in turn.get("tool_calls", ()):
        holders += call, call["function"]
    return not all(map(_NO_SWITCHES.issuperset, holders))


def _unknown_keys(
    holders: Sequence[_Holder], switches: Switches
) -> Iterator[tuple[str, list[_Holder]]]:
    """Each such key that an answer has, with all holders that have it."""
    having = defaultdict(list)
    for holder in holders:
        for key, value in holder.values.items():
            if key not in _NO_SWITCHES and value not in (None, "", [], {}):
                having[key].append(holder)
    for key, key_holders in having.items():
        is_decided = key in switches.off or key in switches.ignored
        if not is_decided and any(holder.is_answer for holder in key_holders):
            yield key, key_holders


def _looks_like_switch(key: str, having: list[_Holder], holders: int, answers: int) -> bool:
    values = [holder.values[key] for holder in having]
    if key in _DESCRIPTIONS or all(is_measure(key, value) for value in values):
        return False
    flags = set(map(as_flag, values))
    if None in flags:
        has_numbers = not all(isinstance(value, str) for value in values)
        return (has_numbers and is_about_training(key)) or any(map(_holds_switch, values))
    if flags == {True} and sum(holder.is_answer for holder in having) == answers:
        return is_negative(key)
    if flags == {False} and len(having) == holders > answers:  # it says nothing about answers
        return is_about_training(key)
    return True


def _holds_switch(value: Any) -> bool:
    """Whether a known switch is off inside the value, as in `{"spans": [{"train": false}]}`."""
    if isinstance(value, list):
        return any(map(_holds_switch, value))
    if not isinstance(value, dict):
        return False
    return any(
        (key in KNOWN and as_flag(item) is KNOWN[key]) or _holds_switch(item)
        for key, item in value.items()
    )


def _undecided(
    key: str, having: list[_Holder], answers: int, what: str, switches: Switches
) -> BadRowError:
    answers_with_key = [holder for holder in having if holder.is_answer]
    advice: tuple[str | Arg, ...]
    if what == "a call" or any(as_flag(holder.values[key]) is None for holder in having):
        advice = ("If it is one, replace it with 'train': false on turns or text parts. ",)
    else:
        advice = switches.if_switch(key, what)
        if len(answers_with_key) < answers:
            missing = switches.with_conditions(f"{key}=false", f"{key}=missing")
            advice += f"To train {what} only if it is true, pass ", missing, ". "
    first = answers_with_key[0]
    return BadRowError(
        f"The key {key!r} of turn {first.turn} is {first.values[key]!r:.80}, and may be a switch "
        "that says what is trained. ",
        *advice,
        *switches.if_metadata(key),
    )
