"""Rendering chats to text, cut into untrained and trained parts."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from arrowpack.errors import Arg, BadRowError, InvalidValueError
from arrowpack.report import (
    DROPPED_REASONING,
    LAST_TURNS,
    SPLIT_CHATS,
    SWITCHED_OFF,
    TURN_KEY,
    note,
)
from arrowpack.text import sentinels
from arrowpack.text.chat.ending import ended, length_without_end
from arrowpack.text.chat.messages import Chat, is_blank, strings_in, with_strings
from arrowpack.text.chat.spans import without_spans
from arrowpack.text.chat.switched import (
    Span,
    is_off,
    may_have_switch,
    require_decisions,
    require_no_stray_switch,
    spans_off,
)
from arrowpack.text.chat.template import ANOTHER_TEMPLATE, PROBE_TOOLS, Template, variables_of
from arrowpack.text.chat.turns import Split, TurnFinder
from arrowpack.text.chat.unread import require_known_arguments, without_metadata
from arrowpack.text.options import TextOptions
from arrowpack.text.switches import Switches
from arrowpack.text.tokens.masks import Parts
from arrowpack.text.tokens.tokenizer import Tokenizer

_MANY_TURNS = 32


class Rendered(NamedTuple):
    """One sequence, ready to tokenise."""

    parts: Parts
    needs_end: bool
    """Whether the tokenizer's end token is added."""
    trains_end: bool
    is_chat: bool = False
    has_special: bool = False
    """For a chat, whether its data holds the string of a special token."""


def sources_of(tokenizer: Tokenizer, given: str | None) -> list[str]:
    """The templates for chats without and with tools, if there are any."""
    if not (given or tokenizer.auto.chat_template):
        return []
    return [tokenizer.auto.get_chat_template(given, tools) for tools in (None, PROBE_TOOLS)]


def today(tokenizer: Tokenizer) -> str:
    """The date that transformers would give a template."""
    source, chat = "{{ strftime_now('%Y-%m-%d') }}", [{"role": "user", "content": ""}]
    return str(tokenizer.auto.apply_chat_template(chat, chat_template=source, tokenize=False))


class ChatRenderer:
    def __init__(self, tokenizer: Tokenizer, chat_template: str | None, date: str) -> None:
        self._tokenizer = tokenizer
        self._date = date
        self._sources = sources_of(tokenizer, chat_template) or sources_of(
            tokenizer, tokenizer.processor_template
        )
        if not self._sources:
            raise InvalidValueError(
                f"{tokenizer.name} has no chat template. Pass ", Arg("chat_template", ...), "."
            )
        self._variables = variables_of(self._sources[0]) | variables_of(self._sources[1])
        self._finder = lru_cache(64)(self._new_finder)

    def _new_finder(self, source: str, arguments: str) -> TurnFinder:
        """Arguments can change how a turn starts and ends, so each set is probed."""
        return TurnFinder(Template(self._tokenizer.auto, source, json.loads(arguments), self._date))

    def _finder_for(self, has_tools: bool, arguments: dict[str, Any]) -> TurnFinder:
        read = {name: arguments[name] for name in arguments if name in self._variables}
        return self._finder(
            self._sources[has_tools], json.dumps(read, default=str) if read else "{}"
        )

    def renders(self, chats: Sequence[Chat], options: TextOptions) -> list[str | None]:
        """The renders of those chats that can share one call, which is faster."""
        template = self._finder_for(False, options.chat_template_kwargs or {}).template
        shared = [
            number
            for number, chat in enumerate(chats)
            if chat.messages and not (chat.tools or chat.arguments or chat.columns)
        ]
        found: dict[int, str] = {}
        with suppress(BadRowError):
            adapted = [template.adapted(chats[number].messages) for number in shared]
            found = dict(zip(shared, template.render(adapted, None) if shared else [], strict=True))
        return [found.get(number) for number in range(len(chats))]

    def texts(
        self, chat: Chat, render: str | None, options: TextOptions
    ) -> tuple[list[Rendered], list[str]]:
        """The sequences of a chat, and its notes. An empty or switched-off chat has no sequence."""
        if not chat.messages:
            return [], []
        switches = options.switches
        trained = trained_turns(chat, options)
        if not any(trained):
            rest = chat.messages[chat.prompt_turns :]
            if any(is_off(turn, switches) for turn in rest):
                return [], [SWITCHED_OFF]
        special = self._tokenizer.special_pattern
        inputs = [chat.messages, chat.tools, chat.columns]
        data = "\n".join(strings_in(inputs))
        if not data.isascii() and (found := sentinels.ANY.search(data)):
            raise BadRowError(
                f"The chat has the Unicode noncharacter U+{ord(found[0]):X}. Remove it."
            )
        has_special = bool(special.search(data))
        if has_special and options.special_tokens != "control":
            messages, tools, columns = with_strings(
                inputs, lambda text: sentinels.broken(text, special, sentinels.QUOTE)
            )
            chat = chat._replace(messages=messages, tools=tools, columns=columns)
            render = None
        arguments = {**(options.chat_template_kwargs or {}), **chat.arguments}
        require_known_arguments(arguments, self._variables)
        finder = self._finder_for(bool(chat.tools), arguments)
        render = finder.template.text(chat) if render is None else render
        spans = _spans_off(finder.template, chat, trained, switches)
        chat, ignored_keys = without_metadata(finder.template, chat, trained, render, switches)
        _require_answers(chat, trained)

        texts = []
        stripped = set[int]()
        for is_trained, split in self._sequences(finder, chat, trained, render, options):
            parts = split.parts
            if spans:
                parts = without_spans(finder.template, chat, is_trained, spans, parts)
            last = chat.messages[len(is_trained) - 1]
            parts, needs_end = ended(
                finder.boundaries, parts, last, is_trained[-1], self._eos(options)
            )
            texts.append(Rendered(parts, needs_end, is_trained[-1], True, has_special))
            stripped |= {turn for turn in split.stripped if is_trained[turn] or not trained[turn]}
        notes = [note(TURN_KEY, key) for key in ignored_keys]
        if len(is_trained) < len(trained):
            notes.append(LAST_TURNS)
        notes += [DROPPED_REASONING for _ in stripped]
        if len(texts) > 1:
            notes.append(SPLIT_CHATS)
        return texts, notes

    def _eos(self, options: TextOptions) -> str:
        """`eos_token` ends a chat only if the tokenizer has no EOS."""
        if options.eos_token and not self._tokenizer.frame[1]:
            return options.eos_token
        return self._tokenizer.end_token

    def _sequences(
        self,
        finder: TurnFinder,
        chat: Chat,
        trained: list[bool],
        render: str,
        options: TextOptions,
    ) -> Iterator[tuple[list[bool], Split]]:
        """The trained turns and the parts of each sequence."""
        if options.reasoning != "split":
            whole = _split(finder, chat, trained, render, options.train_on)
            is_lost = any(trained[turn] for turn in whole.stripped)
            is_never_rendered = trained[-1] and len(trained) - 1 in whole.stripped
            splitting_helps = is_lost and _can_split(chat, options) and not is_never_rendered
            if options.reasoning == "drop" or not splitting_helps:
                _require_reasoning(chat, trained, whole, options)
                yield trained, whole
                return
        for part, own, text in self._starts(finder, chat, trained, render, self._eos(options)):
            split = _split(finder, part, own, text, options.train_on)
            _require_reasoning(part, own, split, options, is_last=not any(trained[len(own) :]))
            yield own, split

    def _starts(
        self, finder: TurnFinder, chat: Chat, trained: list[bool], render: str, eos: str
    ) -> Iterator[tuple[Chat, list[bool], str]]:
        """Starts of the chat, each as long as its render only grows, and their trained turns."""
        ends = [number + 1 for number, is_trained in enumerate(trained) if is_trained]
        last = ends[-1]

        def start(end: int) -> tuple[Chat, str]:
            part = chat._replace(messages=chat.messages[:end])
            return part, render if end == len(trained) else finder.template.text(part)

        def extends(text: str, earlier: str) -> bool:
            return text.startswith(earlier[: length_without_end(earlier, eos)].rstrip())

        # Rendering each start takes quadratic time, so a long chat is first tried as a whole.
        is_long = len(ends) > _MANY_TURNS and not finder.split(chat, trained, render).stripped
        if is_long and all(extends(render, start(end)[1]) for end in (ends[0], *ends[-2:])):
            ends = [last]
        if last < len(trained):
            ends.append(len(trained))
        first = 0
        part, text = start(ends[0])
        for end in ends[1:]:
            longer, longer_text = start(end)
            if not extends(longer_text, text):
                if end > last:
                    break
                yield part, [False] * first + trained[first : len(part.messages)], text
                first = len(part.messages)
            part, text = longer, longer_text
        yield part, [False] * first + trained[first : len(part.messages)], text


def _split(finder: TurnFinder, chat: Chat, trained: list[bool], render: str, on: str) -> Split:
    """The parts are alternately untrained and trained."""
    if on == "all":  # the untrained turns are found instead
        parts, stripped, _ = finder.split(chat, [not is_trained for is_trained in trained], render)
        return Split(["", *parts], stripped)
    return finder.split(chat, trained, render)


def _can_split(chat: Chat, options: TextOptions) -> bool:
    return chat.side is None and options.train_on != "all"


def _require_reasoning(
    chat: Chat, trained: list[bool], split: Split, options: TextOptions, is_last: bool = True
) -> None:
    """Only `reasoning="drop"` may lose any, and never that of the row's last trained turn."""
    if not (split.stripped or split.outside):
        return
    answers = [n for n, turn in enumerate(chat.messages) if turn["role"] == "assistant"]
    last = max((number for number in answers if trained[number]), default=None)
    if last in split.outside or (is_last and last in split.stripped):
        is_earlier = last != len(trained) - 1
        may_help = is_earlier and options.reasoning != "split" and _can_split(chat, options)
        raise BadRowError(
            f"The chat template leaves out the reasoning of turn {last}, the last one that is "
            "trained, or doesn't train it. ",
            *(("Pass ", Arg("reasoning", "split"), ". ") if may_help else ()),
            "Remove the reasoning. Or, if the template has an argument that keeps it, set that in ",
            *(Arg("chat_template_kwargs"), ". Or "),
            *ANOTHER_TEMPLATE,
        )
    lost = [turn for turn in split.stripped if trained[turn]]
    if lost and options.reasoning != "drop":
        raise BadRowError(
            f"The chat template leaves out the reasoning of turn {lost[0]}. To train that turn "
            "without it, pass ",
            Arg("reasoning", "drop"),
            ".",
        )


def trained_turns(chat: Chat, options: TextOptions) -> list[bool]:
    turns = chat.messages
    if options.train_on == "all":
        trained = [True] * len(turns)
    else:
        answers = [n for n, turn in enumerate(turns) if turn["role"] == "assistant"]
        trained = [False] * len(turns)
        for number in answers[-1:] if options.train_on == "last" else answers:
            trained[number] = number >= chat.prompt_turns
    if options.untrained_if or any(map(may_have_switch, turns)):
        switches = options.switches
        return [not is_off(turn, switches) and trained[n] for n, turn in enumerate(turns)]
    return trained


def _spans_off(
    template: Template, chat: Chat, trained: list[bool], switches: Switches
) -> dict[int, list[Span]]:
    """The spans that are switched off in each trained turn. Any other switch is an error."""
    if not any(map(may_have_switch, chat.messages)):
        return {}
    require_decisions(template, chat, switches)
    spans = {}
    for number, turn in enumerate(chat.messages):
        if not may_have_switch(turn):
            continue
        require_no_stray_switch(turn, number, trained[number], switches)
        if trained[number] and (turn_spans := spans_off(turn, switches)):
            spans[number] = turn_spans
    return spans


def _require_answers(chat: Chat, trained: list[bool]) -> None:
    if not any(trained):
        raise BadRowError("It has no assistant turn to train. Add the answer, or remove the row.")
    if chat.side == "rejected":  # an empty answer is a fair one to reject
        return
    for number, turn in enumerate(chat.messages):
        if trained[number] and turn["role"] == "assistant" and is_blank(turn):
            raise BadRowError(
                f"Its turn {number} is an empty answer, which would teach the model to stop at "
                "once. Fill or remove the row."
            )
