"""A part of a job's output: how a plan describes it, and how a task writes it.

PartPlan.parts --> Part --PartPlan.contents--> PartContent --write_part--> FinishedPart
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, NamedTuple, Protocol

import pyarrow as pa

from arrowpack.options import Options
from arrowpack.report import OnReport, Report, summed
from arrowpack.sources.base import Tick, reading
from arrowpack.sources.parquet import PACKS_ROW_GROUP_BYTES, write_parquet
from arrowpack.storage.footer import read_footer, report_entry
from arrowpack.storage.input_names import InputNames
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
    """A digest of the input files that go into the part, with their names and times."""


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
    content: PartContent,
    path: Target,
    schema: pa.Schema,
    key: str,
    options: Options,
    names: InputNames,
    tick: Tick,
) -> FinishedPart:
    """The task that makes one part. The file appears whole or not at all."""

    def total(reports: Sequence[Report]) -> Report:
        return names.shortened(summed(reports, options))

    with path.create() as file:
        report = write_packs(file, schema, [content], total, tick)
        record = PartRecord.of(path.name, file, report.packs)
    return FinishedPart(record, key, report)


def read_part(path: Target, receipt: PartRecord | None = None) -> FinishedPart | None:
    """A part that another run wrote. None if the file is damaged, or isn't a part.

    All of the file is read for its checksum, unless that run's `receipt` has it.
    """
    footer = read_footer(path)
    if footer is None or footer.part is None:
        return None
    [file] = path.files()
    record = receipt
    if record is None or record.size != file.size:
        with reading(file), file.open() as stream:
            record = PartRecord.of(path.name, stream, footer.report.packs)
    return FinishedPart(record, footer.part, footer.report, footer.schema)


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
