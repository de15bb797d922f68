"""The checks that can stop a file job, before it starts and after its parts are made."""

from __future__ import annotations

from collections.abc import Sequence

from arrowpack.errors import (
    Arg,
    ArrowpackError,
    ExistsError,
    InvalidValueError,
    UnusableOutputError,
)
from arrowpack.jobs.job import Job
from arrowpack.jobs.pack.parts import PartPlan
from arrowpack.jobs.reading.changed_files import require_same_content
from arrowpack.jobs.reading.ledger import over_limit
from arrowpack.report import Report
from arrowpack.storage.destination import another_job
from arrowpack.storage.packed_output import PackedOutput, has_splits
from arrowpack.storage.settings import SPLITS, VALIDATION
from arrowpack.storage.target import Target
from arrowpack.text.rows.empty_prompts import require_prompts


def refuse_work_of_old_release(job: Job) -> None:
    """Refuse to finish or repair a job that an older release began.

    That release read some rows in another way, so none of its parts may stand beside a new part.
    """
    release = job.settings.old_release
    if release is None:
        return
    outputs = [job.destination]
    if has_splits(job.destination):
        outputs = [job.destination.child(name) for name in SPLITS]
    if not all(map(_is_finished_and_intact, outputs)):
        why = f"release {release} began it, and only that release can finish or repair it"
        raise another_job(job.destination, why)


def _is_finished_and_intact(output: Target) -> bool:
    try:
        packed = PackedOutput.open(output)
        return not packed.strays() and not any(packed.damage())
    except ArrowpackError:
        return False


def checked_total(job: Job, plan: PartPlan, reports: Sequence[Report]) -> Report:
    """The job's report, from the reports of all parts. It raises if the job must not finish."""
    require_same_content(job.inputs.files, job.inputs.recorded)
    report = plan.total(reports)
    require_few_bad_rows(job, report)
    if job.settings.text is not None and job.settings.split != VALIDATION:
        first_file = job.inputs.files[0].name
        _require_trained_tokens(report, first_file)
        require_prompts(report.row_formats, report.notes, first_file)
    return report


def _require_trained_tokens(report: Report, file_name: str) -> None:
    if not report.tokens_trained:
        raise UnusableOutputError(
            f"None of the {report.sequences:,} sequences from {file_name} has a trained token. "
            "Check that the rows have text or an assistant turn, and that ",
            Arg("seq_length"),
            " leaves room for it.",
        )


def require_few_bad_rows(job: Job, report: Report) -> None:
    """Apply `max_bad_rows` to the whole job. A task can only count the bad rows of its shard."""
    limit = job.inputs.max_bad_rows
    if report.rows_skipped > limit:
        row = report.bad_rows[limit]
        raise InvalidValueError(f"{row.file}: {row.cause}", *over_limit(limit))


def refuse_earlier_truncation(job: Job, report: Report) -> None:
    """Refuse parts that an earlier run truncated, unless this run allows truncation too.

    The stored settings are the same with `overflow="truncate"` and with no `overflow`, because
    parts that cut nothing are the same. So only the report shows the difference.
    """
    options = job.settings.options
    if options.overflow is not None or options.cuts_by_default:
        return
    dropped = report.tokens_dropped + sum(use.total_dropped for use in report.budgets.values())
    if dropped:
        raise ExistsError(
            f"An earlier run truncated rows in {job.destination}, and dropped {dropped:,} tokens.",
            *(" To accept that, pass ", Arg("overflow", "truncate"), "."),
            *(" Or pass ", Arg("overwrite", True), " with another ", Arg("overflow"), "."),
        )
