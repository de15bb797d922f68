"""`Job`: the inputs, the settings and the runner that a caller's arguments give, checked once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, SupportsIndex

from arrowpack.errors import Arg, InvalidValueError
from arrowpack.jobs.inputs import Inputs
from arrowpack.jobs.options import DEFAULT_SHARD_SIZE, JOB_OPTIONS, JobOptions
from arrowpack.jobs.runner import Runner
from arrowpack.options import OPTIONS, Options
from arrowpack.sources.listing import Location, find_files, parse_sources
from arrowpack.storage.destination import earlier_job, require_usable
from arrowpack.storage.manifest import Manifest, inputs_of
from arrowpack.storage.settings import Settings
from arrowpack.storage.target import Target
from arrowpack.util.declare import checked, require_known


@dataclass(frozen=True)
class Job:
    """The inputs and the settings decide the output. The runner decides only its speed."""

    inputs: Inputs
    settings: Settings
    runner: Runner
    destination: Target
    overwrite: bool
    earlier: Manifest | None
    """The job at the destination, which this one would continue."""

    @classmethod
    def parse(
        cls,
        source: Location | Iterable[Location],
        destination: Location,
        seq_length: SupportsIndex,
        strategy: str,
        given: Mapping[str, Any],
        is_text: bool = False,
    ) -> Job:
        """`given` holds job options and packing options. No row is read yet."""
        require_known(given, OPTIONS | JOB_OPTIONS)
        packing = {name: given[name] for name in given if name in OPTIONS}
        others = {name: given[name] for name in given if name in JOB_OPTIONS}
        options = Options.for_reading_in_order(seq_length, strategy, packing)
        chosen = JobOptions(**checked(JOB_OPTIONS, others))
        sources = parse_sources(source)
        target = Target.of(destination, chosen.scratch)
        options.require_one_plan(chosen.window)
        if target.is_one_file:
            _require_one_writer(chosen, target)
        require_usable(sources, target)

        files = find_files(sources, is_text)
        inputs = Inputs(files, chosen.max_bad_rows, inputs_of(files))
        earlier = None if chosen.overwrite else earlier_job(target)
        settings = _settings(options, chosen, earlier)
        runner = Runner(chosen.workers, chosen.executor, chosen.progress)
        return cls(inputs, settings, runner, target, chosen.overwrite, earlier)


def _settings(options: Options, chosen: JobOptions, earlier: Manifest | None) -> Settings:
    shard_size = chosen.shard_size or max(DEFAULT_SHARD_SIZE, 4 * (chosen.window or 0))
    settings = Settings(options, chosen.window, shard_size, chosen.columns, holdout=chosen.holdout)
    if earlier is None:
        return settings
    began = earlier.settings
    return replace(settings, splits_files=began.splits_files, rules=began.rules)


def _require_one_writer(chosen: JobOptions, file: Target) -> None:
    if chosen.executor is not None:
        raise InvalidValueError(
            f"{file} is one file, which only one process can write. Give a cluster or an executor "
            "a folder as its destination."
        )
    if chosen.holdout is not None:
        raise InvalidValueError(
            Arg("holdout"), f" writes two folders, but {file} is one file. Name a folder."
        )
