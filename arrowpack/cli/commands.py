"""The commands: pack, unpack, inspect and verify."""

import json
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from arrowpack.cli import display
from arrowpack.cli.flags import (
    COLUMNS,
    JOB,
    PLANNING,
    Align,
    AsJson,
    Column,
    Destination,
    GroupBy,
    MaxSequences,
    Sources,
    Workers,
    assignments,
    names,
)
from arrowpack.cli.plot import new_figure, save_plot
from arrowpack.errors import FileError, import_extra
from arrowpack.files.job import run_job, worker_count
from arrowpack.files.runner import Runner
from arrowpack.files.survey import survey
from arrowpack.files.unpack import unpack_files
from arrowpack.files.verify import verify as verify_files
from arrowpack.fingerprint import version
from arrowpack.options import OVERFLOWS, STRATEGIES, Keywords, Options
from arrowpack.windows import DEFAULT_WINDOW

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback(invoke_without_command=True)
def _root(show: Annotated[bool, Option("--version", help="Print the version.")] = False) -> None:
    """Pack tokenised sequences into full training rows."""
    if show:
        print(version())
        raise typer.Exit


@app.command()
def pack(
    context: typer.Context,
    source: Sources,
    destination: Destination,
    seq_length: Annotated[int, Option(help="Tokens in a pack.", rich_help_panel=PLANNING)],
    strategy: Annotated[
        str, Option(help=f"{', '.join(STRATEGIES)}.", rich_help_panel=PLANNING)
    ] = "bfd",
    overflow: Annotated[
        str | None,
        Option(
            help=f"{', '.join(OVERFLOWS)}.",
            show_default="truncate, and warn",
            rich_help_panel=PLANNING,
        ),
    ] = None,
    keep_last: Annotated[
        int, Option(help="Final tokens that truncation keeps.", rich_help_panel=PLANNING)
    ] = 0,
    max_sequences: MaxSequences = None,
    group_by: GroupBy = None,
    align: Align = 1,
    pad: Annotated[
        bool, Option("--pad", help="Pad each pack to its full length.", rich_help_panel=PLANNING)
    ] = False,
    pad_values: Annotated[
        list[str] | None,
        Option(metavar="COLUMN=VALUE", help="What to pad with.", rich_help_panel=PLANNING),
    ] = None,
    seed: Annotated[
        int | None,
        Option(help="Shuffle the packs, which else come longest first.", rich_help_panel=PLANNING),
    ] = None,
    window: Annotated[
        str,
        Option(
            metavar="TOKENS", help="Tokens planned at a time, or 'all'.", rich_help_panel=PLANNING
        ),
    ] = str(DEFAULT_WINDOW),
    column: Column = None,
    columns: Annotated[
        list[str] | None,
        Option(help="The columns to keep: a,b.", show_default="all", rich_help_panel=COLUMNS),
    ] = None,
    carry: Annotated[
        list[str] | None,
        Option(help="List columns that are per sequence: a,b.", rich_help_panel=COLUMNS),
    ] = None,
    position_ids: Annotated[bool, Option(help="Add position_ids.", rich_help_panel=COLUMNS)] = True,
    position_start: Annotated[
        int, Option(help="The position of a first token.", rich_help_panel=COLUMNS)
    ] = 0,
    row_index: Annotated[
        str | None, Option(help="Add input row numbers under this name.", rich_help_panel=COLUMNS)
    ] = None,
    shard_size: Annotated[
        int | None, Option(help="About how many tokens a part holds.", rich_help_panel=JOB)
    ] = None,
    workers: Workers = None,
    scheduler: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Run the shards on this Dask cluster.", rich_help_panel=JOB),
    ] = None,
    overwrite: Annotated[
        bool,
        Option("--overwrite", help="Replace what arrowpack wrote before.", rich_help_panel=JOB),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Pack files into Parquet. After a crash, the same command goes on where it was."""
    given = {name: context.params[name] for name in Keywords.__annotations__}
    given |= {"carry": names(carry), "pad_values": assignments(pad_values)}
    options = Options.parse(seq_length, strategy, given)
    with _cluster(scheduler) as executor:
        report = run_job(
            source,
            destination,
            options,
            window=int(window) if window.removeprefix("-").isdecimal() else window,
            shard_size=shard_size,
            columns=names(columns) or None,
            workers=workers,
            executor=executor,
            overwrite=overwrite,
            progress=True,
        )
    if as_json:
        print(json.dumps(asdict(report)))
    else:
        display.show_report(report)


@contextmanager
def _cluster(address: str | None) -> Iterator[Executor | None]:
    if address is None:
        yield None
        return
    distributed = import_extra("distributed", "dask")
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise FileError(f"Can't reach the Dask scheduler at {address}: {error}") from None
    with client:
        try:
            yield client.get_executor(pure=False)
        except distributed.KilledWorker as error:
            raise FileError(f"{error} The finished parts are kept for the next run.") from None


@app.command()
def inspect(
    source: Sources,
    seq_length: Annotated[
        list[int] | None,
        Option(help="A capacity to try; repeat for more.", rich_help_panel=PLANNING),
    ] = None,
    strategy: Annotated[
        list[str] | None,
        Option(help="A strategy to try.", show_default="all", rich_help_panel=PLANNING),
    ] = None,
    max_sequences: MaxSequences = None,
    group_by: GroupBy = None,
    align: Align = 1,
    column: Column = None,
    workers: Workers = None,
    plot: Annotated[Path | None, Option(metavar="FILE.png", help="Draw the result too.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the lengths, and what each seq_length and strategy would give."""
    figure = plot and new_figure(plot)
    given = {"column": column, "max_sequences": max_sequences, "group_by": group_by, "align": align}
    runner = Runner(worker_count(workers), progress=True)
    result = survey(source, seq_length or [], strategy or [], given, runner)
    if plot:
        save_plot(figure, result, plot)
    if as_json:
        print(json.dumps(asdict(result)))
    else:
        display.show_survey(result)


@app.command()
def verify(source: Sources, destination: Destination, as_json: AsJson = False) -> None:
    """Prove that the output holds each kept piece of the source exactly once."""
    verdict = verify_files(source, destination, Runner(progress=True))
    if as_json:
        print(json.dumps(asdict(verdict)))
    else:
        display.show_verdict(verdict)
    if verdict.problems:
        raise typer.Exit(1)


@app.command()
def unpack(
    source: Annotated[str, Argument(metavar="SOURCE", help="A packed file or folder.")],
    destination: Destination,
    row_index: Annotated[
        str | None, Option(help="Restore the input's order, and join split pieces, by this column.")
    ] = None,
) -> None:
    """Turn packs back into rows."""
    rows = unpack_files(source, destination, row_index, Runner(progress=True))
    display.say(f"Wrote {display.counted(rows, 'row')} to {destination}.")
