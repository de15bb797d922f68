"""The render of a chat with sentinels: which texts it has, and where each answer is."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from enum import IntEnum
from operator import itemgetter

from arrowpack.errors import BadRowError
from arrowpack.text import sentinels
from arrowpack.text.chat.boundaries import Boundaries, Header
from arrowpack.text.chat.messages import Message, reasoning_keys, texts_of
from arrowpack.text.chat.template import ANOTHER_TEMPLATE, Template, probe
from arrowpack.text.chat.unread import left_out
from arrowpack.text.sentinels import CLOSE, MARK_END, MARK_START, NUMBER_END, OPEN, wrapped

Range = tuple[int, int]
_MARKED = re.compile(f"{MARK_START}.*?{MARK_END}", re.DOTALL)


class Kind(IntEnum):
    """Of a marked text."""

    TEXT = 0
    SEGMENT = 1
    """Text of an answer that a tag follows. It may be reasoning, as in `<think>...</think>`."""
    REASONING = 2


def text_number(turn: int, kind: Kind) -> int:
    return turn * len(Kind) + kind


def stop_of(boundaries: Boundaries, chat: list[Message], number: int) -> str | None:
    calls = min(len(chat[number].get("tool_calls", ())), 2)
    next_role = chat[number + 1]["role"] if number + 1 < len(chat) else None
    return boundaries.stop(calls, next_role)


def _not_found(number: int) -> BadRowError:
    return BadRowError(
        f"Can't tell where turn {number} starts and ends in the chat template's output. Add "
        "{% generation %} marks to the template, or ",
        *ANOTHER_TEMPLATE,
    )


class MarkedRender:
    def __init__(
        self,
        template: Template,
        boundaries: Boundaries,
        chat: list[Message],
        has_tools: bool,
        text: str,
    ) -> None:
        self._template = template
        self._boundaries = boundaries
        self._chat = chat
        self._has_tools = has_tools
        self._text = text
        self._opens: dict[int, list[int]] = defaultdict(list)
        self._closes: dict[int, list[int]] = defaultdict(list)
        self._reasoning: dict[int, list[int]] = defaultdict(list)
        self._found = Counter[str]()
        for found in sentinels.NUMBERED.finditer(text):
            self._found[found[0]] += 1
            number, kind = divmod(int(found[2]), len(Kind))
            if kind != Kind.TEXT:
                self._reasoning[number].append(found.start())
            if kind == Kind.REASONING:
                continue
            if found[1] == OPEN:
                self._opens[number].append(found.start())
            else:
                self._closes[number].append(found.end())
        self._answers = [n for n, message in enumerate(chat) if message["role"] == "assistant"]
        others = set(range(len(chat))) - set(self._answers)
        self._other_texts = [*sorted(at for n in others for at in self._opens[n]), len(text)]

    def stripped_reasoning(self) -> list[int]:
        """The answers that have lost their reasoning. Any other lost text is an error."""
        stripped = []
        for number, message in enumerate(self._chat):
            given = "".join(
                [*texts_of(message), *{message[key] for key in reasoning_keys(message)}]
            )
            counts = Counter(found[0] for found in sentinels.NUMBERED.finditer(given))
            missing = [sentinel for sentinel in counts if counts[sentinel] > self._found[sentinel]]
            lost = {int(sentinel[1:-1]) % len(Kind) for sentinel in missing}
            if Kind.TEXT in lost and not self._text_is_reasoning(number):
                raise left_out(f"the text of turn {number} ({message['role']})")
            if lost:
                stripped.append(number)
        return stripped

    def _text_is_reasoning(self, number: int) -> bool:
        """The text beside a tool call is taken for reasoning, and stripped later. gpt-oss:

        last answer:     <|channel|>analysis<|message|>...<|end|> the call
        earlier answer:  the call
        """
        message = self._chat[number]
        if "tool_calls" not in message or not self._answers or number >= self._answers[-1]:
            return False
        as_last = self._template.try_render([probe("user", 1), message])
        return f"{CLOSE}{text_number(number, Kind.TEXT)}{NUMBER_END}" in as_last

    def reasoning_outside(self, ranges: list[Range]) -> list[int]:
        places = self._reasoning.items()
        return [number for number, some in places if any(_holder(ranges, at) < 0 for at in some)]

    def ranges(self, chosen: Sequence[bool]) -> list[Range]:
        """Those of the chosen turns, in order. Of a turn that is no answer, only its text."""
        ranges = self._ranges_of_marks(chosen) if self._template.has_marks else self._turns(chosen)
        for number, message in enumerate(self._chat):
            if message["role"] != "assistant" and chosen[number]:
                ranges += zip(self._opens[number], self._closes[number], strict=False)
        ranges = _merged(ranges)
        for number in self._answers:
            if not chosen[number] and any(_holder(ranges, at) >= 0 for at in self._texts(number)):
                raise _not_found(number)
        return ranges

    def _texts(self, number: int) -> list[int]:
        return self._opens[number] + self._reasoning[number]

    def _ranges_of_marks(self, chosen: Sequence[bool]) -> list[Range]:
        marks = [self._without_header(*found.span()) for found in _MARKED.finditer(self._text)]
        wanted = [chosen[number] for number in self._answers]
        if all(wanted) or not any(wanted):
            return marks if all(wanted) else []
        if len(marks) == len(wanted) and all(
            _holder(marks, at) in (index, -1)
            for index, number in enumerate(self._answers)
            for at in self._texts(number)
        ):
            return [mark for mark, is_wanted in zip(marks, wanted, strict=True) if is_wanted]
        return self._cut_to_turns(marks, chosen)

    def _without_header(self, start: int, stop: int) -> Range:
        """A mark holds the header, or the start of it that precedes reasoning. Laguna:

        marked:   {% generation %}<assistant> ...{% endgeneration %}
        trained:  ...
        """
        header = self._boundaries.own_header
        for atoms in range(header.required, 0, -1):
            if end := Header(header.text, atoms).end_in(self._text, start + 1):
                return end if end < stop else start, stop
        return start, stop

    def _cut_to_turns(self, marks: list[Range], chosen: Sequence[bool]) -> list[Range]:
        """A mark holds several turns, of which only some are chosen. Gemma 4:

        marked:   {% generation %} an answer, another answer {% endgeneration %}
        trained:  another answer
        """
        turns = self._turns(chosen)
        others = self._turns([not is_chosen for is_chosen in chosen])
        ranges = []
        for mark in marks:
            overlaps = list(_overlaps(turns, mark))
            ranges += overlaps if not overlaps or any(_overlaps(others, mark)) else [mark]
        return ranges

    def _turns(self, chosen: Sequence[bool]) -> list[Range]:
        ranges: list[Range] = []
        end = 0
        for number in self._answers:
            turn_ranges = self._ranges_from(number, self._start(number, end))
            end = turn_ranges[-1][1]
            if chosen[number]:
                ranges += turn_ranges
        return _merged(ranges)

    def _after_previous(self, number: int) -> int:
        """Where the text of the turns before this one ends, back to the previous answer."""
        index = bisect_left(self._answers, number)
        first = self._answers[index - 1] + 1 if index else 0
        return max((at for n in range(first, number) for at in self._closes[n]), default=0)

    def _start(self, number: int, previous_end: int) -> int:
        header = self._boundaries.own_header
        if at := self._after_previous(number):
            start = self._header(number).end_in(self._text, at)
            if start is not None and start < previous_end:
                start = header.end_in(self._text, previous_end) or previous_end
        elif number:
            start = self._start_after_answer(number, previous_end)
        else:
            found = self._text.rfind(header.text.strip(), 0, self._first_text(0, 0) or 0)
            start = header.end_in(self._text, found) if found >= 0 else self._first_text(0, 0)
        if start is None:
            raise _not_found(number)
        return start

    def _start_after_answer(self, number: int, previous_end: int) -> int | None:
        """An answer that follows another may continue it, with no header. Gemma 4:

        after a user:     <|turn>model ...<turn|>
        after an answer:  ...<turn|>
        """
        after_header = self._boundaries.own_header.end_in(self._text, previous_end)
        return after_header or self._first_text(number, previous_end)

    def _first_text(self, number: int, after: int) -> int | None:
        return next((at for at in self._opens[number] if at >= after), None)

    def _header(self, number: int) -> Header:
        """The header of a turn, found in a short chat that ends like the turns before it."""
        first = number - 1
        while self._chat[first]["role"] == "tool" and first:
            first -= 1
        role = self._chat[first]["role"]
        context = []
        if role == "assistant":
            context = [probe("user", 3)]
        elif role != "user" and first:
            context = [probe("user", 3), probe("assistant", 4)]
        for message in self._chat[first:number]:
            if message["role"] == "assistant":
                context.append(_outline_of_calls(message))
            else:
                after = "".join(texts_of(message)).rpartition(NUMBER_END)[2]
                context.append({**message, "content": wrapped("x", 0) + after})
        return self._boundaries.header(context, self._has_tools)

    def _ranges_from(self, number: int, start: int) -> list[Range]:
        text = self._text
        stop = stop_of(self._boundaries, self._chat, number)
        limit = self._other_texts[bisect_left(self._other_texts, start)]
        closes = [at for at in self._closes[number] if start <= at <= limit]
        end = max([self._after_calls(number, start, limit), *closes])
        if number + 1 < len(self._chat) and self._chat[number + 1]["role"] == "assistant":
            limit = min(limit, self._first_text(number + 1, end) or limit)
        tags = "".join(texts_of(self._chat[number])).rpartition(NUMBER_END)[2].rstrip()
        end = self._after(tags, end)
        if stop and (found := text.find(stop, end, limit)) >= 0:
            end = found + len(stop)
        elif "tool_calls" in self._chat[number]:
            raise _not_found(number)
        if late := self._text_after_results(number, limit):
            return [(start, end), late]
        if self._closes[number] and not closes:
            raise _not_found(number)
        return [(start, end)]

    def _text_after_results(self, number: int, limit: int) -> Range | None:
        """The text of a turn is put after the results of its tool calls. Gemma 4:

        messages:  text and a call, the result
        render:    the call, the result, the text
        """
        late = [at for at in self._closes[number] if at > limit]
        if not late:
            return None
        first = self._first_text(number, limit)
        if first is None:
            raise _not_found(number)
        return first, self._after(self._boundaries.stop(0, None) or "", late[-1])

    def _after(self, expected: str, at: int) -> int:
        """Skip this text, if it is there."""
        return at + len(expected) if self._text.startswith(expected, at) else at

    def _after_calls(self, number: int, start: int, limit: int) -> int:
        """Where the name of the turn's last tool call ends."""
        at = start
        for call in self._chat[number].get("tool_calls", ()):
            if (at := self._text.find(name := call["function"]["name"], at, limit)) < 0:
                raise _not_found(number)
            at += len(name)
        return at


def _merged(ranges: list[Range]) -> list[Range]:
    merged: list[Range] = []
    for start, stop in sorted(ranges):
        if merged and start < merged[-1][1]:
            start, earlier_stop = merged.pop()
            stop = max(stop, earlier_stop)
        merged.append((start, stop))
    return merged


def _holder(ranges: list[Range], at: int) -> int:
    """The index of the range that holds this place, or -1."""
    index = bisect_right(ranges, at, key=itemgetter(0)) - 1
    return index if index >= 0 and at < ranges[index][1] else -1


def _overlaps(ranges: list[Range], other: Range) -> Iterator[Range]:
    index = bisect_right(ranges, other[0], key=itemgetter(1))
    while index < len(ranges) and ranges[index][0] < other[1]:
        yield max(ranges[index][0], other[0]), min(ranges[index][1], other[1])
        index += 1


def _outline_of_calls(message: Message) -> Message:
    """The message without its text and arguments, which don't affect the next header."""
    if "tool_calls" not in message:
        return probe("assistant", 4)
    calls = [
        {**call, "function": {**call["function"], "arguments": {"key": "x"}}}
        for call in message["tool_calls"]
    ]
    return {"role": "assistant", "tool_calls": calls}
