"""`pack_files`: files in, Parquet out, in bounded memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Literal, SupportsIndex

import pyarrow as pa

from arrowpack.errors import InvalidValueError
from arrowpack.options import Keywords, Options, Strategy, column_names, integer
from arrowpack.report import Report, announce
from arrowpack.windows import DEFAULT_WINDOW, parse_window

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from arrowpack.files.corpus import Transform
    from arrowpack.files.sources import Location

DEFAULT_SHARD_SIZE = 1 << 25
_MOST_DEFAULT_WORKERS = 8


def pack_files(
    source: Location | Iterable[Location],
    destination: Location,
    seq_length: SupportsIndex,
    strategy: Strategy = "bfd",
    *,
    window: SupportsIndex | Literal["all"] = DEFAULT_WINDOW,
    shard_size: SupportsIndex | None = None,
    columns: Sequence[str] | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    overwrite: bool = False,
    progress: bool = False,
    **options: Unpack[Keywords],
) -> Report:
    """Pack files of any size into Parquet. Called again after a crash, it goes on where it was.

    Args:
        source: Files, folders, globs or URIs, of Parquet, Arrow IPC or JSON Lines.
        destination: One file if it ends in `.parquet`; else a folder of parts and a manifest.
        seq_length: The capacity of a pack, from 1 to 2^24.
        strategy: How sequences are assigned to packs.
        window: How many tokens are planned at a time. `"all"` plans the corpus as a whole.
        shard_size: About how many tokens go into a part.
        columns: The columns to keep; all by default.
        workers: How many parts are made at once. The output is the same for any number.
        executor: Makes the parts instead of this process's threads. Its workers must see the
            source and the destination under the same names.
        overwrite: Replace what arrowpack wrote to the destination before.
        progress: Show a progress bar on stderr.
        **options: See docs/reference.md.
    """
    return run_job(
        source,
        destination,
        Options.parse(seq_length, strategy, options),
        window=window,
        shard_size=shard_size,
        columns=columns,
        workers=workers,
        executor=executor,
        overwrite=overwrite,
        progress=progress,
    )


def run_job(
    source: Location | Iterable[Location],
    destination: Location,
    options: Options,
    *,
    window: SupportsIndex | str = DEFAULT_WINDOW,
    shard_size: SupportsIndex | None = None,
    columns: Sequence[str] | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    overwrite: bool = False,
    progress: bool = False,
    transform: Transform | None = None,
) -> Report:
    # Imported here so that `import arrowpack` doesn't pay for Parquet and the file systems.
    from arrowpack.files.corpus import Corpus
    from arrowpack.files.destination import is_one_file, local_path, require_apart
    from arrowpack.files.manifest import Settings
    from arrowpack.files.output import Job
    from arrowpack.files.runner import Runner
    from arrowpack.files.sources import find_files, parse_sources
    from arrowpack.files.writer import require_writable

    tokens = parse_window(window)
    if shard_size is None:
        shard_size = max(DEFAULT_SHARD_SIZE, 4 * (tokens or 0))
    settings = Settings(
        options,
        tokens,
        integer("shard_size", shard_size, 1),
        None if columns is None else tuple(column_names("columns", columns)),
        None if transform is None else repr(transform),
    )
    runner = Runner(worker_count(workers), executor, progress)
    sources, path = parse_sources(source), local_path(destination)
    if executor is not None and is_one_file(path):
        raise InvalidValueError(
            f"{path} is one file, which only one process can write. Give a cluster or an executor "
            "a folder as its destination."
        )
    require_apart(sources, path)
    corpus = Corpus.open(find_files(sources), settings.columns, transform)
    require_writable(corpus.roles(options).packed)

    job = Job(corpus, settings, runner, overwrite)
    report = job.to_file(path) if is_one_file(path) else job.to_folder(path)
    announce(report, options, None)
    return report


def worker_count(workers: int | None) -> int:
    """Each worker has a window in memory, so many cores don't mean as many workers unasked."""
    if workers is None:
        return int(min(pa.cpu_count(), _MOST_DEFAULT_WORKERS))
    return integer("workers", workers, 1)
