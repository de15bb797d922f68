"""Finding the assistant's turns in a rendered chat.

The chat is rendered once more, with sentinels around each message's text. Without them, that
render must equal the real one, so it shows exactly where each text is, whatever the text quotes.
An assistant turn runs from the end of its header to its stop marker, or between the template's
generation marks if it has any.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

from arrowpack.errors import Arg, BadRowError
from arrowpack.text import sentinels
from arrowpack.text.chat.boundaries import TAG, Boundaries, Header
from arrowpack.text.chat.messages import (
    REASONING_KEYS,
    Message,
    strings_in,
    texts_of,
    with_strings,
    with_texts,
)
from arrowpack.text.chat.template import Template, Tools, probe
from arrowpack.text.sentinels import CLOSE, MARK_END, MARK_START, NUMBER_END, OPEN, SLOT, wrapped

Range = tuple[int, int]
_LEADING_TAGS = re.compile(rf"(?:\s|{TAG})*")
_REVERSED_TAGS = re.compile(r"(?:\s|>[^<>\s]+<|\][A-Z_]+/?\[)*")
_MARKED = re.compile(f"{MARK_START}.*?{MARK_END}", re.DOTALL)
_WORD = re.compile("[A-Za-z0-9]+")
_ANOTHER_TEMPLATE = "pass another template with ", Arg("chat_template", ...), "."


class TurnFinder:
    def __init__(self, template: Template) -> None:
        self.template, self.boundaries = template, Boundaries(template)
        self._pattern = lru_cache(1024)(self._find_pattern)

    def split(
        self, chat: list[Message], tools: Tools, trained: Sequence[bool], render: str
    ) -> list[str]:
        """Cut `render` into parts that are alternately untrained and trained."""
        # Templates treat an answer that starts with a tag, such as `<think>`, in their own ways.
        has_tag = any(_starts_with_tag(turn) for turn in chat if turn["role"] == "assistant")
        if (
            tools is None
            and not has_tag
            and (parts := self._split_by_pattern(chat, trained, render))
        ):
            return parts
        self._require_readable(chat, tools, render)
        for inside_tags in (has_tag, not has_tag):
            marked = [self._marked(chat, number, inside_tags) for number in range(len(chat))]
            text = self.template.try_render(marked, tools, marks=True)
            if sentinels.removed(text) == render:
                found = _Render(self, marked, tools is not None, text)
                edges = [0, *(edge for one in found.ranges(trained) for edge in one), len(text)]
                return [sentinels.removed(text[start:stop]) for start, stop in pairwise(edges)]
        raise BadRowError(
            "The chat template rewrites the messages, so the assistant's turns can't be found. "
            "Remove the row, or ",
            *_ANOTHER_TEMPLATE,
        )

    def _split_by_pattern(
        self, chat: list[Message], trained: Sequence[bool], render: str
    ) -> list[str] | None:
        """The fast path: most chats are their texts in a pattern that depends on the roles."""
        texts = [message.get("content") for message in chat]
        if not all(isinstance(text, str) for text in texts) or max(map(len, chat)) > 2:
            return None
        pattern = self._pattern(tuple(message["role"] for message in chat), tuple(trained))
        for _ in range(2 if pattern else 0):
            parts = [part.format(*texts) for part in pattern]
            if "".join(parts) == render:
                return parts
            texts = [str(text).strip() for text in texts]
        return None

    def _find_pattern(self, roles: tuple[str, ...], trained: tuple[bool, ...]) -> list[str]:
        """The parts, as format strings. A third key disables the fast path, to stop recursion."""
        chat = [
            {"role": role, "content": f"{SLOT}{number}{SLOT}", SLOT: 0}
            for number, role in enumerate(roles)
        ]
        try:
            parts = self.split(chat, None, trained, self.template.try_render(chat))
        except BadRowError:
            return []
        escaped = (part.replace("{", "{{").replace("}", "}}") for part in parts)
        return [re.sub(f"{SLOT}([0-9]+){SLOT}", r"{\1}", part) for part in escaped]

    def _require_readable(self, chat: list[Message], tools: Tools, render: str) -> None:
        if tools is not None:
            names = (str(tool.get("function", tool).get("name", "")) for tool in tools)
            if not (self.template.reads_tools and all(name in render for name in names)):
                raise _left_out("the definitions of the tools")
        for number, message in enumerate(chat):
            if not self.template.knows_reasoning and any(map(message.get, REASONING_KEYS)):
                raise _left_out(f"the reasoning of turn {number}")

    def stop(self, chat: list[Message], number: int) -> str | None:
        calls = min(len(chat[number].get("tool_calls", ())), 2)
        next_role = chat[number + 1]["role"] if number + 1 < len(chat) else None
        return self.boundaries.stop(calls, next_role)

    def _marked(self, chat: list[Message], number: int, inside_tags: bool) -> Message:
        """A message with sentinels around its text, inside the whitespace that templates trim.

        With `inside_tags` they are inside outer tags too, for a template that looks for those.
        """
        message = chat[number]
        is_assistant = message["role"] == "assistant"
        if is_assistant:
            message = _with_quotes_broken(message, self.stop(chat, number))
        precedes_answer = number + 1 < len(chat) and chat[number + 1]["role"] == "assistant"
        is_anchor = precedes_answer and not is_assistant

        def mark(text: str) -> str:
            start, stop = len(text) - len(text.lstrip()), len(text.rstrip())
            if inside_tags:
                start = _length_of(_LEADING_TAGS, text)
                stop = len(text) - _length_of(_REVERSED_TAGS, text[::-1])
            if start >= stop:
                if not is_anchor:
                    return text
                start = stop = len(text.rstrip())
            return text[:start] + wrapped(text[start:stop], number) + text[stop:]

        return with_texts(message, mark)


def _starts_with_tag(message: Message) -> bool:
    return texts_of(message)[0].lstrip().startswith("<")


def _length_of(pattern: re.Pattern[str], text: str) -> int:
    found = pattern.match(text)
    return found.end() if found else 0


def _with_quotes_broken(message: Message, stop: str | None) -> Message:
    """Hide stop markers and tool names in the text, so that a search finds the real ones."""
    calls = message.get("tool_calls", ())
    quotes = [rf"(?<![</]){re.escape(call['function']['name'])}" for call in calls]
    quotes += [re.escape(stop)] if stop else []
    if not quotes:
        return message
    pattern = re.compile("|".join(quotes))

    def change(text: str) -> str:
        return sentinels.broken(text, pattern)

    changed = {key: with_strings(message[key], change) for key in REASONING_KEYS if key in message}
    for call in calls:
        arguments = call["function"]["arguments"]
        values = {key: with_strings(arguments[key], change) for key in arguments}
        function = {**call["function"], "arguments": values}
        changed.setdefault("tool_calls", []).append({**call, "function": function})
    return with_texts({**message, **changed}, change)


def _left_out(what: str) -> BadRowError:
    return BadRowError(f"The chat template leaves out {what}. Remove that, or ", *_ANOTHER_TEMPLATE)


def _not_found(number: int) -> BadRowError:
    return BadRowError(
        f"Can't tell where turn {number} starts and ends in the chat template's output. Add "
        "{% generation %} marks to the template, or ",
        *_ANOTHER_TEMPLATE,
    )


class _Render:
    """The render of a chat with sentinels."""

    def __init__(self, finder: TurnFinder, chat: list[Message], has_tools: bool, text: str) -> None:
        self._finder, self._chat, self._has_tools, self._text = finder, chat, has_tools, text
        self._opens: dict[int, list[int]] = defaultdict(list)
        self._closes: dict[int, list[int]] = defaultdict(list)
        for found in sentinels.NUMBERED.finditer(text):
            if found[1] == OPEN:
                self._opens[int(found[2])].append(found.start())
            else:
                self._closes[int(found[2])].append(found.end())
        self._answers = [n for n, message in enumerate(chat) if message["role"] == "assistant"]
        others = set(range(len(chat))) - set(self._answers)
        self._other_texts = [*sorted(at for n in others for at in self._opens[n]), len(text)]

    def ranges(self, trained: Sequence[bool]) -> list[Range]:
        """The trained ranges of the text, in order."""
        for number in range(len(self._chat)):
            self._require_text(number)
        if not self._finder.template.has_marks:
            return sorted(self._ranges_of_turns(trained))
        marks = [found.span() for found in _MARKED.finditer(self._text)]
        for number in self._answers:
            self._after_calls(number, self._after_previous(number), len(self._text))
        wanted = [trained[number] for number in self._answers]
        if all(wanted):
            return marks
        if len(marks) == len(wanted):
            return [mark for mark, is_wanted in zip(marks, wanted, strict=True) if is_wanted]
        turns = self._ranges_of_turns(trained)
        return [(a, b) for a, b in marks if any(a < stop and start < b for start, stop in turns)]

    def _require_text(self, number: int) -> None:
        message, template = self._chat[number], self._finder.template
        text = "".join(texts_of(message))
        expected = text.count(OPEN)
        opened, closed = len(self._opens[number]), len(self._closes[number])
        if message["role"] == "assistant" and template.knows_reasoning:
            # Reasoning between tags may be stripped, and so may text that introduces a tool call.
            opened += bool(re.search(TAG, text))
            closed += bool(re.search(TAG, text.rpartition(CLOSE)[2]))
            if "tool_calls" in message and number < self._answers[-1] and not closed:
                as_last = template.try_render([probe("user", len(self._chat)), message])
                opened = closed = as_last.count(f"{CLOSE}{number}{NUMBER_END}")
        if min(opened, closed) < expected:
            raise _left_out(f"the text of turn {number} ({message['role']})")

    def _ranges_of_turns(self, trained: Sequence[bool]) -> list[Range]:
        ranges: list[Range] = []
        end = 0
        for number in self._answers:
            start = self._start(number, end)
            own = self._ranges_from(number, start)
            end = own[-1][1]
            ranges += own if trained[number] else ()
        return ranges

    def _after_previous(self, number: int) -> int:
        """Where the text of the turns before this one ends, back to the previous answer."""
        index = bisect_left(self._answers, number)
        first = self._answers[index - 1] + 1 if index else 0
        return max((at for n in range(first, number) for at in self._closes[n]), default=0)

    def _start(self, number: int, previous_end: int) -> int:
        header = self._finder.boundaries.own_header
        if at := self._after_previous(number):
            start = self._header(number).end_in(self._text, at)
            if start is not None and start < previous_end:
                start = header.end_in(self._text, previous_end) or previous_end
        elif number:  # an answer that follows another may continue it, with no header
            start = header.end_in(self._text, previous_end) or self._first_text(
                number, previous_end
            )
        else:
            found = self._text.rfind(header.text.strip(), 0, self._first_text(0, 0) or 0)
            start = header.end_in(self._text, found) if found >= 0 else self._first_text(0, 0)
        if start is None:
            raise _not_found(number)
        return start

    def _first_text(self, number: int, after: int) -> int | None:
        return next((at for at in self._opens[number] if at >= after), None)

    def _header(self, number: int) -> Header:
        """The header of a turn, found in a short chat that ends like the turns before it."""
        first = number - 1
        while self._chat[first]["role"] == "tool" and first:
            first -= 1
        context = [probe("user", 3)] * (self._chat[first]["role"] != "user")
        if self._chat[first]["role"] not in ("user", "assistant"):
            context = [*context, probe("assistant", 4)] if first else []
        for message in self._chat[first:number]:
            if message["role"] == "assistant":
                context.append(_outline_of_calls(message))
            else:
                after = "".join(texts_of(message)).rpartition(NUMBER_END)[2]
                context.append({**message, "content": wrapped("x", 0) + after})
        return self._finder.boundaries.header(context, self._has_tools)

    def _ranges_from(self, number: int, start: int) -> list[Range]:
        text, stop = self._text, self._finder.stop(self._chat, number)
        limit = self._other_texts[bisect_left(self._other_texts, start)]
        closes = [at for at in self._closes[number] if start <= at <= limit]
        end = max([self._after_calls(number, start, limit), *closes])
        if number + 1 in self._answers:
            limit = min(limit, self._first_text(number + 1, end) or limit)
        if stop and (found := text.find(stop, end, limit)) >= 0:
            end = found + len(stop)
        elif "tool_calls" in self._chat[number]:
            raise _not_found(number)
        ranges = [(start, end)]

        # A template may put the text of a turn after the results of its tool calls.
        if late := [at for at in self._closes[number] if at > limit]:
            end, stop = late[-1], self._finder.boundaries.stop(0, None) or ""
            first = self._first_text(number, limit)
            if first is None:
                raise _not_found(number)
            ranges.append((first, end + len(stop) * text.startswith(stop, end)))
        elif self._closes[number] and not closes:
            raise _not_found(number)
        return ranges

    def _after_calls(self, number: int, start: int, limit: int) -> int:
        """Where the name of the turn's last tool call ends. Each call must be in the range."""
        at = start
        for call in self._chat[number].get("tool_calls", ()):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            words = [found[0] for text in strings_in(arguments) if (found := _WORD.search(text))]
            at = self._text.find(name, at, limit)
            if at < 0 or any(self._text.find(word, start, limit) < 0 for word in words):
                raise _left_out(f"the call of {name!r} in turn {number}, or its arguments")
            at += len(name)
        return at


def _outline_of_calls(message: Message) -> Message:
    """The message without its text and arguments, which don't affect the next header."""
    if "tool_calls" not in message:
        return probe("assistant", 4)
    calls = [
        {**call, "function": {**call["function"], "arguments": {"key": "x"}}}
        for call in message["tool_calls"]
    ]
    return {"role": "assistant", "tool_calls": calls}
