"""The parts of a chat that make no difference to its render. Only metadata may be such a part."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from itertools import count
from typing import Any

from arrowpack.errors import Arg, BadRowError
from arrowpack.text.chat.messages import (
    OWN_KEYS,
    REASONING_KEYS,
    Chat,
    Message,
    reasoning_keys,
    strings_in,
)
from arrowpack.text.chat.switched import DETAILS
from arrowpack.text.chat.template import ANOTHER_TEMPLATE, Template
from arrowpack.text.switches import Switches

_CONTENT_KEY = re.compile(
    "(text|value|content|context|document|thought|analysis|rationale|refusal|image|video|audio"
    f"|tool|function|function_call|loss_scale|{'|'.join(REASONING_KEYS)})s?",
    re.IGNORECASE,
)
_METADATA_KEY = re.compile("(?<![a-z])(id|source|meta|url|time|date|header)", re.IGNORECASE)
_WORDS_OF_PROSE = 5


def require_known_arguments(arguments: Iterable[str], variables: Collection[str]) -> None:
    for name in arguments:
        if name not in variables:
            raise BadRowError(
                *("The chat template doesn't read ", Arg("chat_template_kwargs")),
                f" {name!r}. It reads {sorted(variables) or 'none'}. Correct or remove the name.",
            )


def without_metadata(
    template: Template, chat: Chat, trained: list[bool], render: str, switches: Switches
) -> tuple[Chat, list[str]]:
    """The chat without the keys that the template ignores, and those keys, once for each turn."""
    keys: list[str] = []
    for number, turn in enumerate(chat.messages):
        if not trained[number] and not template.knows_role(turn["role"]):
            raise BadRowError(
                f"The chat template doesn't know the role {turn['role']!r:.80} of turn {number}, "
                "so it can't tell whether to train it. Use system, user, assistant or tool, or ",
                *ANOTHER_TEMPLATE,
            )
        if len(turn) > 2:
            keys += _other_keys(turn, switches)
    _require_columns_read(template, chat, render)
    if not keys:
        return chat, []

    unread = set(keys)
    plain = _without_keys(chat, unread, switches)
    if template.try_text(plain) != render:
        plain = chat
        unread = {
            key
            for key in unread
            if template.try_text(_without_keys(chat, {key}, switches)) == render
        }
    ignored = []
    for number, turn in enumerate(chat.messages):
        for key in sorted(unread.intersection(_other_keys(turn, switches))):
            if key not in switches.ignored:
                _require_metadata(key, turn[key], number, switches)
            ignored.append(key)
    return chat if template.has_marks else plain, ignored  # a key might move the marks


def _require_columns_read(template: Template, chat: Chat, render: str) -> None:
    """A number or a word may be a setting that has its default value."""
    for name in chat.columns:
        others = {key: value for key, value in chat.columns.items() if key != name}
        if (
            _may_be_content(name, chat.columns[name])
            and template.try_text(chat._replace(columns=others)) == render
        ):
            raise BadRowError(
                f"The chat template leaves out the column {name!r}. Move its content into the "
                "messages, or leave it out with ",
                Arg("columns", ...),
                ".",
            )


def _other_keys(turn: Message, switches: Switches) -> list[str]:
    """The keys that hold something, and mean nothing to arrowpack."""
    if OWN_KEYS.issuperset(turn):
        return []
    known = {*OWN_KEYS, *reasoning_keys(turn), *switches.off, *DETAILS} - switches.ignored
    if turn["role"] == "tool":
        known.add("name")
    return [key for key in turn if key not in known and turn[key] not in ("", [], {})]


def _without_keys(chat: Chat, names: set[str], switches: Switches) -> Chat:
    messages = []
    for turn in chat.messages:
        dropped = names.intersection(_other_keys(turn, switches))
        messages.append({key: value for key, value in turn.items() if key not in dropped})
    return chat._replace(messages=messages)


def _require_metadata(key: str, value: Any, number: int, switches: Switches) -> None:
    if _may_be_content(key, value):
        raise BadRowError(
            f"The key {key!r} of turn {number} may hold a part of the sample, and the chat "
            "template doesn't read it. Move it into the content, or ",
            *ANOTHER_TEMPLATE,
            " ",
            *switches.if_metadata(key),
        )


def _may_be_content(key: str, value: Any) -> bool:
    if _CONTENT_KEY.fullmatch(key):
        return True
    is_prose = any(len(text.split()) >= _WORDS_OF_PROSE for text in strings_in([value]))
    return is_prose and not _METADATA_KEY.search(key)


def left_out(what: str) -> BadRowError:
    return BadRowError(
        f"The chat template leaves out {what}. Remove that part from the chat, or ",
        *ANOTHER_TEMPLATE,
    )


def require_calls(template: Template, chat: Chat, render: str) -> None:
    """Raise unless the render has each tool call, and each part of its arguments.

    Every name, key and value gets a number of its own, which is looked for in a new render.
    """
    prefix = next(digits for digits in map(str, count(73_019)) if digits not in render)
    owners: list[tuple[int, str]] = []

    def tagged(value: Any, owner: tuple[int, str]) -> Any:
        if isinstance(value, dict):
            items = ((key, item) for key, item in value.items() if item is not None)
            return {tagged(key, owner): tagged(item, owner) for key, item in items}
        if isinstance(value, list):
            return [tagged(item, owner) for item in value]
        if isinstance(value, bool | None):
            return value
        owners.append(owner)
        tag = f"{prefix}{len(owners) - 1:08d}"
        return f"{value}_{tag}" if isinstance(value, str) else int(tag)

    def tagged_turn(number: int, turn: Message) -> Message:
        calls = []
        for call in turn.get("tool_calls", ()):
            function = call["function"]
            parts = {
                key: tagged(function[key], (number, function["name"]))
                for key in ("name", "arguments")
            }
            calls.append(call | {"function": function | parts})
        return turn | {"tool_calls": calls} if calls else turn

    messages = [tagged_turn(*numbered) for numbered in enumerate(chat.messages)]
    text = template.try_text(chat._replace(messages=messages))
    found = set(map(int, re.findall(rf"{prefix}(\d{{8}})", text)))
    for tag, (number, name) in enumerate(owners):
        if tag not in found:
            raise left_out(f"the call of {name!r} in turn {number}, or its arguments")
