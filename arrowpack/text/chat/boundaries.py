"""What a template writes before and after an assistant's output, learnt from probe chats.

The output starts where the generation prompt ends, since that is where the model takes over. It
ends with the last marker that the template writes whether or not another turn follows.

Some templates have a quirk. Each has a named rule here, with an example in which `...` is a text.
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
_LEADING_TAGS = re.compile(rf"(?:\s|{TAG})*")
_REVERSED_TAGS = re.compile(r"(?:\s|>[^<>\s]+<|\][A-Z_]+/?\[)*")


class Header(NamedTuple):
    """What is between the text of one turn and the output of the assistant."""

    text: str
    required: int
    """How many of its atoms are always there. The rest, such as `<think>`, may be left out."""

    def end_in(self, render: str, at: int) -> int | None:
        """Where the header that starts at `at` ends. None if it isn't there."""
        for atom in _significant(self.text)[: self.required]:
            start = skip_space(render, at)
            if render.startswith(OPEN, start):
                return at  # the assistant's own text has the rest
            if not render.startswith(atom[0], start):
                return None
            at = start + len(atom[0])
        rest = self.text[_significant(self.text)[self.required - 1].end() if self.required else 0 :]
        if not render.startswith(rest, at):
            space = rest[: skip_space(rest, 0)]
            rest = os.path.commonprefix([space, render[at : at + len(space)]])  # noqa: RUF071
        return at + len(rest)


class _Ending(NamedTuple):
    """The atoms that a template writes after the text of an answer."""

    calls: int
    next_role: str | None
    last: list[str]
    """If the answer ends the chat."""
    inner: list[str]
    """If a turn follows."""

    @property
    def shared(self) -> list[str]:
        return _shared(self.last, self.inner)

    @property
    def next_atom(self) -> str:
        """The one after the shared atoms, where this answer stands."""
        atoms = self.inner if self.next_role else self.last
        return next(iter(atoms[len(self.shared) :]), "")


class Boundaries:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._header = lru_cache(1024)(self._find_header)
        self.stop = lru_cache(64)(self._find_stop)

    def header(self, context: list[Message], has_tools: bool) -> Header:
        """Return the assistant header that follows `context`, whose last text is marked."""
        return self._header(json.dumps(context), has_tools)

    def _find_header(self, context: str, has_tools: bool) -> Header:
        chat = json.loads(context)
        tools = PROBE_TOOLS if has_tools else None
        render = self._template.try_render
        in_history = _tail(render([*chat, probe("assistant", 1), probe("user", 2)], tools), 0)
        prompt = _tail(render(chat, tools, prompt=True), 0)
        if _has_no_generation_prompt(prompt, _tail(render(chat, tools), 0)):
            prompt = in_history
        required = _shared(_atoms(prompt), _atoms(in_history))
        before_call = render([*chat, probe("assistant", 1, calls=1)], tools)
        if f"{OPEN}1{NUMBER_END}" in before_call:
            required = _shared(required, _atoms(_tail(before_call, 0)))
        if _has_other_reasoning_tags(required, prompt, in_history):
            required.pop()
        return Header(prompt, len(required))

    @cached_property
    def own_header(self) -> Header:
        """The part of the header that doesn't close the turn before it."""
        user = [probe("user", 0)]
        header = self.header(user, False)
        closing = _atoms(_tail(self._template.try_render(user), 0))
        atoms = _significant(header.text)
        skipped = len(_shared(closing, _atoms(header.text)))
        always_has_prompt = skipped == len(atoms)  # as in `_stop_before_forced_prompt`
        if always_has_prompt and (stop := self.stop(0, "user")) in closing:
            skipped = closing.index(stop) + 1
        start = atoms[skipped].start() if skipped < len(atoms) else len(header.text)
        return Header(header.text[start:], max(header.required - skipped, 0))

    @cached_property
    def closes_turns(self) -> bool:
        """Whether the template writes anything after the assistant's last text."""
        return bool(self._after_turn(0, None))

    @cached_property
    def unwritten_call_stop(self) -> str | None:
        """The marker that ends a tool call, if the template writes it only with the result. GLM:

        last turn:        ...</tool_call>
        before a result:  ...</tool_call><|observation|>
        """
        return None if self.closes_turns else _stop_is_next_role(self._ending(1, "tool"))

    def _ending(self, calls: int, next_role: str | None) -> _Ending:
        last = self._after_turn(calls, None)
        inner = self._after_turn(calls, next_role or ("tool" if calls else "user")) or last
        return _Ending(calls, next_role, last, inner)

    def _find_stop(self, calls: int, next_role: str | None) -> str | None:
        """The last marker of an assistant turn with this many tool calls, up to two."""
        ending = self._ending(calls, next_role)
        usual = ending.shared[-1] if ending.shared else None
        if not self.closes_turns:
            return _stop_is_next_role(ending) or usual
        return (
            self._stop_between_answers(ending)
            or _stop_before_forced_prompt(ending)
            or self._stop_differs_at_end(ending)
            or usual
        )

    def _stop_between_answers(self, ending: _Ending) -> str | None:
        """The header of a second answer is no part of the first. Llama 3.1:

        last turn:         ...<|eot_id|><|start_header_id|>assistant<|end_header_id|>
        before an answer:  ...<|eot_id|><|start_header_id|>assistant<|end_header_id|>
        """
        if ending.next_role != "assistant" or ending.calls:
            return None
        stop = self.stop(0, "user")
        return stop if stop in ending.inner else None

    def _stop_differs_at_end(self, ending: _Ending) -> str | None:
        """The last turn has a marker of its own. gpt-oss:

        last turn:      ...<|return|>
        before a user:  ...<|end|><|start|>user<|message|>
        """
        shared = ending.shared
        if len(ending.last) == len(shared):
            return None
        has_shared_stop = bool(shared) and (not ending.calls or shared[-1] == self.stop(0, None))
        if has_shared_stop or (ending.next_role and not _is_tag(ending.next_atom)):
            return None
        return ending.next_atom

    def _after_turn(self, calls: int, next_role: str | None) -> list[str]:
        chat = [probe("user", 0), probe("assistant", 1, calls)]
        chat += [probe(next_role, 2)] if next_role else []
        return _atoms(_tail(self._template.try_render(chat), 1))


def _has_no_generation_prompt(with_prompt: str, without: str) -> bool:
    """Asking for one adds nothing, so the header is taken from an earlier answer. DeepSeek-V3:

    without:  ...<Assistant>
    with:     ...<Assistant>
    """
    return with_prompt == without or not _atoms(with_prompt)


def _has_other_reasoning_tags(required: list[str], prompt: str, in_history: str) -> bool:
    """`<think>` is in the header only where the text goes on as the prompt does. Nemotron 3:

    prompt:          <|im_start|>assistant <think> (a new line)
    earlier answer:  <|im_start|>assistant <think></think>...
    """
    return bool(required) and "think" in required[-1] and not in_history.startswith(prompt)


def _stop_is_next_role(ending: _Ending) -> str | None:
    """The model stops by writing the marker of the next role. GLM:

    last turn:      ...
    before a user:  ...<|user|>
    """
    is_marker = ending.next_role != "assistant" and _is_tag(ending.next_atom)
    return ending.next_atom if is_marker else None


def _stop_before_forced_prompt(ending: _Ending) -> str | None:
    """The template always adds a generation prompt, whose first marker is no stop. Llama 3.1:

    last turn:      ...<|eot_id|><|start_header_id|>assistant<|end_header_id|>
    before a user:  ...<|eot_id|><|start_header_id|>user<|end_header_id|>
    """
    shared = ending.shared
    has_role_name = 1 < len(shared) < len(ending.last) and ending.last[len(shared)].isalpha()
    return shared[-2] if has_role_name else None


def outer_tags(text: str) -> tuple[int, int]:
    """How many characters of tags and whitespace the text starts with, and ends with."""
    leading, trailing = _LEADING_TAGS.match(text), _REVERSED_TAGS.match(text[::-1])
    return leading.end() if leading else 0, trailing.end() if trailing else 0


def _is_tag(atom: str) -> bool:
    return re.fullmatch(TAG, atom) is not None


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


def skip_space(text: str, at: int) -> int:
    found = _SPACE.match(text, at)
    return found.end() if found else at
