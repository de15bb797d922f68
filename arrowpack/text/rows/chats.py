"""A list of messages. If it ends without an answer, a `completion` column may hold that."""

from collections.abc import Collection, Sequence
from functools import cached_property

from arrowpack.text.chat.messages import Message, messages_of
from arrowpack.text.rows.base import Row, RowFormat, Sample, chat_of, turns_of

CHAT_COLUMNS = ("messages", "conversations")


class Chats(RowFormat):
    name, column_options, mask = "chat", ("messages_column",), "assistant_masks"
    needs_template = True

    @cached_property
    def required(self) -> tuple[str, ...]:
        return (self.options.messages_column,) if self.options.messages_column else CHAT_COLUMNS

    def fits(self, present: Collection[str]) -> bool:
        return any(name in present for name in self.required)

    def holds(self, row: Row) -> bool:
        return not row.unread.isdisjoint(self.required)

    def read(self, row: Row) -> list[Sample]:
        messages = first_chat(row, self.required)
        is_open = messages and messages[-1]["role"] != "assistant"
        if is_open and "completion" in row.unread and "prompt" not in row.unread:
            return [chat_of(row, messages, turns_of(row.take("completion"), "assistant"))]
        return [chat_of(row, [], messages)]


def first_chat(row: Row, names: Sequence[str]) -> list[Message]:
    given = row.take(*names)
    return messages_of(given) if given not in (None, "") else []
