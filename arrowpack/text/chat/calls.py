"""Checking that a chat's render has each tool call, and each part of its arguments."""

from __future__ import annotations

import re
from itertools import count
from typing import Any

from arrowpack.errors import BadRowError
from arrowpack.text.chat.messages import Chat, Message
from arrowpack.text.chat.template import ANOTHER_TEMPLATE, Template


def left_out(what: str) -> BadRowError:
    return BadRowError(f"The chat template leaves out {what}. Remove that, or ", *ANOTHER_TEMPLATE)


def require_calls(template: Template, chat: Chat, render: str) -> None:
    """Give every name, key and value a number of its own, and look for those in a new render."""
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
