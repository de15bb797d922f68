"""What a template writes before and after an assistant's output, learnt from probe chats.

The output starts where the generation prompt ends, since that is where the model takes over. It
ends with the last marker that the template writes whether or not another turn follows.
"""

from __future__ import annotations

import json
import os
import re
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import NamedTuple

from arrowpack.text.chat.messages import Message
from arrowpack.text.chat.template import PROBE_TOOLS, Template, probe
from arrowpack.text.sentinels import CLOSE, NUMBER_END, OPEN

TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_ATOM = re.compile(rf"{TAG}|\w+|(.)\1*", re.DOTALL)
"""Renders are compared by these, so that `<|user|>` and `<|end|>` have nothing in common."""
_SPACE = re.compile(r"\s*")


class Header(NamedTuple):
    """What is between the text of one turn and the output of the assistant."""

    text: str
    required: int
    """How many of its atoms are always there. The rest, such as `<think>`, may be left out."""

    def end_in(self, render: str, at: int) -> int | None:
        """Where the header that starts at `at` ends. None if it isn't there."""
        for atom in _significant(self.text)[: self.required]:
            start = _skip_space(render, at)
            if render.startswith(OPEN, start):
                return at  # the assistant's own text has the rest
            if not render.startswith(atom[0], start):
                return None
            at = start + len(atom[0])
        rest = self.text[_significant(self.text)[self.required - 1].end() if self.required else 0 :]
        if not render.startswith(rest, at):
            rest = os.path.commonprefix([rest[: _skip_space(rest, 0)], render[at : at + len(rest)]])  # noqa: RUF071
        return at + len(rest)


class Boundaries:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._header = lru_cache(1024)(self._find_header)
        self.stop = lru_cache(64)(self._find_stop)

    def header(self, context: list[Message], has_tools: bool) -> Header:
        """Return the assistant header that follows `context`, whose last text is marked."""
        return self._header(json.dumps(context), has_tools)

    def _find_header(self, context: str, has_tools: bool) -> Header:
        chat, tools = json.loads(context), PROBE_TOOLS if has_tools else None
        render, after = self._template.try_render, [probe("user", 2)]
        in_history = _tail(render([*chat, probe("assistant", 1), *after], tools), 0)
        prompt = _tail(render(chat, tools, prompt=True), 0)
        if prompt == _tail(render(chat, tools), 0) or not _atoms(prompt):
            prompt = in_history  # the template has no generation prompt here
        required = _shared(_atoms(prompt), _atoms(in_history))
        before_call = render([*chat, probe("assistant", 1, calls=1)], tools)
        if f"{OPEN}1{NUMBER_END}" in before_call:
            required = _shared(required, _atoms(_tail(before_call, 0)))
        if required and "think" in required[-1] and not in_history.startswith(prompt):
            required.pop()  # `<think>` is prefilled only where the text goes on as the prompt does
        return Header(prompt, len(required))

    @cached_property
    def own_header(self) -> Header:
        """The part of the header that doesn't close the turn before it."""
        user = [probe("user", 0)]
        header = self.header(user, False)
        closing = _atoms(_tail(self._template.try_render(user), 0))
        atoms = _significant(header.text)
        skipped = len(_shared(closing, _atoms(header.text)))
        if skipped == len(atoms) and (stop := self.stop(0, "user")) in closing:
            skipped = closing.index(stop) + 1  # the template always adds the generation prompt
        start = atoms[skipped].start() if skipped < len(atoms) else len(header.text)
        return Header(header.text[start:], max(header.required - skipped, 0))

    @cached_property
    def closes_turns(self) -> bool:
        """Whether the template writes anything after the assistant's last text."""
        return bool(self._after_turn(0, None))

    def _find_stop(self, calls: int, next_role: str | None) -> str | None:
        """The last marker of an assistant turn with this many tool calls, up to two."""
        last = self._after_turn(calls, None)
        inner = self._after_turn(calls, next_role or ("tool" if calls else "user")) or last
        shared = _shared(last, inner)
        following = (inner if next_role else last)[len(shared) :]
        if not self.closes_turns:
            # The model stops by writing the marker of the next role, as GLM does.
            if following and next_role != "assistant" and re.fullmatch(TAG, following[0]):
                return following[0]
        elif next_role == "assistant" and not calls and self.stop(0, "user") in inner:
            return self.stop(0, "user")
        elif len(last) > len(shared):
            if len(shared) > 1 and last[len(shared)].isalpha():
                return shared[-2]  # the last one starts a header, and a role name follows it
            ends_here = bool(shared) and (not calls or shared[-1] == self.stop(0, None))
            if not ends_here and following and (not next_role or re.fullmatch(TAG, following[0])):
                return following[0]  # the last turn has a marker of its own
        return shared[-1] if shared else None

    def _after_turn(self, calls: int, next_role: str | None) -> list[str]:
        chat = [probe("user", 0), probe("assistant", 1, calls)]
        chat += [probe(next_role, 2)] if next_role else []
        return _atoms(_tail(self._template.try_render(chat), 1))


def _tail(render: str, number: int) -> str:
    """What follows the last text marked with `number`, up to the next marked text."""
    _, found, tail = render.rpartition(f"{CLOSE}{number}{NUMBER_END}")
    return tail.partition(OPEN)[0] if found else ""


def _significant(text: str) -> list[re.Match[str]]:
    return [found for found in _ATOM.finditer(text) if not found[0].isspace()]


def _atoms(text: str) -> list[str]:
    return [found[0] for found in _significant(text)]


def _shared(a: list[str], b: list[str]) -> list[str]:
    return [x for x, _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))]


def _skip_space(text: str, at: int) -> int:
    found = _SPACE.match(text, at)
    return found.end() if found else at
