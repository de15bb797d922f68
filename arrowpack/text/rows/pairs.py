"""Preference pairs. A row gives two sequences, the chosen one first."""

import os
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa

from arrowpack.errors import Arg, BadRowError, InvalidValueError
from arrowpack.text.chat.messages import Chat, Message, messages_of, texts_of
from arrowpack.text.rows.alpaca import Alpaca, alpaca_prompt
from arrowpack.text.rows.base import (
    Completion,
    Row,
    RowFormat,
    Sample,
    chat_of,
    text_or_messages,
    turns_of,
)
from arrowpack.text.rows.chats import CHAT_COLUMNS, first_chat
from arrowpack.text.switches import KNOWN, as_flag, is_about_training

_LIKELY_PROMPTS = ("question", "query", "input", "problem", "context")
_OPENAI = "preferred_output", "non_preferred_output"
_LAST_ANSWER = "messages", "rejected_response"
_SIDES = ("chosen", "rejected"), _OPENAI, _LAST_ANSWER, ("messages", "rejected_messages")
"""The columns of the two sides. The last two are those of ms-swift."""


class Pairs(RowFormat):
    name, column_options, required = "pairs", ("prompt_column",), _SIDES[0]
    sequences_per_row, group_by = 2, "pair"

    @property
    def optional(self) -> tuple[str, ...]:
        sides = (name for names in _SIDES for name in names)
        alpaca = "instruction", *Alpaca(self.options).optional
        return *sides, self.prompt_column, *CHAT_COLUMNS, *alpaca

    @cached_property
    def prompt_column(self) -> str:
        return self.options.prompt_column or "prompt"

    def fits(self, present: Collection[str]) -> bool:
        return any(chosen in present and rejected in present for chosen, rejected in _SIDES)

    def check_columns(self, present: Sequence[str]) -> None:
        """Both sides may start with the prompt. But one in another column must not be lost."""
        if {self.prompt_column, "instruction", *CHAT_COLUMNS, *_OPENAI} & set(present):
            return
        for name in _LIKELY_PROMPTS:
            if name in present:
                raise InvalidValueError(
                    f"The pairs have no column 'prompt'. If {name!r} holds the prompt, pass ",
                    Arg("prompt_column", name),
                    ". Otherwise leave that column out, with ",
                    Arg("columns", [column for column in present if column in self.columns]),
                    ".",
                )

    def added_columns(self, first_row: int, rows: int) -> dict[str, pa.Array]:
        row, side = np.divmod(np.arange(2 * rows, dtype=np.int64), 2)
        return {"pair": pa.array(first_row + row), "chosen": pa.array(side == 0)}

    def holds(self, row: Row) -> bool:
        return _side_columns(row) is not None

    def read(self, row: Row) -> list[Sample]:
        names = _side_columns(row) or self.required
        sides = [_unwrapped(row, value) for value in row.take_all(names)]
        if names == _LAST_ANSWER:
            chat = messages_of(sides[0])
            sides = [chat, _up_to_last_question(chat) + turns_of(sides[1], "assistant")]
        prompt = _unwrapped(row, row.take("input" if names == _OPENAI else self.prompt_column))
        if prompt is None and row.values.get("instruction") is not None:
            prompt = alpaca_prompt(row)
        if prompt is None and names == self.required:
            prompt = _chat_as_prompt(row, sides[0])
        if all(isinstance(text, str) for text in (*sides, prompt or "")):
            return _completions(prompt if isinstance(prompt, str) else None, sides)
        chosen, rejected = _chats(row, prompt, [turns_of(side, "assistant") for side in sides])
        return [chosen._replace(side="chosen"), rejected._replace(side="rejected")]


def _side_columns(row: Row) -> tuple[str, str] | None:
    for chosen, rejected in _SIDES:
        if row.values.get(chosen) is not None and row.values.get(rejected) is not None:
            return chosen, rejected
    return None


def _unwrapped(row: Row, value: Any) -> Any:
    """A prompt or a side may be an object with `messages`, and then with `tools` too."""
    if not (isinstance(value, dict) and "messages" in value):
        return text_or_messages(value)
    for key in filter(is_about_training, value):
        if as_flag(value[key]) is KNOWN.get(key, False):
            raise BadRowError(
                f"One side of the pair has {key!r}: {value[key]!r}, but a pair is trained whole. "
                "Remove the key or the row."
            )
    if value.get("tools") and not row.values.get("tools"):
        row.values = {**row.values, "tools": value["tools"]}
    return value["messages"]


def _up_to_last_question(chat: list[Message]) -> list[Message]:
    questions = [number for number, turn in enumerate(chat) if turn["role"] == "user"]
    return chat[: max(questions, default=-1) + 1]


def _completions(prompt: str | None, sides: list[str]) -> list[Sample]:
    if prompt is None:
        prompt = _shared_words(*sides)
    if all(side.startswith(prompt) for side in sides):
        sides = [side[len(prompt) :] for side in sides]
    return [Completion(prompt, side) for side in sides]


def _chats(row: Row, prompt: Any, sides: list[list[Message]]) -> list[Chat]:
    if not all(sides):
        raise BadRowError("One side of the pair has no messages. Fill or remove the row.")
    if prompt and not all(_holds(side, prompt) for side in sides):
        return [chat_of(row, turns_of(prompt, "user"), side) for side in sides]
    # Each side is a whole chat, so what they share is the prompt.
    turns = zip(*(side[:-1] for side in sides), strict=False)
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], turns)))
    return [chat_of(row, side[:shared], side[shared:]) for side in sides]


def _chat_as_prompt(row: Row, side: Any) -> list[Message] | None:
    unread = row.unread & {*CHAT_COLUMNS}
    chat = first_chat(row, CHAT_COLUMNS)
    if not chat or chat[-1]["role"] != "assistant":
        return chat or None
    if chat[-1:] == turns_of(side, "assistant"):
        return chat[:-1]
    row.unread |= unread  # it is a second sample, unless it repeats a side
    return None


def _holds(side: list[Message], prompt: Any) -> bool:
    """Whether one side of a pair already has the prompt's turns, perhaps after a system turn."""
    if isinstance(prompt, str):
        return side[0]["role"] != "assistant" and any(
            prompt.strip() in "".join(texts_of(turn)) for turn in side[:-1]
        )
    turns = messages_of(prompt)
    start = int(side[0]["role"] == "system" != turns[0]["role"])
    return side[start : start + len(turns)] == turns


def _shared_words(chosen: str, rejected: str) -> str:
    """The start that both texts share. It ends before a word in which they differ."""
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
    if not any(side[len(shared) : len(shared) + 1].strip() for side in (chosen, rejected)):
        return shared
    return shared[: max(shared.rfind(" "), shared.rfind("\n") + 1)] if " " in shared else shared
