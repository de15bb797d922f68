"""What a job packs and how, whether it writes one file or a folder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import pyarrow as pa

from arrowpack.errors import Arg, InvalidValueError, UnusableOutputError
from arrowpack.formats.base import Tick
from arrowpack.formats.parquet import PACKS_ROW_GROUP_BYTES, write_parquet
from arrowpack.jobs.pack.global_plan import GlobalPlan
from arrowpack.jobs.pack.parts import Part, Partitioning
from arrowpack.jobs.pack.windowed import Windowed
from arrowpack.jobs.reading.corpus import Corpus
from arrowpack.jobs.reading.ledger import over_limit
from arrowpack.jobs.reading.shards import rows_of_files
from arrowpack.jobs.runner import Runner
from arrowpack.report import Report
from arrowpack.storage.footer import report_entry, with_job
from arrowpack.storage.manifest import Input
from arrowpack.storage.settings import SPLITS, Settings
from arrowpack.storage.target import Target
from arrowpack.util.threads import in_background

_BLOCKS_AHEAD = 6  # most of a window's, so that the next is read while this one is encoded


@dataclass(frozen=True)
class Work:
    corpus: Corpus
    inputs: list[Input]
    settings: Settings
    runner: Runner
    overwrite: bool
    has_split_chats: bool = False
    """Whether some rows are known to give several sequences."""

    def partition(self, scratch: Target) -> Partitioning:
        if self.settings.window is None:
            return GlobalPlan(self.corpus, self.settings, scratch, self.runner)
        return Windowed(self.corpus, self.settings, self.settings.window, self.runner)

    def schema(self, **identity: Any) -> pa.Schema:
        return with_job(self.corpus.roles(self.settings.options).packed, self.settings, **identity)

    def input_rows(self) -> list[tuple[str, int]]:
        """With `row_index`, what `show` needs to find the file and row of a sequence."""
        if self.settings.options.row_index is None or self.has_split_chats:
            return []
        return [(file.name, rows) for file, rows in rows_of_files(self.corpus, self.runner).items()]

    def total(self, partitioning: Partitioning, reports: Sequence[Report]) -> Report:
        report, settings = partitioning.total(reports), self.settings
        self.require_few_bad_rows(report)
        if settings.text is not None and settings.split != SPLITS[1] and not report.tokens_trained:
            raise UnusableOutputError(
                f"None of the {report.sequences:,} sequences from {self.corpus.files[0].name} has "
                "a trained token. Check that the rows have text or an assistant turn, and that ",
                Arg("seq_length"),
                " leaves room for it.",
            )
        return report

    def require_few_bad_rows(self, report: Report) -> None:
        if report.rows_skipped > (limit := self.corpus.read_options.max_bad_rows):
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
