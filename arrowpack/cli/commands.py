"""The commands. Each imports its job when it runs, so help and a bad flag are answered at once."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import asdict
from inspect import signature
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from typer import Argument, Option

from arrowpack.cli.flags import (
    AsJson,
    Command,
    Destination,
    GroupedHelp,
    NoShuffle,
    Packed,
    Sources,
    seed_option,
    split_names,
    with_flags,
)
from arrowpack.cli.messages import plain_messages
from arrowpack.errors import FileError, import_extra
from arrowpack.jobs.options import (
    ID_FILE_OPTIONS,
    JOB,
    TEXT_FILE_OPTIONS,
    ExportFormat,
    IdFileOptions,
    JobOptions,
    TextFileOptions,
)
from arrowpack.options import DEFAULT_SEED, OPTIONS, PLANNING, STRATEGIES, Options
from arrowpack.text.options import TEXT, TEXT_OPTIONS, TextOptions
from arrowpack.util.fingerprint import version

_TOKENIZER = "A name on the Hugging Face Hub, or a folder."
_FORMAT, _ORDER = "Format", "Order"
_FILE_OPTIONS = ID_FILE_OPTIONS | TEXT_FILE_OPTIONS
_LOADING = "revision", "trust_remote_code"


def _flag(group: str, metavar: str, help: str, default: str | bool = True) -> Any:
    return Option(help=help, metavar=metavar, show_default=default, rich_help_panel=group)


SeqLength = Annotated[int, _flag(PLANNING, "N", "Tokens in a pack.")]
Strategy = Annotated[str, _flag(PLANNING, "NAME", f"{', '.join(STRATEGIES)}.")]
JobsTokenizer = Annotated[str | None, _flag(TEXT, "NAME", _TOKENIZER, "the job's")]
Scheduler = Annotated[str | None, _flag(JOB, "ADDRESS", "Run the shards on this Dask cluster.")]

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    epilog="Run 'arrowpack COMMAND --help' for its flags and an example.",
)


@app.callback(invoke_without_command=True)
def _root(show: Annotated[bool, Option("--version", help="Print the version.")] = False) -> None:
    """Pack text or tokenised sequences into full training rows."""
    if show:
        print(version())
        raise typer.Exit


def command(example: str) -> Callable[[Command], Command]:
    def register(function: Command) -> Command:
        run = plain_messages(signature(function).parameters)(function)
        return app.command(cls=GroupedHelp, epilog=example)(run)

    return register


@command("chats.jsonl packed/ --tokenizer Qwen/Qwen3-0.6B --seq-length 4096")
@with_flags(TextOptions, TextFileOptions, Options, JobOptions)
def prepare(
    source: Sources,
    destination: Destination,
    tokenizer: Annotated[str, _flag(TEXT, "NAME", _TOKENIZER)],
    seq_length: SeqLength,
    strategy: Strategy = "bfd",
    no_shuffle: NoShuffle = False,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Tokenise text or chats, and pack them into Parquet.

    Long plain text is split, and nothing else is cut unless you pass --overflow. After a crash,
    the same command resumes the job.
    """
    options |= seed_option(no_shuffle, options.get("seed"))
    _refuse_conflicts(seq_length, strategy, options)
    from arrowpack.cli.display import show_job
    from arrowpack.jobs.prepare import prepare_files

    with _cluster(scheduler) as executor:
        options.update(executor=executor, progress=True)
        report = prepare_files(source, destination, seq_length, strategy, tokenizer, options)
    _print(as_json, show_job, report, destination, options.get("task"))


@command("tokens/ packed/ --seq-length 2048 --overflow split")
@with_flags(Options, IdFileOptions, JobOptions)
def pack(
    source: Sources,
    destination: Destination,
    seq_length: SeqLength,
    strategy: Strategy = "bfd",
    no_shuffle: NoShuffle = False,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Pack files of token ids into Parquet, or pack a job's output again.

    After a crash, the same command resumes the job.
    """
    options |= seed_option(no_shuffle, options.get("seed"))
    _refuse_conflicts(seq_length, strategy, options)
    from arrowpack.cli.display import show_job
    from arrowpack.jobs.job import Job
    from arrowpack.jobs.pack.steps import pack_tokens

    with _cluster(scheduler) as executor:
        options.update(executor=executor, progress=True)
        report = pack_tokens(Job.parse(source, destination, seq_length, strategy, options))
    _print(as_json, show_job, report, destination, options.get("task"))


@command("tokens/ --seq-length 2048 --seq-length 4096")
@with_flags(
    *(TextOptions, TextFileOptions, IdFileOptions, Options, JobOptions),
    only={"column", "carry", "budgets", "max_sequences", "group_by", "align", "workers"}
    | {"max_bad_rows", "share_prefixes", *TEXT_OPTIONS, *_FILE_OPTIONS} - {"keep"},
)
def inspect(
    source: Sources,
    seq_length: Annotated[
        list[int] | None, _flag(PLANNING, "N", "A length to try; repeat for more.")
    ] = None,
    strategy: Annotated[
        list[str] | None, _flag(PLANNING, "NAME", "A strategy to try.", "all")
    ] = None,
    tokenizer: Annotated[str | None, _flag(TEXT, "NAME", f"For rows of text. {_TOKENIZER}")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE.png", help="Draw the result too.")] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Show the lengths, and what each way of packing would give.

    For packed output, show its report and options. With --seq-length, plan its pieces again.
    """
    from arrowpack.cli.display import show_inspection, show_stored, show_total
    from arrowpack.cli.plot import new_figure, save_plot
    from arrowpack.jobs.inspect import inspect_files, stored_jobs
    from arrowpack.jobs.runner import Runner

    figure = plot and new_figure(plot)
    compares = seq_length or strategy or plot
    if not compares and (jobs := stored_jobs(source)):
        for job in jobs:
            _print(as_json, show_stored, job)
        if len(jobs) > 1 and not as_json:
            show_total(jobs)
        return
    runner = Runner(options.pop("workers", None), progress=True)
    text = TextOptions.parse({name: options.pop(name) for name in TEXT_OPTIONS.keys() & options})
    limit = options.pop("max_bad_rows")
    of_files = {name: options.pop(name) for name in _FILE_OPTIONS.keys() & options}
    result = inspect_files(
        source, seq_length or [], strategy or [], options, runner, tokenizer, text, limit, of_files
    )
    if plot:
        save_plot(figure, result, plot)
    _print(as_json, show_inspection, result)


@command("packed/ --pack 3")
@with_flags(TextOptions, only=_LOADING)
def show(
    packed: Packed,
    pack: Annotated[int, _flag(TEXT, "N", "Which pack, from 0.")] = 0,
    tokenizer: JobsTokenizer = None,
    **options: Any,
) -> None:
    """Print a pack as text, with its trained tokens marked."""
    from arrowpack.cli.display import show_pack
    from arrowpack.jobs.show import decode_pack

    show_pack(decode_pack(packed, pack, tokenizer, **options))


@command("tokens/ packed/")
@with_flags(TextOptions, only=["engine", *_LOADING])
def verify(
    source: Sources,
    destination: Annotated[str, Argument(metavar="DESTINATION", help="The output of the job.")],
    tokenizer: JobsTokenizer = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Prove that the packs hold each kept token exactly once."""
    from arrowpack.cli.display import show_verification
    from arrowpack.jobs.runner import Runner
    from arrowpack.jobs.verify.check import verify

    result = verify(source, destination, Runner(progress=True), tokenizer, **options)
    _print(as_json, show_verification, result)
    if result.problems:
        raise typer.Exit(1)


@command("packed/ corpus --format megatron --eod 50256")
@with_flags(JobOptions, only=["scratch"])
def export(
    packed: Packed,
    destination: Annotated[
        str, Argument(metavar="DESTINATION", help="A folder; for Megatron, the path before .bin.")
    ],
    format: Annotated[str, _flag(_FORMAT, "NAME", f"{', '.join(get_args(ExportFormat))}.")],
    eod: Annotated[
        int | None,
        _flag(_FORMAT, "ID", "For Megatron: the id that ends a document.", "the job's EOS"),
    ] = None,
    drop: Annotated[
        list[str] | None,
        _flag(_FORMAT, "NAMES", "What to leave out: any column, or large_ids."),
    ] = None,
    tokens_as: Annotated[
        str | None, _flag(_FORMAT, "NAME", "For MDS: rename the column of token ids.")
    ] = None,
    no_shuffle: Annotated[
        bool, Option("--no-shuffle", help="Keep the stored order.", rich_help_panel=_FORMAT)
    ] = False,
    **options: Any,
) -> None:
    """Write packs for Megatron, Megatron-Bridge or MDS."""
    from arrowpack.cli.display import say
    from arrowpack.jobs.export import FORMATS, export_packs
    from arrowpack.jobs.runner import Runner
    from arrowpack.storage.target import Target

    target, dropped = Target.of(destination, options.get("scratch")), split_names(drop or [])
    seed = None if no_shuffle else DEFAULT_SEED
    runner = Runner(progress=True)
    usage = export_packs(packed, target, format, eod, dropped, tokens_as, seed, runner)
    say(f"Exported. Train with:\n{usage}\n{FORMATS[format].advice}".rstrip())


@command("packed/ rows.parquet")
@with_flags(JobOptions, only=["scratch"])
def unpack(
    packed: Packed,
    destination: Destination,
    row_index: Annotated[
        str | None,
        _flag(_ORDER, "NAME", "Restore the input's order, and join split pieces, by this column."),
    ] = None,
    keep_index: Annotated[
        bool, Option("--keep-index", help="Keep that column.", rich_help_panel=_ORDER)
    ] = False,
    pieces: Annotated[
        bool, Option("--pieces", help="Leave split sequences in pieces.", rich_help_panel=_ORDER)
    ] = False,
    **options: Any,
) -> None:
    """Turn packs back into rows."""
    from arrowpack.cli.display import counted, say
    from arrowpack.jobs.runner import Runner
    from arrowpack.jobs.unpack import unpack_files
    from arrowpack.storage.target import Target

    target = Target.of(destination, options.get("scratch"))
    rows = unpack_files(packed, target, row_index, keep_index, Runner(progress=True), pieces)
    say(f"Wrote {counted(rows, 'row')} to {target}.")


@app.command(
    cls=GroupedHelp,
    epilog="trl dpo --config dpo.yaml",
    context_settings={"allow_interspersed_args": False},
)
def run(
    command: Annotated[
        list[str], Argument(metavar="COMMAND...", help="Everything from here on is the command's.")
    ],
    check: Annotated[
        bool,
        Option(
            "--check",
            help="First compare one real batch with and without packing, and print a table. Stop "
            "if the gradients differ by more than rounding explains.",
        ),
    ] = False,
) -> None:
    """Run a command with enable_packing on each of its trainers."""
    from arrowpack.cli.launch import launch

    launch(command, check)


def _refuse_conflicts(seq_length: int, strategy: str, options: dict[str, Any]) -> None:
    Options.parse(seq_length, strategy, {name: options[name] for name in options.keys() & OPTIONS})


def _print(as_json: bool, show: Callable[..., None], result: Any, *more: Any) -> None:
    if as_json:
        print(json.dumps(asdict(result)))
    else:
        show(result, *more)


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
