"""What a row format must provide, and the samples that it makes of a row."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from arrowpack.errors import BadRowError
from arrowpack.text.chat.messages import Chat, Message, messages_of, tools_of
from arrowpack.text.options import TextOptions
from arrowpack.util.long_text import LongText

_TOOLS, _SYSTEM = ("tools", "functions"), ("system", "system_prompt")
_NOTHING: tuple[object, ...] = (None, "", [], {})
_STARTS_LIST = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")
_ROLE = re.compile(
    r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']""", re.IGNORECASE
)


class Completion(NamedTuple):
    prompt: str
    completion: str


class Document(NamedTuple):
    """Plain text that is tokenised in sections."""

    text: LongText


Record = Mapping[str, Any]
Sample = Completion | Chat | Document
"""What one sequence is tokenised from."""


class Row:
    """The values of one row, and the columns that hold something and have not been read yet."""

    __slots__ = ("unread", "values")

    def __init__(self, values: Record) -> None:
        self.values = values
        self.unread = {name for name, value in values.items() if value not in _NOTHING}

    def take(self, *names: str) -> Any:
        """The value of the first of these columns that has one."""
        value = None
        for name in names:
            if (value := self.values.get(name)) or name in self.unread:
                self.unread.discard(name)
                break
        return str(value) if isinstance(value, LongText) else value

    def take_all(self, names: Sequence[str]) -> list[Any]:
        values = []
        for name in names:
            if (value := self.values.get(name)) is None:
                raise BadRowError(f"Column {name!r} is null. Fill or remove the row.")
            values.append(str(value) if isinstance(value, LongText) else value)
        self.unread.difference_update(names)
        return values


@dataclass(frozen=True)
class RowFormat(ABC):
    name: ClassVar[str]
    """Manifests store it, so it must never change."""
    column_options: ClassVar[tuple[str, ...]] = ()
    """The options that can give its columns other names."""
    mask: ClassVar[str | None] = "completion_mask"
    """The name of the loss mask in the output."""
    needs_template: ClassVar[bool] = False
    sequences_per_row: ClassVar[int] = 1
    group_by: ClassVar[str | None] = None
    """The added column that keeps the sequences of a row in one pack."""

    options: TextOptions

    @property
    @abstractmethod
    def required(self) -> tuple[str, ...]: ...

    @property
    def optional(self) -> tuple[str, ...]:
        return *_TOOLS, *_SYSTEM

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.required + self.optional))

    @cached_property
    def prompt_column(self) -> str | None:
        """The column that holds only the prompt, if this format has one."""
        return None

    def fits(self, present: Collection[str]) -> bool:
        """Whether a row with these columns can have this format."""
        return all(name in present for name in self.required)

    def check_columns(self, present: Sequence[str]) -> None:  # noqa: B027
        """Raise if this format was detected, but would read the rows wrongly."""

    def added_columns(self, first_row: int, rows: int) -> dict[str, pa.Array]:
        """The output's columns beside the tokens and the mask."""
        return {}

    def holds(self, row: Row) -> bool:
        """Whether the row has a sample of this format, which is still unread."""
        names = self.required
        return not row.unread.isdisjoint(names) and None not in map(row.values.get, names)

    @abstractmethod
    def read(self, row: Row) -> list[Sample]:
        """One sample for each sequence of a row."""


def text_of(row: Row, *names: str) -> str:
    """A null or missing value is empty."""
    value = row.take(*names)
    if not isinstance(value, str | None):
        raise BadRowError(f"Column {names[0]!r} must hold text, not {value!r:.80}.")
    return value or ""


def text_or_messages(value: Any) -> Any:
    """Parse a text that is a list of messages. A spreadsheet has no other way to hold one."""
    is_chat = isinstance(value, str) and _STARTS_LIST.match(value) and _ROLE.search(value)
    return messages_of(value) if is_chat else value


def turns_of(value: Any, role: str) -> list[Message]:
    """From messages, or from a text, which is one turn with this role."""
    return [{"role": role, "content": value}] if isinstance(value, str) else messages_of(value)


def chat_of(row: Row, prompt: list[Message], rest: list[Message]) -> Chat:
    """A chat of these turns, with the row's system prompt and tools."""
    if prompt and rest and prompt[-1]["role"] == "user" and rest[0]["role"] in ("system", "user"):
        raise BadRowError(
            f"Its prompt ends with a user turn, and a {rest[0]['role']} turn follows in the place "
            "of the answer. If that repeats the prompt, remove one of the two."
        )
    messages = prompt + rest
    if messages and messages[0]["role"] != "system" and (system := text_of(row, *_SYSTEM)):
        messages = turns_of(system, "system") + messages
    return Chat(messages, tools_of(row.take(*_TOOLS)), len(messages) - len(rest))
