"""Preference pairs. A row gives two sequences, the chosen one first."""

import os
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa

from arrowpack.errors import Arg, BadRowError, InvalidValueError
from arrowpack.text.chat.messages import Message, messages_of, texts_of
from arrowpack.text.rows.alpaca import Alpaca, alpaca_prompt
from arrowpack.text.rows.base import Completion, Row, RowFormat, Sample, chat_of, turns_of
from arrowpack.text.rows.chats import CHAT_COLUMNS, first_chat

_LIKELY_PROMPTS = ("question", "query", "input", "problem", "context")


class Pairs(RowFormat):
    name, column_options, required = "pairs", ("prompt_column",), ("chosen", "rejected")
    sequences_per_row, group_by = 2, "pair"

    @property
    def optional(self) -> tuple[str, ...]:
        return self._prompt_column, *CHAT_COLUMNS, "instruction", *Alpaca(self.options).optional

    @property
    def _prompt_column(self) -> str:
        return self.options.prompt_column or "prompt"

    def check_columns(self, present: Sequence[str]) -> None:
        """Both sides may start with the prompt. But one in another column must not be lost."""
        has_prompt = {self._prompt_column, "instruction", *CHAT_COLUMNS} & set(present)
        for name in () if has_prompt else _LIKELY_PROMPTS:
            if name in present:
                raise InvalidValueError(
                    f"The pairs have no column 'prompt'. If {name!r} holds the prompt, pass ",
                    Arg("prompt_column", name),
                    ". Otherwise leave that column out.",
                )

    def added_columns(self, first_row: int, rows: int) -> dict[str, pa.Array]:
        row, side = np.divmod(np.arange(2 * rows, dtype=np.int64), 2)
        return {"pair": pa.array(first_row + row), "chosen": pa.array(side == 0)}

    def holds(self, row: Row) -> bool:
        return not row.unread.isdisjoint(self.required) or None not in map(
            row.values.get, self.required
        )

    def read(self, row: Row) -> list[Sample]:
        sides = self.required_values(row)
        prompt: Any = row.take(self._prompt_column)
        if prompt is None and row.values.get("instruction") is not None:
            prompt = alpaca_prompt(row)
        if prompt is None:
            prompt = _chat_as_prompt(row, sides[0])
        if all(isinstance(one, str) for one in (*sides, prompt or "")):
            prompt = prompt if isinstance(prompt, str) else None
            if prompt is None:
                prompt = _shared_words(*sides)
            if all(side.startswith(prompt) for side in sides):
                sides = [side[len(prompt) :] for side in sides]
            return [Completion(prompt, side) for side in sides]

        chats = [turns_of(side, "assistant") for side in sides]
        if not all(chats):
            raise BadRowError("One side of the pair has no messages. Fill or remove the row.")
        if prompt and not all(_holds(chat, prompt) for chat in chats):
            return [chat_of(row, turns_of(prompt, "user"), chat) for chat in chats]
        # Each side is a whole chat, so what they share is the prompt.
        turns = zip(*(chat[:-1] for chat in chats), strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], turns)))
        return [chat_of(row, chat[:shared], chat[shared:]) for chat in chats]


def _chat_as_prompt(row: Row, side: Any) -> list[Message] | None:
    unread = row.unread & {*CHAT_COLUMNS}
    chat = first_chat(row, CHAT_COLUMNS)
    if chat and chat[-1]["role"] == "assistant":
        row.unread |= unread  # it is a sample too, which the user must be told
        if any(turn["role"] == "user" for turn in turns_of(side, "assistant")[:1]):
            return None
    return chat or None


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
