"""Row formats, one module each. To add one, subclass `RowFormat` and list it here."""

from collections.abc import Sequence

from arrowpack.columns.schema import require_column
from arrowpack.errors import Arg, InvalidValueError, NewerFormatError
from arrowpack.text.options import TextOptions
from arrowpack.text.rows.alpaca import Alpaca
from arrowpack.text.rows.base import RowFormat
from arrowpack.text.rows.chats import Chats
from arrowpack.text.rows.completions import Completions
from arrowpack.text.rows.pairs import Pairs
from arrowpack.text.rows.plain import PlainText

FORMATS: tuple[type[RowFormat], ...] = (Pairs, Chats, Completions, Alpaca, PlainText)
"""In the order in which they are tried."""


def detect_format(present: Sequence[str], options: TextOptions) -> RowFormat:
    """The first format that takes the columns named in `options`, and that the rows have."""
    named = options.named_columns()
    for option, name in named.items():
        require_column(present, name, option)
    allowed = [one(options) for one in FORMATS if named.keys() <= set(one.column_options)]
    if not allowed:
        raise InvalidValueError(
            "Name the columns of one row format: messages, prompt and completion, or text."
        )
    found = next((one for one in allowed if one.fits(present)), allowed[-1] if named else None)
    if found is None:
        raise InvalidValueError(
            f"The rows have the columns {list(present)}. Say which hold the text, with ",
            *(Arg("text_column"), ", ", Arg("prompt_column"), " and ", Arg("completion_column")),
            *(", or ", Arg("messages_column"), "."),
        )
    found.check_columns(present)
    return found


def stored_format(name: str, options: TextOptions) -> RowFormat:
    """The format that a manifest names."""
    for one in FORMATS:
        if one.name == name:
            return one(options)
    raise NewerFormatError(f"The job used the row format {name!r}. To read it, upgrade arrowpack.")
