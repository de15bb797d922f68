"""The turns and spans of a chat that the data switches off, and the keys that look like a switch.

The user must decide about an unknown key. Each chat is judged alone, so no result depends on other
rows.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from arrowpack.errors import Arg, BadRowError
from arrowpack.text.chat.messages import OWN_KEYS, Chat, Message, parts_of, reasoning_keys, texts_of
from arrowpack.text.chat.template import Template
from arrowpack.text.sentinels import QUOTE
from arrowpack.text.switches import (
    KNOWN,
    Switches,
    as_flag,
    is_about_training,
    is_measure,
    is_negative,
)

Span = tuple[int, int]
"""A start and a stop, in characters of a turn's joined texts."""
DETAILS = "train_detail", "training_detail"
"""axolotl's keys for a list of `begin_offset`, `end_offset` (inclusive) and `train`."""
_NO_SWITCHES = {*OWN_KEYS, *DETAILS, "type", "text", "function", "id", "name", "arguments"}
_DESCRIPTIONS = {
    *("toxic", "redacted", "deleted", "synthetic", "review_result"),
    *("prefix", "partial", "done", "truncated", "cached"),
}
"""Flags by which public data sets and chat APIs describe a turn."""


def may_have_switch(turn: Message) -> bool:
    """False for a turn that has only a role and one text, as most have."""
    return len(turn) > 2 or not isinstance(turn.get("content"), str)


def is_off(turn: Message, switches: Switches) -> bool:
    """Whether the data says that nothing of this turn may be trained."""
    if switches.required and turn["role"] == "assistant":
        holders = [turn, *parts_of(turn)]
        if any(all(key not in holder for holder in holders) for key in switches.required):
            return True
    if not may_have_switch(turn):
        return False
    if switches.any_says_off(turn):
        return True
    spans = spans_off(turn, switches)
    if not spans or "tool_calls" in turn or reasoning_keys(turn):
        return False
    text = "".join(texts_of(turn))
    return not _has_text(text, _gaps(spans, len(text)))


def spans_off(turn: Message, switches: Switches) -> list[Span]:
    """The spans that the turn's parts or its `train_detail` switch off. They don't touch."""
    parts = parts_of(turn)
    if not parts and turn.keys().isdisjoint(DETAILS):
        return []
    required = [key for key in switches.required if any(key in part for part in parts)]
    spans = []
    start = 0
    for part in parts:
        stop = start + len(part["text"])
        if switches.any_says_off(part) or any(key not in part for key in required):
            spans.append((start, stop))
        start = stop
    for key in DETAILS:
        if key in turn and key not in switches.ignored:
            spans += _spans_of_details(turn, key, switches)
    return _joined(spans)


def require_no_stray_switch(turn: Message, number: int, on: bool, switches: Switches) -> None:
    """Refuse a switch that can't be obeyed. `on` is whether the turn is trained."""
    if on:
        for call in turn.get("tool_calls", ()):
            if switches.any_says_off(call) or switches.any_says_off(call["function"]):
                raise BadRowError(
                    f"A tool call of turn {number} is switched off, but only a turn or a part of "
                    "its text can be. Move the switch to the turn, or remove the row."
                )
        return
    if turn["role"] == "assistant" or is_off(turn, switches):
        return
    if key := _key_that_is_on(turn, switches):
        raise BadRowError(
            f"The key {key!r} asks to train turn {number}, which is not the assistant's. To train "
            "every turn that isn't switched off, pass ",
            Arg("train_on", "all"),
            ". Otherwise remove the key from that turn.",
        )


def _key_that_is_on(turn: Message, switches: Switches) -> str | None:
    """A weight of 1, or a key that the user named, may be a default that every turn has."""
    keys = switches.off.keys() - switches.declared - {"weight"}
    for holder in (turn, *parts_of(turn)):
        for key in holder:
            if key in keys and not switches.says_off(key, holder[key]):
                return key
    return next((key for key in DETAILS if turn.get(key) and key not in switches.ignored), None)


def _spans_of_details(turn: Message, key: str, switches: Switches) -> list[Span]:
    """As in axolotl, only the text that an entry switches on is trained."""
    details = turn[key]
    if details == [] and any(name in switches.off for name in turn):
        return []
    quoted = "".join(texts_of(turn))
    text = quoted.replace(QUOTE, "")
    if not (details and isinstance(details, list) and all(_is_span(d, text) for d in details)):
        raise BadRowError(
            f"{key!r} must list spans of its turn's text, each with begin_offset, end_offset and "
            f"train, not {details!r:.80}. Correct or remove it. ",
            *switches.if_metadata(key),
        )
    spans: dict[bool, list[Span]] = {True: [], False: []}
    for detail in details:
        stop = min(detail["end_offset"] + 1, len(text))
        spans[bool(detail["train"])].append((detail["begin_offset"], stop))
    if not spans[True] and _has_text(text, _gaps(_joined(spans[False]), len(text))):
        raise BadRowError(
            f"{key!r} switches a span off, and doesn't say whether the rest of the text is "
            "trained. Add an entry for the rest."
        )
    off = spans[False] + _gaps(_joined(spans[True]), len(text))

    # The offsets are those of the data, to which a `QUOTE` may have been added since.
    quotes = [found.start() - count for count, found in enumerate(re.finditer(QUOTE, quoted))]
    return [
        (start + bisect_right(quotes, start), stop + bisect_right(quotes, stop))
        for start, stop in off
    ]


def _is_span(detail: Any, text: str) -> bool:
    if not isinstance(detail, dict) or detail.get("train") not in (0, 1):
        return False
    begin, end = detail.get("begin_offset"), detail.get("end_offset")
    return isinstance(begin, int) and isinstance(end, int) and 0 <= begin <= min(end, len(text))


def _joined(spans: list[Span]) -> list[Span]:
    """In order, without empty spans. Those that touch become one."""
    joined: list[Span] = []
    for start, stop in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        elif start < stop:
            joined.append((start, stop))
    return joined


def _gaps(spans: list[Span], length: int) -> list[Span]:
    edges = [0, *(edge for span in spans for edge in span), length]
    return list(zip(edges[::2], edges[1::2], strict=True))


def _has_text(text: str, spans: list[Span]) -> bool:
    return any(text[start:stop].strip() for start, stop in spans)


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
