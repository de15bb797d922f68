"""A part of a job's output: how a plan describes it, and how a task writes it.

PartPlan.parts --> Part --PartPlan.contents--> PartContent --write_part--> FinishedPart
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import BinaryIO, NamedTuple, Protocol

import pyarrow as pa

from arrowpack.options import Options
from arrowpack.report import OnReport, Report, summed
from arrowpack.sources.base import Tick
from arrowpack.sources.parquet import PACKS_ROW_GROUP_BYTES, write_parquet
from arrowpack.storage.footer import report_entry
from arrowpack.storage.manifest import PartRecord
from arrowpack.storage.target import Target
from arrowpack.util.threads import in_background

_BLOCKS_AHEAD = 6  # most of a window, so that the next window is read while this one is encoded


class Part(NamedTuple):
    """One file that the output must have."""

    number: int
    name: str
    key: str
    """A digest of what the file must hold. It stays the same if the input files are moved."""
    origin: str
    """A digest of the input files that go into the part, with their paths and times."""


class PartContent(Protocol):
    """All that a worker needs to make the packs of one part. It must pickle."""

    @property
    def size(self) -> int:
        """The part's share of the progress bar."""

    def batches(self, tick: Tick, on_report: OnReport) -> Iterator[pa.RecordBatch]:
        """The packs. `on_report` gets their report after the last batch."""


class PartPlan(Protocol):
    """How a job's output is divided into parts."""

    parts: list[Part]

    def contents(self, parts: Sequence[Part]) -> list[PartContent]:
        """Prepare the given parts for writing. They can be any selection of `self.parts`."""

    def total(self, reports: Sequence[Report]) -> Report:
        """The job's report, from the reports of all parts."""


class FinishedPart(NamedTuple):
    """A complete file in the output folder."""

    record: PartRecord
    key: str
    report: Report
    schema: pa.Schema | None = None
    """The stored schema, if an earlier run wrote the file."""


def write_part(
    content: PartContent, path: Target, schema: pa.Schema, key: str, options: Options, tick: Tick
) -> FinishedPart:
    """The task that makes one part. The file appears whole or not at all."""
    with path.create() as file:
        report = write_packs(file, schema, [content], partial(summed, options=options), tick)
        record = PartRecord.of(path.name, file, report.packs)
    return FinishedPart(record, key, report)


def write_packs(
    file: BinaryIO,
    schema: pa.Schema,
    contents: Sequence[PartContent],
    total: Callable[[Sequence[Report]], Report],
    tick: Tick,
) -> Report:
    """Write the packs as Parquet. `total` joins their reports into the one that the footer gets."""
    reports: list[Report] = []
    batches = (batch for content in contents for batch in content.batches(tick, reports.append))
    write_parquet(
        file,
        schema,
        in_background(batches, _BLOCKS_AHEAD),
        lambda: report_entry(total(reports)),
        PACKS_ROW_GROUP_BYTES,
    )
    return total(reports)
