"""The commands."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from arrowpack.cli import display
from arrowpack.cli.flags import AsJson, Destination, Sources, split_names, with_flags
from arrowpack.cli.plot import new_figure, save_plot
from arrowpack.cli.show import show_pack
from arrowpack.errors import FileError, import_extra
from arrowpack.jobs.export import FORMATS, export_packs
from arrowpack.jobs.inspect import inspect_files
from arrowpack.jobs.pack.job import run_job
from arrowpack.jobs.prepare import prepare_files
from arrowpack.jobs.runner import Runner
from arrowpack.jobs.show import decode_pack
from arrowpack.jobs.spec import JOB, JOB_OPTIONS, JobSpec
from arrowpack.jobs.unpack import unpack_files
from arrowpack.jobs.verify.check import verify as verify_files
from arrowpack.options import PLANNING, STRATEGIES, Options
from arrowpack.report import Report
from arrowpack.storage.packed import PackedOutput, has_splits
from arrowpack.storage.settings import SPLITS
from arrowpack.storage.sources import Source
from arrowpack.storage.target import Target
from arrowpack.text.options import TEXT, TEXT_OPTIONS, TextOptions
from arrowpack.util.declare import checked
from arrowpack.util.fingerprint import version

SeqLength = Annotated[int, Option(help="Tokens in a pack.", rich_help_panel=PLANNING)]
Strategy = Annotated[str, Option(help=f"{', '.join(STRATEGIES)}.", rich_help_panel=PLANNING)]
_TOKENIZER = "A name on the Hugging Face Hub, or a folder."
JobsTokenizer = Annotated[
    str | None,
    Option(help=_TOKENIZER, metavar="NAME", show_default="the job's", rich_help_panel=TEXT),
]
Scheduler = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Run the shards on this Dask cluster.", rich_help_panel=JOB),
]

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback(invoke_without_command=True)
def _root(show: Annotated[bool, Option("--version", help="Print the version.")] = False) -> None:
    """Pack tokenised sequences into full training rows."""
    if show:
        print(version())
        raise typer.Exit


@app.command()
@with_flags(Options, JobSpec)
def pack(
    source: Sources,
    destination: Destination,
    seq_length: SeqLength,
    strategy: Strategy = "bfd",
    scheduler: Scheduler = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Pack files into Parquet. After a crash, the same command resumes the job."""
    with _cluster(scheduler) as executor:
        options.update(executor=executor, progress=True)
        report = run_job(JobSpec.parse(source, destination, seq_length, strategy, options))
    _print_job(report, destination, as_json)


@app.command()
@with_flags(TextOptions, Options, JobSpec)
def prepare(
    source: Sources,
    destination: Destination,
    tokenizer: Annotated[str, Option(help=_TOKENIZER, metavar="NAME", rich_help_panel=TEXT)],
    seq_length: SeqLength,
    strategy: Strategy = "bfd",
    scheduler: Scheduler = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Tokenise text or chats, and pack them into Parquet. Plain text is split by default."""
    with _cluster(scheduler) as executor:
        options.update(executor=executor, progress=True)
        report = prepare_files(source, destination, seq_length, strategy, tokenizer, options)
    _print_job(report, destination, as_json)


def _print_job(report: Report, destination: str, as_json: bool) -> None:
    _print(report, display.show_report, as_json)
    if not as_json and has_splits(folder := Source.parse(destination)):
        for name in SPLITS:
            display.show_split(name, PackedOutput.open(folder.child(name)).report)


def _print(result: Any, show: Callable[[Any], None], as_json: bool) -> None:
    if as_json:
        print(json.dumps(asdict(result)))
    else:
        show(result)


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
@with_flags(
    *(TextOptions, Options, JobSpec),
    only={"column", "carry", "budgets", "max_sequences", "group_by", "align", "workers"}
    | TEXT_OPTIONS.keys() - {"keep"},
)
def inspect(
    source: Sources,
    seq_length: Annotated[
        list[int] | None,
        Option(help="A seq_length to try; repeat for more.", rich_help_panel=PLANNING),
    ] = None,
    strategy: Annotated[
        list[str] | None,
        Option(help="A strategy to try.", show_default="all", rich_help_panel=PLANNING),
    ] = None,
    tokenizer: Annotated[
        str | None,
        Option(help=f"For rows of text. {_TOKENIZER}", metavar="NAME", rich_help_panel=TEXT),
    ] = None,
    plot: Annotated[Path | None, Option(metavar="FILE.png", help="Draw the result too.")] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Show the lengths, and what each seq_length and strategy would give."""
    figure = plot and new_figure(plot)
    runner = Runner(
        **checked(JOB_OPTIONS, {"workers": options.pop("workers", None)}), progress=True
    )
    text = TextOptions.parse({name: options.pop(name) for name in TEXT_OPTIONS.keys() & options})
    result = inspect_files(
        source, seq_length or [], strategy or [], options, runner, tokenizer, text
    )
    if plot:
        save_plot(figure, result, plot)
    _print(result, display.show_inspection, as_json)


@app.command()
@with_flags(TextOptions, only=["engine"])
def verify(
    source: Sources,
    destination: Destination,
    tokenizer: JobsTokenizer = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Prove that the output holds each kept piece of the source exactly once."""
    result = verify_files(source, destination, Runner(progress=True), tokenizer, **options)
    _print(result, display.show_verification, as_json)
    if result.problems:
        raise typer.Exit(1)


@app.command()
def show(
    packed: Annotated[str, Argument(metavar="PACKED", help="A packed file or folder.")],
    pack: Annotated[int, Option(metavar="N", help="Which pack, from 0.")] = 0,
    tokenizer: JobsTokenizer = None,
) -> None:
    """Print a pack as text, with its boundaries and its trained tokens marked."""
    show_pack(decode_pack(packed, pack, tokenizer))


@app.command()
@with_flags(JobSpec, only=["scratch"])
def unpack(
    source: Annotated[str, Argument(metavar="SOURCE", help="A packed file or folder.")],
    destination: Destination,
    row_index: Annotated[
        str | None, Option(help="Restore the input's order, and join split pieces, by this column.")
    ] = None,
    keep_index: Annotated[bool, Option("--keep-index", help="Keep that column.")] = False,
    **options: Any,
) -> None:
    """Turn packs back into rows."""
    target = Target.of(destination, options.get("scratch"))
    rows = unpack_files(source, target, row_index, keep_index, Runner(progress=True))
    display.say(f"Wrote {display.counted(rows, 'row')} to {target}.")


@app.command()
@with_flags(JobSpec, only=["scratch"])
def export(
    packed: Annotated[str, Argument(metavar="PACKED", help="A packed file or folder.")],
    destination: Annotated[
        str, Argument(metavar="DESTINATION", help="A folder; for Megatron, the path before .bin.")
    ],
    format: Annotated[str, Option(help=f"{', '.join(FORMATS)}.")],
    eod: Annotated[
        int | None,
        Option(help="For Megatron: the id that ends a document.", show_default="the job's EOS"),
    ] = None,
    drop: Annotated[
        list[str] | None,
        Option(help="Leave out what the format can't hold: columns, boundaries, large_ids."),
    ] = None,
    tokens_as: Annotated[
        str | None, Option(metavar="NAME", help="For MDS: rename the column of token ids.")
    ] = None,
    **options: Any,
) -> None:
    """Write packs for Megatron, Megatron-Bridge or mosaicml-streaming."""
    target, dropped = Target.of(destination, options.get("scratch")), split_names(drop or [])
    usage = export_packs(packed, target, format, eod, dropped, tokens_as, Runner(progress=True))
    display.say(f"Exported. Train with:\n{usage}")
