"""Carrying a job out: into one file, or into a folder of parts that can be resumed."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from arrowpack.columns.schema import FORMAT_VERSION, require_known_format
from arrowpack.errors import ExistsError, InvalidTypeError, InvalidValueError
from arrowpack.files.corpus import Corpus, naming
from arrowpack.files.destination import another_job, claimed, discard, remove_parts, resume_or_start
from arrowpack.files.manifest import Manifest, Settings, Written, digest, inputs_of, part_name
from arrowpack.files.parts import ByShard, Division, Part
from arrowpack.files.runner import Runner, Task, Tick
from arrowpack.files.whole import AsAWhole
from arrowpack.files.writer import JOB_KEY, REPORT_KEY, checksum, read_footer, write_parquet
from arrowpack.report import OnReport, Report, report_from_json, summed
from arrowpack.threads import in_background

_BLOCKS_AHEAD = 6  # most of a window's, so that the next is read while this one is encoded


class _Finished(NamedTuple):
    file: Written
    key: str
    report: Report


@dataclass(frozen=True)
class Job:
    corpus: Corpus
    settings: Settings
    runner: Runner
    overwrite: bool

    def to_file(self, path: Path) -> Report:
        """The packs that a folder would hold, in the same order."""
        inputs = digest([vars(item) for item in inputs_of(self.corpus.files)])
        with claimed(path, inside=False) as scratch:
            if path.exists() and (report := self._earlier_report(path, inputs)):
                return report
            division = self._divide(scratch)
            parts, reports = division.parts(range(len(division.keys))), list[Report]()
            with self.runner.stage("Packing", sum(part.size for part in parts)) as tick:
                write_parquet(
                    path,
                    self._schema(inputs=inputs),
                    in_background(_chained(parts, tick, reports.append), _BLOCKS_AHEAD),
                    lambda: {REPORT_KEY: asdict(division.total(reports))},
                )
            return division.total(reports)

    def _earlier_report(self, path: Path, inputs: str) -> Report | None:
        """The report in an existing file if this same job wrote it; None if it may be replaced."""
        earlier = read_job(path)
        if earlier is None or earlier.report is None:
            raise ExistsError(
                f"{path} exists, and arrowpack didn't write it. Move it, or choose another name."
            )
        if self.overwrite:
            return None
        changed = "its inputs were others, or have changed" if earlier.inputs != inputs else None
        if difference := self.settings.difference(earlier.settings) or changed:
            raise another_job(path, difference)
        return earlier.report

    def to_folder(self, folder: Path) -> Report:
        with claimed(folder, inside=True) as scratch:
            job = Manifest(self.settings, inputs_of(self.corpus.files))
            manifest = resume_or_start(folder, job, self.overwrite)
            try:
                return self._complete(folder, manifest, scratch)
            except (InvalidValueError, InvalidTypeError):
                # Any remedy changes the input or the options, so these parts can't be resumed.
                discard(folder, manifest)
                raise

    def _complete(self, folder: Path, manifest: Manifest, scratch: Path) -> Report:
        found = self._intact_parts(folder, manifest)
        if manifest.report is not None and found.keys() == manifest.parts.keys():
            return manifest.report
        manifest.report = None
        division = self._divide(scratch)
        names = [part_name(number, len(division.keys)) for number in range(len(division.keys))]
        keys = dict(zip(names, division.keys, strict=True))
        done = {name: part for name, part in found.items() if keys.get(name) == part.key}
        next_save = 0.0

        def save() -> None:
            nonlocal next_save
            started = time.monotonic()
            manifest.parts = {name: part.file for name, part in done.items()}
            manifest.save(folder)
            # A long manifest is saved less often. Parts that it misses are found by their footers.
            next_save = started + 20 * (time.monotonic() - started)

        def record(part: _Finished) -> None:
            done[part.file.name] = part
            if time.monotonic() >= next_save:
                save()

        remove_parts(folder, manifest, keep=list(done))
        save()
        missing = [number for number, name in enumerate(names) if name not in done]
        tasks = []
        for number, part in zip(missing, division.parts(missing), strict=True):
            schema = self._schema(part=division.keys[number])
            tasks.append(
                Task(partial(_write_part, part, folder / names[number], schema), part.size)
            )
        self.runner.run("Packing", tasks, record)

        manifest.report = report = division.total([done[name].report for name in names])
        save()
        return report

    def _intact_parts(self, folder: Path, manifest: Manifest) -> dict[str, _Finished]:
        paths = sorted(folder.glob("part-*.parquet"))
        tasks = [Task(partial(_examine, path), path.stat().st_size) for path in paths]
        return {
            part.file.name: part
            for part in self.runner.run("Checking", tasks)
            if part is not None and manifest.parts.get(part.file.name, part.file) == part.file
        }

    def _divide(self, scratch: Path) -> Division:
        if self.settings.window is None:
            return AsAWhole(self.corpus, self.settings, scratch, self.runner)
        return ByShard(self.corpus, self.settings, self.settings.window, self.runner)

    def _schema(self, **identity: str) -> pa.Schema:
        schema = self.corpus.roles(self.settings.options).packed
        job = {"format_version": FORMAT_VERSION, "options": self.settings.to_json(), **identity}
        return schema.with_metadata({**schema.metadata, JOB_KEY: json.dumps(job)})


class Recorded(NamedTuple):
    """What the footer of a packed file says."""

    settings: Settings
    inputs: str | None
    part: str | None
    report: Report | None


def read_job(path: Path) -> Recorded | None:
    job: Any = read_footer(path, JOB_KEY)
    if not isinstance(job, dict) or not isinstance(job.get("format_version"), int):
        return None
    with naming(str(path)):
        require_known_format(job["format_version"])
    try:
        report = read_footer(path, REPORT_KEY)
        settings = Settings.from_json(job["options"])
        return Recorded(
            settings, job.get("inputs"), job.get("part"), report and report_from_json(report)
        )
    except (KeyError, TypeError, ValueError):
        return None


def _chained(parts: Sequence[Part], tick: Tick, on_report: OnReport) -> Iterator[pa.RecordBatch]:
    for part in parts:
        yield from part.batches(tick, on_report)


def _write_part(part: Part, path: Path, schema: pa.Schema, tick: Tick) -> _Finished:
    job = json.loads(schema.metadata[JOB_KEY.encode()])
    reports: list[Report] = []
    total = partial(summed, reports, job["options"]["seq_length"])
    batches = in_background(part.batches(tick, reports.append), _BLOCKS_AHEAD)
    write_parquet(path, schema, batches, lambda: {REPORT_KEY: asdict(total())})
    return _finished(path, job["part"], total())


def _examine(path: Path, tick: Tick) -> _Finished | None:
    tick(path.stat().st_size, 0)
    job = read_job(path)
    if job is None or job.part is None or job.report is None:
        return None
    return _finished(path, job.part, job.report)


def _finished(path: Path, key: str, report: Report) -> _Finished:
    return _Finished(
        Written(path.name, path.stat().st_size, checksum(path), report.packs), key, report
    )
