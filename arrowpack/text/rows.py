"""Row formats: which columns hold the text, and what one row gives to tokenise."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from arrowpack.columns.schema import require_column
from arrowpack.errors import Arg, InvalidValueError
from arrowpack.text.messages import BadRowError, Message, messages_of, texts_of, tools_of
from arrowpack.text.options import TextOptions

Name = Literal["text", "chat", "completion", "alpaca", "pairs"]

_CHAT_COLUMNS = ("messages", "conversations")
_ALPACA_COLUMNS = ("instruction", "input", "history")
_LIKELY_PROMPTS = ("question", "query", "input", "problem", "context")


class Completion(NamedTuple):
    prompt: str
    completion: str


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    prompt_turns: int = 0
    """How many of the messages are a prompt, whose assistant turns aren't trained."""


Sample = Completion | Chat


@dataclass(frozen=True)
class RowFormat:
    name: Name
    required: tuple[str, ...]
    """Columns that every row needs. Of a chat's, it needs only one."""
    optional: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()

    @classmethod
    def detect(cls, present: Sequence[str], options: TextOptions) -> RowFormat:
        """The format whose columns the options name, or else the first that the rows have."""
        named = {
            key: name for key, name in vars(options).items() if key.endswith("_column") and name
        }
        for key, name in named.items():
            require_column(present, name, key)
        text, messages = named.get("text_column"), named.get("messages_column")
        if (text or messages) and len(named) > 1:
            raise InvalidValueError(
                "Name the columns of one row format: messages, prompt and completion, or text."
            )
        prompt = named.get("prompt_column", "prompt")
        completion = named.get("completion_column", "completion")
        around = "tools", "system"
        if text:
            return cls("text", (text,))
        if messages:
            return cls("chat", (messages,), around)
        if {"chosen", "rejected"} <= set(present) and "completion_column" not in named:
            _require_prompt(present, prompt)
            sources = prompt, *_CHAT_COLUMNS, *_ALPACA_COLUMNS, *around
            return cls("pairs", ("chosen", "rejected"), sources)
        if not named and set(_CHAT_COLUMNS) & set(present):
            return cls("chat", _CHAT_COLUMNS, around)
        if named or {prompt, completion} <= set(present):
            require_column(present, prompt, "prompt_column")
            require_column(present, completion, "completion_column")
            return cls("completion", (prompt, completion), around)
        if {"instruction", "output"} <= set(present):
            return cls("alpaca", ("instruction", "output"), ("input", "history", *around))
        if "text" in present:
            return cls("text", ("text",))
        raise InvalidValueError(
            f"The rows have the columns {list(present)}. Say which hold the text, with ",
            *(Arg("text_column"), ", ", Arg("prompt_column"), " and ", Arg("completion_column")),
            *(", or ", Arg("messages_column"), "."),
        )

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.required + self.optional))

    def only(self, names: Collection[str]) -> RowFormat:
        """Without the columns that it could read, but that aren't among `names`."""
        return replace(self, hidden=tuple(name for name in self.columns if name not in names))

    @property
    def mask(self) -> str | None:
        """The name of the loss mask in the output."""
        return {"text": None, "chat": "assistant_masks"}.get(self.name, "completion_mask")

    @property
    def sequences_per_row(self) -> int:
        return 2 if self.name == "pairs" else 1

    def _check_columns(self, present: Collection[str]) -> None:
        missing = [name for name in self.required if name not in present]
        if missing and (self.name != "chat" or len(missing) == len(self.required)):
            raise BadRowError(
                f"It has no column {missing[0]!r}. All rows need the columns of the first: fix "
                "the row, or prepare each row format in a job of its own."
            )

    def samples(self, row: Mapping[str, Any]) -> list[Sample]:
        """One for each sequence of the row. A null text or chat is an empty sequence."""
        if self.hidden:
            row = {name: row[name] for name in row if name not in self.hidden}
        self._check_columns(row)
        if self.name == "text":
            return [Completion("", _text(row, self.required[0]))]
        if self.name == "chat":
            return [_chat(row, [], _first_chat(row, self.required))]
        for name in self.required:
            if row[name] is None:
                raise BadRowError(f"Column {name!r} is null. Fill or remove the row.")
        if self.name == "pairs":
            return _pair(row, row.get(self.optional[0]))
        if self.name == "alpaca":
            return [_chat(row, _alpaca_prompt(row), _turns(_text(row, "output"), "assistant"))]
        prompt, completion = (row[name] for name in self.required)
        if isinstance(prompt, str) and isinstance(completion, str):
            return [Completion(prompt, completion)]
        return [_chat(row, _turns(prompt, "user"), _turns(completion, "assistant"))]


def _require_prompt(present: Sequence[str], prompt: str) -> None:
    """Pairs may hold their prompt. But one in a column of another name must not be lost."""
    if not {prompt, "instruction", *_CHAT_COLUMNS} & set(present):
        for name in _LIKELY_PROMPTS:
            if name in present:
                raise InvalidValueError(
                    f"The pairs have no column 'prompt'. If {name!r} holds the prompt, pass ",
                    Arg("prompt_column", name),
                    ". Otherwise leave that column out.",
                )


def _text(row: Mapping[str, Any], name: str) -> str:
    value = row.get(name)
    if not isinstance(value, str | None):
        raise BadRowError(f"Column {name!r} must hold text, not {value!r:.80}.")
    return value or ""


def _turns(value: Any, role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else messages_of(value)


def _first_chat(row: Mapping[str, Any], names: Sequence[str]) -> list[Message]:
    return next((messages_of(row[name]) for name in names if row.get(name)), [])


def _chat(row: Mapping[str, Any], prompt: list[Message], rest: list[Message]) -> Chat:
    messages = prompt + rest
    if messages and messages[0]["role"] != "system" and (system := _text(row, "system")):
        messages = _turns(system, "system") + messages
    return Chat(messages, tools_of(row.get("tools")), len(messages) - len(rest))


def _alpaca_prompt(row: Mapping[str, Any]) -> list[Message]:
    earlier = []
    for exchange in row.get("history") or ():
        if not isinstance(exchange, list) or list(map(type, exchange)) != [str, str]:
            raise BadRowError(f"'history' must hold pairs of texts, not {exchange!r:.80}.")
        earlier += _turns(exchange[0], "user") + _turns(exchange[1], "assistant")
    parts = filter(None, [_text(row, "instruction"), _text(row, "input")])
    return earlier + _turns("\n\n".join(parts), "user")


def _pair(row: Mapping[str, Any], prompt: Any) -> list[Sample]:
    sides = row["chosen"], row["rejected"]
    if prompt is None and row.get("instruction") is not None:
        prompt = _alpaca_prompt(row)
    if prompt is None:
        prompt = _first_chat(row, _CHAT_COLUMNS) or None
    if all(isinstance(one, str) for one in (*sides, prompt or "")):
        if prompt is None:
            prompt = _shared_words(*sides)
            sides = sides[0][len(prompt) :], sides[1][len(prompt) :]
        return [Completion(prompt, side) for side in sides]

    chosen, rejected = (_turns(side, "assistant") for side in sides)
    if not chosen or not rejected:
        raise BadRowError("One side of the pair has no messages. Fill or remove the row.")
    if prompt and not all(_holds(side, prompt) for side in (chosen, rejected)):
        return [_chat(row, _turns(prompt, "user"), side) for side in (chosen, rejected)]
    # Each side is a whole chat, so what they share is the prompt.
    same = takewhile(lambda pair: pair[0] == pair[1], zip(chosen[:-1], rejected[:-1], strict=False))
    shared = len(list(same))
    return [_chat(row, side[:shared], side[shared:]) for side in (chosen, rejected)]


def _holds(side: list[Message], prompt: Any) -> bool:
    """Whether one side of a pair already has the prompt's turns."""
    if isinstance(prompt, str):
        return side[0]["role"] != "assistant" and any(
            prompt.strip() in "".join(texts_of(turn)) for turn in side[:-1]
        )
    turns = messages_of(prompt)
    return side[: len(turns)] == turns


def _shared_words(chosen: str, rejected: str) -> str:
    """The start that both texts share. It ends before a word in which they differ."""
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
    if not any(side[len(shared) : len(shared) + 1].strip() for side in (chosen, rejected)):
        return shared
    return shared[: max(shared.rfind(" "), shared.rfind("\n") + 1)] if " " in shared else shared
