"""`pack_files`, `prepare` and `export`: from files to files, in bounded memory.

The jobs are imported when called, so that `import arrowpack` doesn't load Parquet and file systems.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any, SupportsIndex

from arrowpack.jobs.options import ExportFormat
from arrowpack.options import DEFAULT_SEED, DEFAULT_WINDOW, Keywords, Strategy
from arrowpack.report import Report

if TYPE_CHECKING:
    from numpy.typing import DTypeLike
    from typing_extensions import Unpack

    from arrowpack.sources.listing import Location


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
    """Pack files of any size into Parquet. After a crash, the same call resumes the job.

    The packs of each window are shuffled, unless `seed=None`.

    Args:
        source: Files, folders, globs or URIs, of Parquet, Arrow IPC, JSON Lines, Megatron's or
            datatrove's files, or flat arrays of ids. Or the output of a job, to pack it again.
        destination: One file if it ends in `.parquet`; else a folder of parts and a manifest.
        seq_length: The capacity of a pack, from 1 to 2^24.
        strategy: How sequences are assigned to packs.
        window: How many tokens are planned at a time. `"all"` plans the corpus as a whole.
        shard_size: About how many tokens go into a part: a number, or text such as `"100M"`.
        columns: The columns to keep; all by default.
        workers: How many parts are made at once. The output is the same for any number.
        executor: Makes the parts instead of this process's threads. Its workers must see the
            source and the destination under the same names.
        overwrite: Replace what arrowpack wrote to the destination before.
        progress: Show a progress bar on stderr.
        holdout: Put this share of the sequences in `destination/validation`, and the rest in
            `destination/train`. The report covers both. `"1%"` is 0.01.
        scratch: A folder or URI for temporary files. By default they are at the destination.
        max_bad_rows: Skip up to this many rows that can't be read. The report lists them.
        task: `(i, n)` makes only share `i` of `n`, from 0, and returns the report of that share.
            The folder is finished when all `n` calls have run, in any processes and any order.
        eos: For a flat file of ids, the id that ends each document.
        bos: In place of `eos`, the id that starts each document.
        dtype: The type of those ids, such as `"uint16"`, if the file doesn't say it.
        **options: See docs/reference/packing.md.
    """
    from arrowpack.jobs.job import Job
    from arrowpack.jobs.pack.steps import pack_tokens

    given = dict(options, window=window, shard_size=shard_size, columns=columns, workers=workers)
    given.update(executor=executor, overwrite=overwrite, progress=progress)
    given.update(holdout=holdout, scratch=scratch, max_bad_rows=max_bad_rows, task=task)
    given.update(eos=eos, bos=bos, dtype=dtype)
    return pack_tokens(Job.parse(source, destination, seq_length, strategy, given))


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

    It resumes as `pack_files` does. Plain text that is too long is split. Any other such row is an
    error, unless `overflow` is given. The two sides of a preference pair stay in one pack. See
    docs/reference/text.md.

    Args:
        source: Files, folders, globs or URIs.
        destination: One file if it ends in `.parquet`; else a folder of parts and a manifest.
        seq_length: The capacity of a pack, from 1 to 2^24.
        strategy: How sequences are assigned to packs.
        tokenizer: A name on the Hugging Face Hub, a folder, or a transformers tokenizer.
        **options: Those of `tokenize` and of `pack_files`. In place of `eos`, `bos` and `dtype`,
            `separator` is the text between the documents of a text file.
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
    """Write packs in another trainer's format. The output appears whole or not at all.

    What the format can't hold is an error, unless `drop` names it. See docs/reference/loading.md.

    Args:
        packed: Packed folders or files: one, a list, a glob or their parent folder.
        destination: For Megatron, the path before `.bin` and `.idx`. Otherwise a new folder.
        format: The trainer's format.
        eod: For Megatron, the id that ends a document. By default, the job's tokenizer's EOS.
        drop: Columns to leave out, or `"large_ids"`.
        tokens_as: For MDS, another name for the column of token ids.
        seed: Shuffles the packs, unless one job shuffled them all together, or each was told not
            to shuffle. None keeps the stored order.
        scratch: A folder for temporary files.

    Returns:
        The flags or the call with which the trainer reads the output.
    """
    from arrowpack.jobs.export import export_packs
    from arrowpack.jobs.runner import Runner
    from arrowpack.storage.target import Target

    target = Target.of(destination, scratch)
    return export_packs(packed, target, format, eod, drop, tokens_as, seed, Runner())
