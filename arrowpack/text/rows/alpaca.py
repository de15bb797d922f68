"""Alpaca's rows: an instruction with an optional input, and its output."""

from arrowpack.errors import BadRowError
from arrowpack.text.chat.messages import Message
from arrowpack.text.rows.base import Row, RowFormat, Sample, chat_of, text_of, turns_of


class Alpaca(RowFormat):
    name, needs_template = "alpaca", True
    required = "instruction", "output"

    @property
    def optional(self) -> tuple[str, ...]:
        return "input", "history", *super().optional

    def read(self, row: Row) -> list[Sample]:
        row.take_all(self.required)
        return [chat_of(row, alpaca_prompt(row), turns_of(text_of(row, "output"), "assistant"))]


def alpaca_prompt(row: Row) -> list[Message]:
    earlier, history = [], row.take("history") or []
    for exchange in history if isinstance(history, list) else [history]:
        if not isinstance(exchange, list) or list(map(type, exchange)) != [str, str]:
            raise BadRowError(f"'history' must hold pairs of texts, not {exchange!r:.80}.")
        earlier += turns_of(exchange[0], "user") + turns_of(exchange[1], "assistant")
    parts = filter(None, [text_of(row, "instruction"), text_of(row, "input")])
    return earlier + turns_of("\n\n".join(parts), "user")
