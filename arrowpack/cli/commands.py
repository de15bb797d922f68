"""The commands. Each imports its job when it runs, so help and a bad flag are answered at once."""

import json
from collections.abc import Callable, Iterator, Sequence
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
    NoShuffle,
    Packed,
    Sources,
    declared_flag,
    seed_option,
    split_names,
    with_flags,
)
from arrowpack.cli.help import COMMON, GroupedHelp, grouped_help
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
from arrowpack.options import DEFAULT_SEED, OPTIONS, Options
from arrowpack.text.options import TEXT_OPTIONS, TextOptions
from arrowpack.util.fingerprint import version

_TOKENIZER = "The tokenizer: a name on the Hugging Face Hub, or a folder."
_FILE_OPTIONS = ID_FILE_OPTIONS | TEXT_FILE_OPTIONS
_LOADING = "revision", "trust_remote_code"


def _flag(metavar: str, help: str, default: str | bool = True, group: str = COMMON) -> Any:
    return Option(help=help, metavar=metavar, show_default=default, rich_help_panel=group)


def _switch(flag: str, help: str) -> Any:
    return Option(flag, help=help)


SeqLength = Annotated[int, declared_flag("seq_length", int)]
Strategy = Annotated[str, declared_flag("strategy", str)]
JobsTokenizer = Annotated[str | None, _flag("NAME", _TOKENIZER, "the one that `prepare` used")]
Scheduler = Annotated[
    str | None,
    _flag(
        "ADDRESS", "Run the job on the Dask cluster whose scheduler has this address.", group=JOB
    ),
]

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


def command(example: str, common: Sequence[str] = ()) -> Callable[[Command], Command]:
    def register(function: Command) -> Command:
        run = plain_messages(signature(function).parameters)(function)
        return app.command(cls=grouped_help(common), epilog=example)(run)

    return register


@command(
    "chats.jsonl packed/ --tokenizer Qwen/Qwen3-0.6B --seq-length 4096",
    common=["seq_length", "overflow", "train_on", "holdout", "overwrite"],
)
@with_flags(TextOptions, TextFileOptions, Options, JobOptions)
def prepare(
    source: Sources,
    destination: Destination,
    tokenizer: Annotated[str, _flag("NAME", _TOKENIZER)],
    seq_length: SeqLength,
    strategy: Strategy = "bfd",
    no_shuffle: NoShuffle = False,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Tokenise text or chats, and pack them into Parquet.

    Plain text that is longer than a pack is split. Nothing else is cut unless you pass
    `--overflow`. After a crash, the same command resumes the job.
    """
    options |= seed_option(no_shuffle, options.get("seed"))
    _refuse_conflicts(seq_length, strategy, options)
    from arrowpack.cli.display import show_job
    from arrowpack.jobs.prepare import prepare_files

    with _cluster(scheduler) as executor:
        options.update(executor=executor, progress=True)
        report = prepare_files(source, destination, seq_length, strategy, tokenizer, options)
    _print(as_json, show_job, report, destination, options.get("task"))


@command(
    "tokens/ packed/ --seq-length 2048 --overflow split",
    common=["seq_length", "strategy", "overflow", "overwrite"],
)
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
    """Pack files of token ids into Parquet, or repack earlier packs.

    A sequence that is longer than a pack is an error, unless you pass `--overflow`. After a crash,
    the same command resumes the job.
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
        list[int] | None, _flag("N", "A pack length to try. Repeat the flag to compare several.")
    ] = None,
    strategy: Annotated[
        list[str] | None, _flag("NAME", "A strategy to try. Repeat it for more.", "every strategy")
    ] = None,
    tokenizer: Annotated[str | None, _flag("NAME", f"{_TOKENIZER} Only text needs it.")] = None,
    plot: Annotated[Path | None, _flag("FILE", "Also draw the result, as PNG, SVG or PDF.")] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Show the sequence lengths, and compare ways to pack them.

    It writes no packs. If the source is packed already, it shows the report and the options of the
    job. With `--seq-length`, it shows what packing those sequences again would give.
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
    pack: Annotated[int, _flag("N", "The number of the pack, from 0.")] = 0,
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
    destination: Annotated[str, Argument(metavar="DESTINATION", help="The packs of that source.")],
    tokenizer: JobsTokenizer = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Check that the packs hold each kept token exactly once.

    It reads the source again, and compares it with the packs. If they differ, the exit status is 1.
    """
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
        str,
        Argument(
            metavar="DESTINATION",
            help="A new folder. For Megatron, the path before `.bin` and `.idx`.",
        ),
    ],
    format: Annotated[str, _flag("NAME", f"The format: {', '.join(get_args(ExportFormat))}.")],
    eod: Annotated[
        int | None,
        _flag("ID", "For Megatron: the id that ends a document.", "the EOS that `prepare` used"),
    ] = None,
    drop: Annotated[
        list[str] | None,
        _flag(
            "NAMES",
            "Columns to leave out. `large_ids` leaves out the packs with an id that the format "
            "can't hold.",
        ),
    ] = None,
    tokens_as: Annotated[
        str | None, _flag("NAME", "For MDS: another name for the column of token ids.")
    ] = None,
    no_shuffle: Annotated[bool, _switch("--no-shuffle", "Keep the stored order.")] = False,
    **options: Any,
) -> None:
    """Write packs for Megatron, Megatron-Bridge or MDS.

    Data that the format can't hold is an error, unless `--drop` names it.
    """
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
        _flag(
            "NAME",
            "The column that `--row-index` added to the packs. It is used to restore the order of "
            "the input, and to join the pieces of split sequences.",
        ),
    ] = None,
    keep_index: Annotated[bool, _switch("--keep-index", "Keep that column in the output.")] = False,
    pieces: Annotated[
        bool, _switch("--pieces", "Write each piece of a split sequence as a row of its own.")
    ] = False,
    **options: Any,
) -> None:
    """Turn packs back into rows, one for each sequence."""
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
        list[str], Argument(metavar="COMMAND...", help="The training command, with its own flags.")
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
    """Run a training command, and skip the work on padding.

    It calls `enable_packing` on each transformers `Trainer` that the command makes. Put `--check`
    before the command.
    """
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
