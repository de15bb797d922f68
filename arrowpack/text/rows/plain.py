"""Plain text. Every token is trained."""

from functools import cached_property

from arrowpack.text.rows.base import Completion, Document, Row, RowFormat, Sample, text_of
from arrowpack.util.long_text import LONG, LongText


class PlainText(RowFormat):
    name, column_options = "text", ("text_column",)
    mask, optional = None, ()

    @cached_property
    def required(self) -> tuple[str, ...]:
        return (self.options.text_column or "text",)

    def read(self, row: Row) -> list[Sample]:
        [name] = self.required
        value = row.values[name]
        if isinstance(value, str) and len(value) > LONG:
            value = LongText.of(value)
        if not isinstance(value, LongText):
            return [Completion("", text_of(row, name))]
        row.unread.discard(name)
        return [Document(value)]
