"""Row formats, one module each. To add one, subclass `RowFormat` and list it here."""

from arrowpack.text.rows.alpaca import Alpaca
from arrowpack.text.rows.base import RowFormat
from arrowpack.text.rows.chats import Chats
from arrowpack.text.rows.completions import Completions
from arrowpack.text.rows.pairs import Pairs
from arrowpack.text.rows.plain import PlainText

FORMATS: tuple[type[RowFormat], ...] = (Pairs, Chats, Completions, Alpaca, PlainText)
"""In the order in which they are tried."""
