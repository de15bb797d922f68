"""The `arrowpack` command."""

import json
import re
import sys
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import pyarrow as pa
import pyarrow.parquet as pq
import typer
from typer import Argument, Option

from arrowpack.atomic import atomically
from arrowpack.display import console, show_report
from arrowpack.errors import ArrowpackError, FileError, InvalidValueError
from arrowpack.options import OVERFLOWS, STRATEGIES, Keywords, Options
from arrowpack.report import Report
from arrowpack.table import pack_table

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _root() -> None:
    """Pack tokenised sequences into full training rows."""


@app.command()
def pack(
    context: typer.Context,
    source: Annotated[Path, Argument(help="A Parquet file of tokenised rows.")],
    destination: Annotated[Path, Argument(help="The Parquet file to write.")],
    seq_length: Annotated[int, Option(help="Tokens in a pack.")],
    strategy: Annotated[str, Option(help=f"One of {', '.join(STRATEGIES)}.")] = "bfd",
    column: Annotated[str | None, Option(help="The column of tokens.")] = None,
    overflow: Annotated[str | None, Option(help=f"One of {', '.join(OVERFLOWS)}.")] = None,
    keep_last: Annotated[int, Option(help="Final tokens that truncation keeps.")] = 0,
    position_ids: Annotated[bool, Option(help="Add position_ids.")] = True,
    position_start: Annotated[int, Option(help="The position of a piece's first token.")] = 0,
    carry: Annotated[list[str] | None, Option(help="A list column that is per sequence.")] = None,
    row_index: Annotated[str | None, Option(help="Add input row numbers under this name.")] = None,
    max_sequences: Annotated[int | None, Option(help="Most pieces in a pack.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Pack a Parquet file, and print where every token went."""
    given = {name: context.params[name] for name in Keywords.__annotations__}
    options = Options.parse(seq_length, strategy, {**given, "carry": carry or ()})
    if destination.resolve() == source.resolve():
        raise InvalidValueError(f"{destination} is the source. Choose another destination.")
    reports: list[Report] = []
    try:
        packed = pack_table(pq.ParquetFile(source).read(), options, reports.append)
    except (ArrowpackError, OSError, pa.ArrowException) as error:
        raise FileError(f"{source}: {error}") from None
    try:
        with atomically(destination) as partial:
            pq.write_table(packed, partial, compression="zstd", use_dictionary=False)
    except OSError as error:
        raise FileError(f"Can't write {destination}: {error}") from None
    if as_json:
        print(json.dumps(asdict(reports[0])))
    else:
        show_report(reports[0])


def _in_flags(message: object) -> str:
    """Messages spell a remedy as Python does: `carry=['tags']` is `--carry tags` here."""
    names = "|".join(["seq_length", "strategy", *Keywords.__annotations__])
    return re.sub(
        rf"\b({names})=(?:\['([^']*)'\]|'([^']*)'|(\d+))?",
        lambda found: (
            f"--{found[1].replace('_', '-')} {found[2] or found[3] or found[4] or ''}".strip()
        ),
        str(message),
    )


def _say(kind: str, message: object, *_: Any) -> None:
    console(stderr=True).print(f"{kind}: {_in_flags(message)}", soft_wrap=True)


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: _say("Warning", message)
    try:
        app(prog_name="arrowpack")
    except ArrowpackError as error:
        _say("Error", error)
        sys.exit(1)
