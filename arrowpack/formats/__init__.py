"""File formats, one module each. To add one, subclass `Format` and list it in `FORMATS`."""

from arrowpack.formats.base import Format
from arrowpack.formats.ipc import Ipc
from arrowpack.formats.json import JsonLines
from arrowpack.formats.parquet import Parquet

FORMATS = (Parquet(), Ipc(), JsonLines())


def format_of(path: str) -> Format | None:
    return next((one for one in FORMATS if path.lower().endswith(one.suffixes)), None)
