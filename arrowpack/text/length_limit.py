"""Refusing a row that is far too long for a pack, after tokenising only its start."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from arrowpack.errors import Arg, BadRowError
from arrowpack.text.chat.messages import Chat, strings_in, texts_of
from arrowpack.text.chat.renderer import trained_turns
from arrowpack.text.options import TextOptions
from arrowpack.text.rows.base import Completion, Sample

SHORT = 1 << 19
"""A row of up to this many characters is tokenised whole, so that its error has its length."""
_CHARACTERS_PER_TOKEN = 16  # a row with fewer for each token of a pack may well fit
_SECTION = 1 << 16
_MARGIN = 2  # texts have slightly other tokens alone than in their sequence


def too_long(tokens: str, limit: int) -> tuple[str | Arg, ...]:
    return (
        f"It has {tokens} tokens, but a pack holds {limit:,}. ",
        *("Raise ", Arg("seq_length"), ". Or pass ", Arg("overflow", "drop")),
        *(" to leave out such rows, or ", Arg("overflow", "truncate"), " to cut them."),
    )


@dataclass(frozen=True)
class LengthLimit:
    tokens: int
    """The most that a pack holds of one sequence."""
    count: Callable[[str], int]
    """The tokens of a text."""

    def check_samples(self, samples: Sequence[Sample], options: TextOptions) -> None:
        """Before a chat is rendered, which takes several copies of it."""
        for sample in samples:
            if isinstance(sample, Completion):
                if len(sample.prompt) + len(sample.completion) > SHORT:
                    self.check_texts(sample)
            elif isinstance(sample, Chat) and _characters_of(sample) > SHORT:
                self.check_texts(list(_surely_rendered(sample, trained_turns(sample, options))))

    def check_texts(self, texts: Sequence[str]) -> None:
        """Raise if no sequence that has all these texts can fit."""
        size = sum(map(len, texts))
        if size <= SHORT or size <= _CHARACTERS_PER_TOKEN * self.tokens:
            return
        tokens = characters = 0
        for section in _sections(texts):
            tokens += self.count(section)
            characters += len(section)
            if tokens > _MARGIN * self.tokens:
                estimate = max(int(float(f"{tokens * size / characters:.2g}")), tokens)
                raise BadRowError(*too_long(f"about {estimate:,}", self.tokens))

    def check_count(self, tokens: int) -> None:
        """For the tokens that a sequence has so far."""
        if tokens > self.tokens:
            raise BadRowError(*too_long(f"at least {tokens:,}", self.tokens))


def _characters_of(chat: Chat) -> int:
    characters = 0
    for turn in chat.messages:
        content = turn.get("content")
        characters += len(content) if isinstance(content, str) else sum(map(len, texts_of(turn)))
    return characters


def _surely_rendered(chat: Chat, trained: list[bool]) -> Iterator[str]:
    """Texts that the sequence of the last trained turn has, under any template that keeps the row.

    Of an earlier answer, a template may strip what precedes a tag, and the text beside a call.
    """
    last = max((number for number, is_trained in enumerate(trained) if is_trained), default=-1)
    for number, turn in enumerate(chat.messages[: last + 1]):
        calls = turn.get("tool_calls", ())
        yield from strings_in([call["function"]["arguments"] for call in calls])
        for text in texts_of(turn):
            if turn["role"] != "assistant" or number == last:
                yield text.strip()
            elif not calls:
                yield text[max(text.rfind(">"), text.rfind("]")) + 1 :].strip()


def _sections(texts: Iterable[str]) -> Iterator[str]:
    """The texts, with a line for each, in sections of about `_SECTION` characters."""
    held: list[str] = []
    size = 0
    for text in texts:
        for start in range(0, len(text), _SECTION):
            held.append(text[start : start + _SECTION])
            size += len(held[-1])
            if size >= _SECTION:
                yield "\n".join(held)
                held, size = [], 0
    if held:
        yield "\n".join(held)
