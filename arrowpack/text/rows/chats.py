"""A list of messages. A null is an empty sequence."""

from collections.abc import Collection, Sequence

from arrowpack.text.chat.messages import Message, messages_of
from arrowpack.text.rows.base import Row, RowFormat, Sample, chat_of

CHAT_COLUMNS = ("messages", "conversations")


class Chats(RowFormat):
    name, column_options, mask = "chat", ("messages_column",), "assistant_masks"

    @property
    def required(self) -> tuple[str, ...]:
        return (self.options.messages_column,) if self.options.messages_column else CHAT_COLUMNS

    def fits(self, present: Collection[str]) -> bool:
        return any(name in present for name in self.required)

    def read(self, row: Row) -> list[Sample]:
        return [chat_of(row, [], first_chat(row, self.required))]


def first_chat(row: Row, names: Sequence[str]) -> list[Message]:
    return next((messages_of(row[name]) for name in names if row.get(name)), [])
