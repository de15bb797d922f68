"""The checks of a file job: errors that stop it, and warnings if other options pack better."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowpack.core.columns.digest import keys_of, starts_group
from arrowpack.core.columns.packs import Packs
from arrowpack.core.columns.schema import SEQ_LENGTHS
from arrowpack.core.planning.items import Items
from arrowpack.core.planning.plans import STRATEGIES
from arrowpack.errors import (
    Arg,
    ArrowpackError,
    ExistsError,
    InvalidValueError,
    UnusableOutputError,
    warn,
)
from arrowpack.jobs.job import Job
from arrowpack.jobs.pack.parts import PartPlan
from arrowpack.jobs.reading.changed_files import require_same_content
from arrowpack.jobs.reading.corpus import Corpus
from arrowpack.jobs.reading.stages import over_limit
from arrowpack.options import MAX_SEQ_LENGTH, Options
from arrowpack.report import SPLIT_BEFORE, Report, summed
from arrowpack.storage.destination import another_job, is_finished
from arrowpack.storage.input_names import InputNames, with_full_names
from arrowpack.storage.pack_reader import PackReader
from arrowpack.storage.packed_output import PackedOutput, has_splits
from arrowpack.storage.settings import SPLITS, VALIDATION
from arrowpack.storage.target import Target
from arrowpack.text.rows.empty_prompts import require_prompts
from arrowpack.util.arrays import offsets_of

TO_PACK_AGAIN = " To replace this output, also pass ", Arg("overwrite", True), "."
"""A finished job is refused with other options, so each of its warnings ends with this."""
_ALLOWED_EXCESS = 0.005
_MAX_ITEMS = 1 << 21  # a larger histogram is scaled down
_BASE = MAX_SEQ_LENGTH + 1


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


def refuse_tokenising_to_plan(job: Job, corpus: Corpus) -> None:
    """A chat may give several sequences, so their numbers follow only from all earlier chats."""
    if job.task is None or job.settings.options.row_index is None or not corpus.adds_sequences:
        return
    raise InvalidValueError(
        *("To number these chats for ", Arg("row_index"), ", each ", Arg("task")),
        " would have to tokenise them all. Leave one of the two out. To trace a sequence to its ",
        *("row, you can ", Arg("keep"), " a column of ids."),
    )


def checked_total(job: Job, plan: PartPlan, reports: Sequence[Report]) -> Report:
    """The report to store, from the reports of all parts. It raises if the job must not finish."""
    require_same_content(job.inputs.files, job.inputs.recorded)
    report = plan.total(reports)
    require_few_bad_rows(job, report)
    split_before = (job.settings.repacked or {}).get("sequences_split")
    if split_before and job.settings.split != VALIDATION:
        report = replace(report, notes=report.notes | {SPLIT_BEFORE: split_before})
    if job.settings.text is not None and job.settings.split != VALIDATION:
        first_file = job.inputs.files[0].name
        _require_trained_tokens(report, first_file)
        require_prompts(report.row_formats, report.notes, first_file)
    return InputNames.of(job.inputs.files).shortened(report)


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
        row = with_full_names(report, job.inputs.files).bad_rows[limit]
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


def warn_of_empty_splits(job: Job) -> None:
    folders = [job.destination.child(name) for name in SPLITS]
    if not all(map(is_finished, folders)):  # other tasks are still to come
        return
    reports = [PackedOutput.open(folder).report for folder in folders]
    total = summed(reports, job.settings.options)
    for folder, report in zip(folders, reports, strict=True):
        if total.packs and not report.packs:
            warn(
                f"{folder} has no packs: ",
                Arg("holdout", job.settings.holdout),
                f" gave it none of the {total.sequences:,} sequences. Choose another share.",
                *TO_PACK_AGAIN,
            )


def warn_of_windows(packed: PackedOutput, shards: int) -> None:
    """Warn if one plan for all rows would give clearly fewer packs than the windows gave."""
    settings = packed.settings
    options = settings.options
    report = packed.report
    if settings.window is None or report.lower_bound is not None:
        return
    if options.share_prefixes:  # what one plan would share can't be told from the output
        return
    packs = report.packs
    floor = report.tokens_out / options.seq_length
    if options.keeps_order or options.budgets or not _is_excess(packs, shards, floor):
        return
    fewest = _packs_in_one_plan(_histogram(packed), options)
    if _is_excess(packs, shards, fewest):
        warn(
            f"Planning a window at a time gave {packs:,} packs, {packs / fewest - 1:.1%} more than "
            f"the {fewest:,} of one plan for all rows. To get those, pass ",
            Arg("window", "all"),
            ".",
            *TO_PACK_AGAIN,
        )


def _is_excess(packs: int, shards: int, fewest: float) -> bool:
    # The last pack of each shard may be almost empty, whatever the window.
    return packs - fewest > max(_ALLOWED_EXCESS * fewest, shards)


def _histogram(packed: PackedOutput) -> Counter[int]:
    """How many items have each `size * _BASE + pieces`. An item is a piece or a group."""
    options = packed.settings.options
    key = options.group_by
    reader = PackReader.of(packed)
    counts = Counter[int]()
    for _, _, table in reader.batches(reader.units(), [key or SEQ_LENGTHS, SEQ_LENGTHS]):
        packs = Packs(table.select([SEQ_LENGTHS]))
        starts = np.ones(len(packs.lengths), np.bool_)
        if key is not None:
            starts = starts_group(keys_of(pa.table({key: pc.list_flatten(table[key])}), key))
            starts[packs.offsets[:-1]] = True
        edges = np.append(np.flatnonzero(starts), len(starts))
        sizes = np.diff(offsets_of(options.sizes(packs.lengths))[edges])
        codes, times = np.unique(sizes * _BASE + np.diff(edges), return_counts=True)
        counts.update(dict(zip(codes.tolist(), times.tolist(), strict=True)))
    return counts


def _packs_in_one_plan(histogram: Counter[int], options: Options) -> int:
    codes, counts = np.array(sorted(histogram.items()), np.int64).T
    scale = min(_MAX_ITEMS / counts.sum(), 1)
    ends = np.round(offsets_of(counts) * scale).astype(np.int64)
    sizes, pieces = np.divmod(np.repeat(codes, ends[1:] - ends[:-1]), _BASE)
    items = Items(sizes, options.capacity_units, options.max_pieces, pieces, quick=True)
    return round(STRATEGIES[options.strategy](items).packs / scale)
