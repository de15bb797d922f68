"""Rendering chats to text, cut into untrained and trained parts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from arrowpack.errors import Arg, BadRowError, InvalidValueError
from arrowpack.text import sentinels
from arrowpack.text.chat.messages import Chat, strings_in, with_strings
from arrowpack.text.chat.template import PROBE_TOOLS, Template
from arrowpack.text.chat.turns import TurnFinder
from arrowpack.text.options import TextOptions
from arrowpack.text.tokens.masks import Parts
from arrowpack.text.tokens.tokenizer import Tokenizer


class Rendered(NamedTuple):
    """One sequence, ready to tokenise."""

    parts: Parts
    needs_end: bool
    """Whether the tokenizer's end token is added."""
    trains_end: bool
    has_special: bool | None = None
    """For a chat, whether its data holds the string of a special token. None for other text."""


class ChatRenderer:
    def __init__(self, tokenizer: Tokenizer, chat_template: str | None) -> None:
        auto, self._tokenizer = tokenizer.auto, tokenizer
        if not (chat_template or auto.chat_template):
            raise InvalidValueError(
                f"{tokenizer.name} has no chat template. Pass ", Arg("chat_template", ...), "."
            )
        # A tokenizer may have another template for chats with tools.
        sources = [auto.get_chat_template(chat_template, tools) for tools in (None, PROBE_TOOLS)]
        finders = {source: TurnFinder(Template(auto, source)) for source in sources}
        self._plain, self._with_tools = (finders[source] for source in sources)

    def texts(self, chats: Sequence[Chat], options: TextOptions) -> Iterator[Rendered]:
        """Yields lazily, so the caller knows which row failed."""
        # Chats without tools can share one call, which is faster.
        template, renders = self._plain.template, dict[int, str]()
        shared = [n for n, chat in enumerate(chats) if chat.messages and not chat.tools]
        with suppress(BadRowError):
            adapted = [template.adapted(chats[number].messages) for number in shared]
            renders = dict(
                zip(shared, template.render(adapted, None) if shared else [], strict=True)
            )
        for number, chat in enumerate(chats):
            if chat.messages:
                yield self._text(chat, renders.get(number), options)
            else:
                yield Rendered([""], False, False, False)

    def _text(self, chat: Chat, render: str | None, options: TextOptions) -> Rendered:
        messages, tools, special = chat.messages, chat.tools, self._tokenizer.special_pattern
        data = "\n".join(strings_in([messages, tools]))
        if not data.isascii() and (found := sentinels.ANY.search(data)):
            raise BadRowError(
                f"The chat has the Unicode noncharacter U+{ord(found[0]):X}. Remove it."
            )
        has_special = bool(special.search(data))
        if has_special and options.special_tokens == "text":
            messages, tools = with_strings(
                [messages, tools], lambda text: sentinels.broken(text, special, sentinels.QUOTE)
            )
            render = None
        finder = self._with_tools if tools else self._plain
        if render is None:
            [render] = finder.template.render([finder.template.adapted(messages)], tools)

        trained = _trained_turns(chat, options.train_on)
        if options.train_on == "all":
            # The assistant's untrained turns are found instead, and the two roles are swapped.
            skipped = [m["role"] == "assistant" and m.get("weight") == 0 for m in messages]
            parts = ["", *finder.split(messages, tools, skipped, render)]
        else:
            parts = finder.split(messages, tools, trained, render)
        eos = self._tokenizer.end_token
        needs_end = not finder.boundaries.closes_turns
        parts = _without_extra_end(parts, eos, needs_end)
        if trained[-1] and len(parts) % 2 and len(parts) > 1 and parts[-1].strip() == eos:
            parts[-2:] = [parts[-2] + parts[-1]]  # Phi-3 ends the chat with an EOS of its own
        return Rendered(parts, needs_end, trained[-1], has_special)


def _trained_turns(chat: Chat, train_on: str) -> list[bool]:
    if train_on == "all":
        return [turn["role"] != "assistant" or turn.get("weight") != 0 for turn in chat.messages]
    answers = [n for n, turn in enumerate(chat.messages) if turn["role"] == "assistant"]
    chosen = set(answers[-1:] if train_on == "last" else answers)
    return [
        number in chosen and number >= chat.prompt_turns and turn.get("weight") != 0
        for number, turn in enumerate(chat.messages)
    ]


def _without_extra_end(parts: Parts, eos: str, needs_end: bool) -> Parts:
    """Remove the whitespace and the repeated EOS that follow the end of the last turn."""
    text = "".join(parts)
    length = length_without_end(text, eos)
    if not needs_end:
        length = length + len(eos) if length < len(text) else len(text.rstrip())
    return _shortened(parts, length)


def length_without_end(text: str, eos: str) -> int:
    """Where a final run of EOS tokens starts. Whitespace may follow each of them."""
    length = len(text)
    while (at := text.rfind(eos, max(length - len(eos) - 64, 0), length)) >= 0:
        if text[at + len(eos) : length].strip():
            break
        length = at
    return length


def _shortened(parts: Parts, length: int) -> Parts:
    kept = []
    for part in parts:
        kept.append(part[:length])
        length -= len(kept[-1])
    return kept
