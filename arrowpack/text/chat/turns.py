"""Finding the assistant's turns in a rendered chat, and proving that no text is missing.

The chat is rendered again with a sentinel around each text. Without the sentinels, that render must
equal the real one.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from arrowpack.errors import BadRowError
from arrowpack.text import sentinels
from arrowpack.text.chat.boundaries import TAG, Boundaries, outer_tags
from arrowpack.text.chat.marked import Kind, MarkedRender, stop_of, text_number
from arrowpack.text.chat.messages import (
    Chat,
    Message,
    reasoning_keys,
    texts_of,
    with_strings,
    with_texts,
)
from arrowpack.text.chat.template import ANOTHER_TEMPLATE, Template
from arrowpack.text.chat.unread import left_out, require_calls
from arrowpack.text.sentinels import SLOT, wrapped

_TAGS = re.compile(f"({TAG})")
_MAX_PATTERN_TURNS = 200  # filling a pattern takes quadratic time


class Split(NamedTuple):
    parts: list[str]
    """The render, cut into parts that are alternately outside and inside the chosen turns."""
    stripped: Sequence[int] = ()
    """The turns whose reasoning is not in the render."""
    outside: Sequence[int] = ()
    """The turns whose reasoning is in the render, but not in their part."""


class TurnFinder:
    def __init__(self, template: Template) -> None:
        self.template, self.boundaries = template, Boundaries(template)
        self._pattern = lru_cache(1024)(self._find_pattern)

    def split(self, chat: Chat, chosen: Sequence[bool], render: str) -> Split:
        # Templates treat an answer that starts with a tag, such as `<think>`, in their own ways.
        answers = (turn for turn in chat.messages if turn["role"] == "assistant")
        has_tag = any(texts_of(turn)[0].lstrip().startswith("<") for turn in answers)
        if not (chat.tools or has_tag) and (parts := self._by_pattern(chat, chosen, render)):
            return Split(parts)
        self._require_tools(chat, render)
        for inside_tags, by_segment in ((has_tag, True), (not has_tag, True), (False, False)):
            turns = range(len(chat.messages))
            marked = [self._marked(chat.messages, turn, inside_tags, by_segment) for turn in turns]
            text = self.template.try_text(chat._replace(messages=marked), marks=True)
            if sentinels.removed(text) == render:
                found = MarkedRender(self.template, self.boundaries, marked, bool(chat.tools), text)
                stripped, ranges = found.stripped_reasoning(), found.ranges(chosen)
                edges = pairwise([0, *(edge for span in ranges for edge in span), len(text)])
                parts = [sentinels.removed(text[start:stop]) for start, stop in edges]
                return Split(parts, stripped, found.reasoning_outside(ranges))
        raise BadRowError(
            "The chat template rewrites the messages, so the assistant's turns can't be found. "
            "Remove the row, or ",
            *ANOTHER_TEMPLATE,
        )

    def _by_pattern(self, chat: Chat, chosen: Sequence[bool], render: str) -> list[str] | None:
        """The fast path: most chats are their texts in a pattern that depends on the roles."""
        messages = chat.messages
        texts = [message.get("content") for message in messages]
        is_plain = all(isinstance(text, str) for text in texts) and max(map(len, messages)) == 2
        if not is_plain or len(texts) > _MAX_PATTERN_TURNS:
            return None
        pattern = self._pattern(tuple(message["role"] for message in messages), tuple(chosen))
        for _ in range(2 if pattern else 0):
            parts = [part.format(*texts) for part in pattern]
            if "".join(parts) == render:
                return parts
            texts = [str(text).strip() for text in texts]
        return None

    def _find_pattern(self, roles: tuple[str, ...], chosen: tuple[bool, ...]) -> list[str]:
        """The parts, as format strings. A third key disables the fast path, to stop recursion."""
        slots = (f"{SLOT}{number}{SLOT}" for number in range(len(roles)))
        chat = Chat([{"role": role, "content": next(slots), SLOT: 0} for role in roles])
        try:
            parts = self.split(chat, chosen, self.template.try_text(chat)).parts
        except BadRowError:
            return []
        escaped = (part.replace("{", "{{").replace("}", "}}") for part in parts)
        return [re.sub(f"{SLOT}([0-9]+){SLOT}", r"{\1}", part) for part in escaped]

    def _require_tools(self, chat: Chat, render: str) -> None:
        if any("tool_calls" in turn for turn in chat.messages):
            require_calls(self.template, chat, render)
        if chat.tools:
            names = (str(tool.get("function", tool).get("name", "")) for tool in chat.tools)
            if not (self.template.reads_tools and all(name in render for name in names)):
                raise left_out("the definitions of the tools")

    def _marked(
        self, chat: list[Message], number: int, inside_tags: bool, by_segment: bool
    ) -> Message:
        """A message with sentinels around its text, inside the whitespace that templates trim.

        With `inside_tags` they are inside outer tags too, for a template that looks for those.
        With `by_segment`, each text between the tags of an answer has its own.
        """
        message = chat[number]
        is_answer = message["role"] == "assistant"
        precedes_answer = number + 1 < len(chat) and chat[number + 1]["role"] == "assistant"

        def mark(text: str, kind: Kind = Kind.TEXT) -> str:
            start, stop = len(text) - len(text.lstrip()), len(text.rstrip())
            if inside_tags and not is_answer:
                start, trailing = outer_tags(text)
                stop = len(text) - trailing
            if start >= stop:
                if is_answer or not precedes_answer:
                    return text
                start = stop = len(text.rstrip())
            return text[:start] + wrapped(text[start:stop], text_number(number, kind)) + text[stop:]

        def mark_segments(text: str, last: Kind = Kind.TEXT, others: Kind = Kind.SEGMENT) -> str:
            parts = _TAGS.split(text) if by_segment else [text]
            parts[:-1:2] = [mark(part, others) for part in parts[:-1:2]]
            return "".join(parts[:-1]) + mark(parts[-1], last)

        if not is_answer:
            return with_texts(message, mark)
        message = _with_quotes_broken(message, stop_of(self.boundaries, chat, number))
        reasoning = {
            key: mark_segments(message[key], Kind.REASONING, Kind.REASONING)
            for key in reasoning_keys(message)
        }
        return with_texts(message | reasoning, mark_segments)


def _with_quotes_broken(message: Message, stop: str | None) -> Message:
    """Hide stop markers and tool names in the text, so that a search finds the real ones."""
    calls = message.get("tool_calls", ())
    names = dict.fromkeys(call["function"]["name"] for call in calls)
    quotes = [rf"(?<![</]){re.escape(name)}" for name in names if name]
    quotes += [re.escape(stop)] if stop else []
    if not quotes:
        return message
    pattern = re.compile("|".join(quotes))

    def change(text: str) -> str:
        return sentinels.broken(text, pattern)

    changed: Message = {key: change(message[key]) for key in reasoning_keys(message)}
    for call in calls:
        arguments = call["function"]["arguments"]
        values = {key: with_strings(arguments[key], change) for key in arguments}
        function = {**call["function"], "arguments": values}
        changed.setdefault("tool_calls", []).append({**call, "function": function})
    return with_texts({**message, **changed}, change)
