"""The flags that commands share, and how options are spelt on the command line."""

import json
import re
from typing import Annotated, Any

from typer import Argument, Option

from arrowpack.errors import InvalidValueError
from arrowpack.options import Keywords

PLANNING, COLUMNS, JOB = "Planning", "Columns", "Job"

Sources = Annotated[
    list[str],
    Argument(metavar="SOURCE", help="Files, folders, globs or URIs.", show_default=False),
]
Destination = Annotated[
    str,
    Argument(
        metavar="DESTINATION",
        help="One file if it ends in .parquet, else a folder of parts.",
        show_default=False,
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print only the result, as JSON.")]
Column = Annotated[
    str | None,
    Option(help="The column of tokens.", show_default="input_ids", rich_help_panel=COLUMNS),
]
MaxSequences = Annotated[
    int | None, Option(help="Most pieces in a pack.", rich_help_panel=PLANNING)
]
GroupBy = Annotated[
    str | None,
    Option(
        help="Keep adjacent rows that are equal in this column together.", rich_help_panel=PLANNING
    ),
]
Align = Annotated[int, Option(help="Pad each piece to a multiple.", rich_help_panel=PLANNING)]
Workers = Annotated[
    int | None,
    Option(help="Shards at a time.", show_default="the cores, up to 8", rich_help_panel=JOB),
]


def names(given: list[str] | None) -> list[str]:
    """Column names, from a flag that may be repeated or hold commas."""
    return [name for item in given or () for name in item.split(",")]


def assignments(given: list[str] | None) -> dict[str, Any]:
    """From `NAME=VALUE`, repeated or with commas between. A value is JSON, or else text."""
    values = {}
    for item in (one for some in given or () for one in re.split(r",(?=[^,=\]]+=)", some)):
        name, equals, text = item.partition("=")
        if not equals:
            raise InvalidValueError(f"--pad-values takes COLUMN=VALUE, as in input_ids={item}.")
        try:
            values[name] = json.loads(text)
        except ValueError:
            values[name] = text
    return values


_NAMES = ["seq_length", "strategy", "columns", "overwrite", "window", *Keywords.__annotations__]
_KEYWORD = re.compile(rf"(?<![\w/'])({'|'.join(_NAMES)})=(?:\['([^']*)'\]|'([^']*)'|(\d+)|True)?")


def in_flags(message: str) -> str:
    """Messages spell a remedy as Python does: `carry=['tags']` is `--carry tags` here."""

    def flag(found: re.Match[str]) -> str:
        name, *values = found.groups()
        return " ".join(["--" + name.replace("_", "-"), *filter(None, values)])

    message = re.sub(r"pad_values=\{'([^']*)': (\w+)\}", r"--pad-values \1=\2", message)
    return _KEYWORD.sub(flag, message).replace("Run arrowpack.unpack", "Run `arrowpack unpack`")
