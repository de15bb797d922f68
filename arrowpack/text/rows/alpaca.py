"""Alpaca's rows: an instruction with an optional input, and its output."""

from arrowpack.errors import BadRowError
from arrowpack.text.chat.messages import Message
from arrowpack.text.rows.base import Row, RowFormat, Sample, chat_of, text_of, turns_of


class Alpaca(RowFormat):
    name = "alpaca"
    required, optional = ("instruction", "output"), ("input", "history", "tools", "system")

    def read(self, row: Row) -> list[Sample]:
        self.required_values(row)
        return [chat_of(row, alpaca_prompt(row), turns_of(text_of(row, "output"), "assistant"))]


def alpaca_prompt(row: Row) -> list[Message]:
    earlier = []
    for exchange in row.get("history") or ():
        if not isinstance(exchange, list) or list(map(type, exchange)) != [str, str]:
            raise BadRowError(f"'history' must hold pairs of texts, not {exchange!r:.80}.")
        earlier += turns_of(exchange[0], "user") + turns_of(exchange[1], "assistant")
    parts = filter(None, [text_of(row, "instruction"), text_of(row, "input")])
    return earlier + turns_of("\n\n".join(parts), "user")
