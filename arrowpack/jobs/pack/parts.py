"""The interface between a job and the two ways to divide it into parts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import pyarrow as pa

from arrowpack.report import OnReport, Report
from arrowpack.sources.base import Tick
from arrowpack.storage.manifest import Input


class Part(Protocol):
    """Packs that a worker can make by itself."""

    @property
    def size(self) -> int: ...

    def batches(self, tick: Tick, on_report: OnReport) -> Iterator[pa.RecordBatch]: ...


class Partitioning(Protocol):
    """A job's output, as parts."""

    keys: list[str]
    """A digest of what each part holds. A file with the same key is reused."""

    def origins(self, inputs: Mapping[str, Input]) -> list[str]:
        """For each part, a digest that changes if its input does. Keys don't: files can move."""

    def parts(self, numbers: Sequence[int]) -> list[Part]:
        """Prepare these parts for writing."""

    def total(self, reports: Sequence[Report]) -> Report:
        """The job's report, from those of all parts."""
