"""`JobSpec`: everything that a caller says about a job, checked once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, SupportsIndex

from arrowpack.errors import Arg, InvalidValueError
from arrowpack.jobs.options import JOB_OPTIONS, JobOptions
from arrowpack.jobs.runner import Runner
from arrowpack.options import OPTIONS, Options
from arrowpack.storage.destination import earlier_job, require_usable
from arrowpack.storage.manifest import Manifest
from arrowpack.storage.settings import Settings
from arrowpack.storage.sources import Location, Source, parse_sources
from arrowpack.storage.target import Target
from arrowpack.util.declare import checked, require_known

DEFAULT_SHARD_SIZE = 1 << 25


@dataclass(frozen=True)
class JobSpec(JobOptions):
    sources: list[Source]
    destination: Target
    options: Options

    @classmethod
    def parse(
        cls,
        source: Location | Iterable[Location],
        destination: Location,
        seq_length: SupportsIndex,
        strategy: str,
        given: Mapping[str, Any],
    ) -> JobSpec:
        """`given` holds job options and packing options."""
        require_known(given, OPTIONS | JOB_OPTIONS)
        packing = {name: value for name, value in given.items() if name in OPTIONS}
        options = Options.for_reading_in_order(seq_length, strategy, packing)
        own = checked(JOB_OPTIONS, {name: given[name] for name in given if name in JOB_OPTIONS})
        spec = cls(
            parse_sources(source), Target.of(destination, own.get("scratch")), options, **own
        )
        options.require_one_plan(spec.window)
        if spec.executor is not None and spec.destination.is_one_file:
            raise InvalidValueError(
                f"{spec.destination} is one file, which only one process can write. Give a cluster "
                "or an executor a folder as its destination."
            )
        if spec.holdout is not None and spec.destination.is_one_file:
            raise InvalidValueError(
                Arg("holdout"),
                f" writes two folders, but {spec.destination} is one file. Name a folder.",
            )
        require_usable(spec.sources, spec.destination)
        return spec

    @cached_property
    def earlier(self) -> Manifest | None:
        """The job at the destination, which this one would continue."""
        return None if self.overwrite else earlier_job(self.destination)

    def settings(self) -> Settings:
        shard_size = self.shard_size or max(DEFAULT_SHARD_SIZE, 4 * (self.window or 0))
        settings = Settings(self.options, self.window, shard_size, self.columns)
        if self.earlier is None:
            return settings
        earlier = self.earlier.settings
        return replace(settings, splits_files=earlier.splits_files, rules=earlier.rules)

    def runner(self) -> Runner:
        return Runner(self.workers, self.executor, self.progress)
