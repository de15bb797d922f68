"""A prompt and its completion, as text or as messages."""

from collections.abc import Sequence
from functools import cached_property

from arrowpack.core.columns.schema import require_column
from arrowpack.text.rows.base import (
    Completion,
    Row,
    RowFormat,
    Sample,
    chat_of,
    text_or_messages,
    turns_of,
)


class Completions(RowFormat):
    name, column_options = "completion", ("prompt_column", "completion_column")

    @cached_property
    def required(self) -> tuple[str, ...]:
        options = self.options
        return options.prompt_column or "prompt", options.completion_column or "completion"

    @cached_property
    def prompt_column(self) -> str:
        return self.required[0]

    def check_columns(self, present: Sequence[str]) -> None:
        for name, option in zip(self.required, self.column_options, strict=True):
            require_column(present, name, option)

    def read(self, row: Row) -> list[Sample]:
        prompt, completion = map(text_or_messages, row.take_all(self.required))
        if isinstance(prompt, str) and isinstance(completion, str):
            return [Completion(prompt, completion)]
        return [chat_of(row, turns_of(prompt, "user"), turns_of(completion, "assistant"))]
