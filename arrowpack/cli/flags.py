"""The flags that commands share, and how options are spelt on the command line."""

import re
from typing import Annotated

from typer import Argument, Option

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
Workers = Annotated[
    int | None,
    Option(help="Shards at a time.", show_default="the cores, up to 8", rich_help_panel=JOB),
]


def names(given: list[str] | None) -> list[str]:
    """Column names, from a flag that may be repeated or hold commas."""
    return [name for item in given or () for name in item.split(",")]


_NAMES = ["seq_length", "strategy", "columns", "overwrite", "window", *Keywords.__annotations__]
_KEYWORD = re.compile(rf"(?<![\w/'])({'|'.join(_NAMES)})=(?:\['([^']*)'\]|'([^']*)'|(\d+)|True)?")


def in_flags(message: str) -> str:
    """Messages spell a remedy as Python does: `carry=['tags']` is `--carry tags` here."""

    def flag(found: re.Match[str]) -> str:
        name, *values = found.groups()
        return " ".join(["--" + name.replace("_", "-"), *filter(None, values)])

    return _KEYWORD.sub(flag, message)
