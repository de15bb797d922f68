"""`pack_files`, `prepare` and `export`: from files to files, in bounded memory.

The jobs are imported when called, so that `import arrowpack` doesn't load Parquet and file systems.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any, SupportsIndex

from arrowpack.jobs.options import ID_FILE_OPTIONS, JOB_OPTIONS, TEXT_FILE_OPTIONS, ExportFormat
from arrowpack.options import DEFAULT_SEED, DEFAULT_WINDOW, PACKING_OPTIONS, Keywords, Strategy
from arrowpack.report import Report
from arrowpack.text.options import TEXT_OPTIONS
from arrowpack.util.declare import with_options

if TYPE_CHECKING:
    from numpy.typing import DTypeLike
    from typing_extensions import Unpack

    from arrowpack.sources.listing import Location


@with_options(PACKING_OPTIONS | JOB_OPTIONS | ID_FILE_OPTIONS)
def pack_files(
    source: Location | Iterable[Location],
    destination: Location,
    seq_length: SupportsIndex,
    strategy: Strategy = "bfd",
    *,
    window: SupportsIndex | str = DEFAULT_WINDOW,
    shard_size: SupportsIndex | str | None = None,
    columns: Sequence[str] | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    overwrite: bool = False,
    progress: bool = False,
    holdout: float | str | None = None,
    scratch: Location | None = None,
    max_bad_rows: int = 0,
    task: tuple[int, int] | None = None,
    eos: SupportsIndex | None = None,
    bos: SupportsIndex | None = None,
    dtype: DTypeLike | None = None,
    **options: Unpack[Keywords],
) -> Report:
    """Pack files of token ids into Parquet. The files may have any size.

    After a crash, the same call resumes the job. The packs of each window are shuffled, unless
    `seed=None`. This is the command `arrowpack pack`.

    Args:
        source: Files, folders, globs or URIs. They may hold Parquet, Arrow IPC, JSON Lines, the
            token files of Megatron or datatrove, or flat arrays of ids. The output of a job is
            packed again.
        destination: A folder for Parquet files and a manifest. A name that ends in `.parquet` gives
            one file.

    Returns:
        The `Report`.
    """
    from arrowpack.jobs.job import Job
    from arrowpack.jobs.pack.steps import pack_tokens

    given = dict(options, window=window, shard_size=shard_size, columns=columns, workers=workers)
    given.update(executor=executor, overwrite=overwrite, progress=progress)
    given.update(holdout=holdout, scratch=scratch, max_bad_rows=max_bad_rows, task=task)
    given.update(eos=eos, bos=bos, dtype=dtype)
    return pack_tokens(Job.parse(source, destination, seq_length, strategy, given))


@with_options(PACKING_OPTIONS | TEXT_OPTIONS | TEXT_FILE_OPTIONS | JOB_OPTIONS)
def prepare(
    source: Location | Iterable[Location],
    destination: Location,
    seq_length: SupportsIndex,
    strategy: Strategy = "bfd",
    *,
    tokenizer: Any,
    **options: Any,
) -> Report:
    """Tokenise files of text or chats, and pack them into Parquet, in one pass.

    Plain text that is longer than a pack is split. Any other long row is an error, unless you pass
    `overflow`. The two sides of a preference pair stay in one pack.

    After a crash, the same call resumes the job. This is the command `arrowpack prepare`. It needs
    the `text` extra.

    Args:
        source: Files, folders, globs or URIs.
        destination: A folder for Parquet files and a manifest. A name that ends in `.parquet` gives
            one file.
        tokenizer: A name on the Hugging Face Hub, a folder, or a transformers tokenizer.

    Returns:
        The `Report`.
    """
    from arrowpack.jobs.prepare import prepare_files

    return prepare_files(source, destination, seq_length, strategy, tokenizer, options)


def export(
    packed: Location | Iterable[Location],
    destination: Location,
    format: ExportFormat,
    *,
    eod: int | None = None,
    drop: Sequence[str] = (),
    tokens_as: str | None = None,
    seed: int | None = DEFAULT_SEED,
    scratch: Location | None = None,
) -> str:
    """Write packs in the format of another trainer.

    The output appears whole or not at all. Data that the format can't hold is an error, unless
    `drop` names it. This is the command `arrowpack export`.

    Args:
        packed: Packed folders or files: one, a list, a glob or their parent folder.
        destination: A new folder. For Megatron, the path before `.bin` and `.idx`.
        format: `"megatron"`, `"bridge"` (Megatron-Bridge) or `"mds"`.
        eod: For Megatron, the id that ends a document. By default, the EOS that `prepare` used.
        drop: Columns to leave out. `"large_ids"` leaves out the packs with an id that the format
            can't hold.
        tokens_as: For MDS, another name for the column of token ids.
        seed: The seed that shuffles the packs. `None` keeps the stored order. The stored order is
            also kept if one job shuffled all packs together, or if every job was told not to
            shuffle.
        scratch: A folder for temporary files.

    Returns:
        The flags or the call with which the trainer reads the output.
    """
    from arrowpack.jobs.export import export_packs
    from arrowpack.jobs.runner import Runner
    from arrowpack.storage.target import Target

    target = Target.of(destination, scratch)
    return export_packs(packed, target, format, eod, drop, tokens_as, seed, Runner())
