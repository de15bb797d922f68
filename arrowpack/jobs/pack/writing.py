"""The steps of writing packs that are the same for one file and for a folder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, BinaryIO

import pyarrow as pa

from arrowpack.errors import Arg, InvalidValueError, UnusableOutputError
from arrowpack.jobs.job import Job
from arrowpack.jobs.pack.global_plan import GlobalPlan
from arrowpack.jobs.pack.parts import Part, Partitioning
from arrowpack.jobs.pack.windowed import Windowed
from arrowpack.jobs.reading.changes import require_same_content
from arrowpack.jobs.reading.corpus import Corpus
from arrowpack.jobs.reading.ledger import over_limit
from arrowpack.jobs.reading.shards import rows_of_files
from arrowpack.report import Report
from arrowpack.sources.base import Tick
from arrowpack.sources.parquet import PACKS_ROW_GROUP_BYTES, write_parquet
from arrowpack.storage.footer import report_entry, with_job
from arrowpack.storage.settings import SPLITS
from arrowpack.storage.target import Target
from arrowpack.text.rows.empty_prompts import require_prompts
from arrowpack.util.threads import in_background

_BLOCKS_AHEAD = 6  # most of a window's, so that the next is read while this one is encoded


def partition(job: Job, corpus: Corpus, scratch: Target) -> Partitioning:
    if job.settings.window is None:
        return GlobalPlan(corpus, job.settings, scratch, job.runner)
    return Windowed(corpus, job.settings, job.settings.window, job.runner)


def packed_schema(job: Job, corpus: Corpus, **identity: Any) -> pa.Schema:
    return with_job(corpus.roles(job.settings.options).packed, job.settings, **identity)


def input_rows(job: Job, corpus: Corpus) -> list[tuple[str, int]]:
    """With `row_index`, what `show` needs to find the file and row of a sequence."""
    if job.settings.options.row_index is None:
        return []
    return [(file.name, rows) for file, rows in rows_of_files(corpus, job.runner).items()]


def checked_total(job: Job, partitioning: Partitioning, reports: Sequence[Report]) -> Report:
    """The job's report, from those of all parts. It raises if the output must not be kept."""
    require_same_content(job.inputs.files, job.inputs.recorded)
    report = partitioning.total(reports)
    require_few_bad_rows(job, report)
    must_train = job.settings.text is not None and job.settings.split != SPLITS[1]
    if must_train and not report.tokens_trained:
        raise UnusableOutputError(
            f"None of the {report.sequences:,} sequences from {job.inputs.files[0].name} has "
            "a trained token. Check that the rows have text or an assistant turn, and that ",
            Arg("seq_length"),
            " leaves room for it.",
        )
    if must_train:
        require_prompts(report.row_formats, report.notes, job.inputs.files[0].name)
    return report


def require_few_bad_rows(job: Job, report: Report) -> None:
    limit = job.inputs.max_bad_rows
    if report.rows_skipped > limit:
        row = report.bad_rows[limit]
        raise InvalidValueError(f"{row.file}: {row.cause}", *over_limit(limit))


def write_packs(
    file: BinaryIO,
    schema: pa.Schema,
    parts: Sequence[Part],
    total: Callable[[Sequence[Report]], Report],
    tick: Tick,
) -> Report:
    reports: list[Report] = []
    batches = (batch for part in parts for batch in part.batches(tick, reports.append))
    write_parquet(
        file,
        schema,
        in_background(batches, _BLOCKS_AHEAD),
        lambda: report_entry(total(reports)),
        PACKS_ROW_GROUP_BYTES,
    )
    return total(reports)
