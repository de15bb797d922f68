"""Plain text. Every token is trained."""

from arrowpack.text.rows.base import Completion, Row, RowFormat, Sample, text_of


class PlainText(RowFormat):
    name, column_options = "text", ("text_column",)
    mask, overflow, optional = None, "split", ()

    @property
    def required(self) -> tuple[str, ...]:
        return (self.options.text_column or "text",)

    def read(self, row: Row) -> list[Sample]:
        return [Completion("", text_of(row, self.required[0]))]
