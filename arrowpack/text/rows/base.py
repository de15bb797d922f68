"""What a row format must provide, and the samples that it makes of a row."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from arrowpack.errors import BadRowError
from arrowpack.text.chat.messages import Chat, Message, messages_of, tools_of
from arrowpack.text.options import TextOptions


class Completion(NamedTuple):
    prompt: str
    completion: str


Row = Mapping[str, Any]
Sample = Completion | Chat
"""What one sequence is tokenised from."""


@dataclass(frozen=True)
class RowFormat(ABC):
    name: ClassVar[str]
    """Manifests store it, so it must never change."""
    column_options: ClassVar[tuple[str, ...]] = ()
    """The options that can give its columns other names."""
    mask: ClassVar[str | None] = "completion_mask"
    """The name of the loss mask in the output."""
    sequences_per_row: ClassVar[int] = 1
    group_by: ClassVar[str | None] = None
    """The added column that keeps the sequences of a row in one pack."""
    overflow: ClassVar[str | None] = None
    """What `prepare` does by default with a sequence that is too long."""

    options: TextOptions
    hidden: tuple[str, ...] = ()
    """Columns that the user left out."""

    @property
    @abstractmethod
    def required(self) -> tuple[str, ...]: ...

    @property
    def optional(self) -> tuple[str, ...]:
        return "tools", "system"

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.required + self.optional))

    def fits(self, present: Collection[str]) -> bool:
        """Whether a row with these columns can have this format."""
        return all(name in present for name in self.required)

    def check_columns(self, present: Sequence[str]) -> None:  # noqa: B027
        """Raise if this format was detected, but would read the rows wrongly."""

    def added_columns(self, first_row: int, rows: int) -> dict[str, pa.Array]:
        """The output's columns beside the tokens and the mask."""
        return {}

    def samples(self, row: Row) -> list[Sample]:
        if self.hidden:
            row = {name: row[name] for name in row if name not in self.hidden}
        if not self.fits(row):
            missing = next(name for name in self.required if name not in row)
            raise BadRowError(
                f"It has no column {missing!r}. All rows need the columns of the first: fix the "
                "row, or prepare each row format in a job of its own."
            )
        return self.read(row)

    @abstractmethod
    def read(self, row: Row) -> list[Sample]:
        """One sample for each sequence of a row that fits."""

    def required_values(self, row: Row) -> list[Any]:
        for name in self.required:
            if row[name] is None:
                raise BadRowError(f"Column {name!r} is null. Fill or remove the row.")
        return [row[name] for name in self.required]


def text_of(row: Row, name: str) -> str:
    """A null or missing value is empty."""
    value = row.get(name)
    if not isinstance(value, str | None):
        raise BadRowError(f"Column {name!r} must hold text, not {value!r:.80}.")
    return value or ""


def turns_of(value: Any, role: str) -> list[Message]:
    """From messages, or from a text, which is one turn with this role."""
    return [{"role": role, "content": value}] if isinstance(value, str) else messages_of(value)


def chat_of(row: Row, prompt: list[Message], rest: list[Message]) -> Chat:
    """A chat of these turns, with the row's system prompt and tools."""
    messages = prompt + rest
    if messages and messages[0]["role"] != "system" and (system := text_of(row, "system")):
        messages = turns_of(system, "system") + messages
    return Chat(messages, tools_of(row.get("tools")), len(messages) - len(rest))
