"""Taking the spans that are switched off out of the trained parts of a render.

The chat is rendered with sentinels around each span. They stand inside the span's outer tags and
whitespace, which templates look for or trim. Those are added again where the render has them:

    span      <think> a wrong idea </think>
    marked    <think> [a wrong idea] </think>
    result   [<think> a wrong idea </think>]
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

from arrowpack.errors import BadRowError
from arrowpack.text import sentinels
from arrowpack.text.chat.boundaries import TAG, outer_tags, skip_space
from arrowpack.text.chat.messages import Chat, Message, texts_of, with_texts
from arrowpack.text.chat.switched import Span
from arrowpack.text.chat.template import ANOTHER_TEMPLATE, Template
from arrowpack.text.sentinels import CLOSE, NUMBER_END, OPEN
from arrowpack.text.tokens.masks import Parts


class _Mark(NamedTuple):
    """Where the sentinels of a span stand in a turn's text, and the span's text outside them."""

    turn: int
    start: int
    stop: int
    before: str
    after: str


def without_spans(
    template: Template,
    chat: Chat,
    trained: list[bool],
    spans: Mapping[int, list[Span]],
    parts: Parts,
) -> Parts:
    """`spans` has those of each turn that are switched off.

    `parts` are the render of the chat's first turns, which each have an entry in `trained`.
    """
    spans = {turn: spans[turn] for turn in spans if turn < len(trained) and trained[turn]}
    if not spans:
        return parts
    marks: list[_Mark] = []
    messages = chat.messages[: len(trained)]
    for turn, turn_spans in spans.items():
        text = "".join(texts_of(messages[turn]))
        new = [_mark(turn, text, span) for span in turn_spans]
        messages[turn] = _with_sentinels(messages[turn], new, len(marks))
        marks += new
    render = "".join(parts)
    marked = template.try_text(chat._replace(messages=messages))
    if sentinels.removed(marked) != render:
        raise _not_found(min(spans))
    return _untrained(parts, list(_places(marked, render, marks)))


def _not_found(turn: int) -> BadRowError:
    return BadRowError(
        f"The chat template rewrites the text of turn {turn}, so the part that is switched off "
        "can't be found. Switch the whole turn off, or ",
        *ANOTHER_TEMPLATE,
    )


def _mark(turn: int, text: str, span: Span) -> _Mark:
    start, stop = span
    leading, trailing = outer_tags(text[start:stop])
    if leading < stop - start:
        first, last = start + leading, stop - trailing
        return _Mark(turn, first, last, text[start:first], text[last:stop])
    # The span has only tags and whitespace, so both sentinels stand at the text next to it.
    at = skip_space(text, stop)
    if at < len(text):
        return _Mark(turn, at, at, text[start:at], "")
    at = len(text[:start].rstrip())
    return _Mark(turn, at, at, "", text[at:stop])


def _with_sentinels(turn: Message, marks: list[_Mark], first_number: int) -> Message:
    # Between two parts of the content, a sentinel goes to the part that has its text.
    pending: deque[tuple[int, bool, str]] = deque()
    for number, mark in enumerate(marks, first_number):
        is_empty = mark.start == mark.stop
        follows_text = is_empty and bool(mark.after)
        pending.append((mark.start, follows_text, f"{OPEN}{number}{NUMBER_END}"))
        pending.append((mark.stop, follows_text or not is_empty, f"{CLOSE}{number}{NUMBER_END}"))
    offsets = accumulate(map(len, texts_of(turn)), initial=0)

    def insert(text: str) -> str:
        offset = next(offsets)
        pieces: list[str] = []
        done = 0
        while pending:
            at, follows_text, sentinel = pending[0]
            if at - offset - follows_text >= len(text):
                break
            pieces += text[done : at - offset], sentinel
            done = max(at - offset, done)
            pending.popleft()
        return "".join(pieces) + text[done:]

    return with_texts(turn, insert)


def _places(marked: str, render: str, marks: list[_Mark]) -> Iterator[Span]:
    """The spans in the render. One that is in stripped reasoning isn't there."""
    opened: dict[int, int] = {}
    skipped = 0
    for found in sentinels.NUMBERED.finditer(marked):
        number = int(found[2])
        mark = marks[number]
        at = found.start() - skipped
        skipped += len(found[0])
        if found[1] == OPEN:
            opened[number] = _start_of(mark.before, render, at)
        elif number in opened:
            yield opened.pop(number), _end_of(mark.after, render, at)
        else:
            raise _not_found(mark.turn)
    if opened:
        raise _not_found(marks[min(opened)].turn)


def _start_of(tags: str, render: str, at: int) -> int:
    """Go back over these tags, as far as the render has them. Its whitespace may differ."""
    if render.endswith(tags, 0, at):
        return at - len(tags)
    for tag in reversed(re.findall(TAG, tags)):
        stop = at
        while stop and render[stop - 1].isspace():
            stop -= 1
        if not render.endswith(tag, 0, stop):
            break
        at = stop - len(tag)
    return at


def _end_of(tags: str, render: str, at: int) -> int:
    """Go on over these tags, as far as the render has them. Its whitespace may differ."""
    if render.startswith(tags, at):
        return at + len(tags)
    for tag in re.findall(TAG, tags):
        start = skip_space(render, at)
        if not render.startswith(tag, start):
            return at
        at = start + len(tag)
    return skip_space(render, at) if tags[-1].isspace() else at


def _untrained(parts: Parts, spans: list[Span]) -> Parts:
    """The same text, cut so that the spans are untrained too."""
    render = "".join(parts)
    edges = list(accumulate(map(len, parts), initial=0))
    untrained = [*zip(edges[::2], edges[1::2], strict=False), *spans]
    cuts = [0, 0]
    for start, stop in sorted(untrained):
        if start > cuts[-1]:
            cuts += start, stop
        cuts[-1] = max(cuts[-1], stop)
    if cuts[-1] < len(render):
        cuts.append(len(render))
    return [render[start:stop] for start, stop in pairwise(cuts)]
