"""Running a job: into one file, or into a folder of parts that can be resumed."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from arrowpack.errors import (
    Arg,
    ExistsError,
    InvalidTypeError,
    InvalidValueError,
    UnusableOutputError,
)
from arrowpack.formats.base import File
from arrowpack.formats.parquet import require_writable, stored_schema, write_parquet
from arrowpack.jobs.corpus import Corpus
from arrowpack.jobs.pack.advice import warn_of_windows
from arrowpack.jobs.pack.global_plan import GlobalPlan
from arrowpack.jobs.pack.parts import Part, Partitioning
from arrowpack.jobs.pack.windowed import Windowed
from arrowpack.jobs.runner import Runner, Task, Tick
from arrowpack.jobs.spec import JobSpec
from arrowpack.jobs.text import TextStep
from arrowpack.report import OnReport, Report, deliver_report, summed
from arrowpack.storage.destination import (
    another_job,
    discard,
    is_one_file,
    locked,
    remove_parts,
    resume_or_start,
)
from arrowpack.storage.footer import read_footer, report_entry, with_job
from arrowpack.storage.manifest import (
    Input,
    Manifest,
    PartRecord,
    checksum,
    digest,
    inputs_of,
    part_name,
)
from arrowpack.storage.packed import PackedOutput
from arrowpack.storage.settings import Settings
from arrowpack.storage.sources import find_files
from arrowpack.util.threads import in_background

_BLOCKS_AHEAD = 6  # most of a window's, so that the next is read while this one is encoded


def run_job(spec: JobSpec, files: list[File] | None = None, text: TextStep | None = None) -> Report:
    settings, runner, path = spec.settings(text), spec.runner(), spec.destination
    files = files or find_files(spec.sources)
    inputs = inputs_of(files)  # before any is read, so that a later change shows
    corpus = Corpus.open(files, spec.columns, text, runner, settings.split_size)
    require_writable(corpus.roles(spec.options).packed)
    job = _Job(corpus, inputs, settings, runner, spec.overwrite)
    report = job.to_file(path) if is_one_file(path) else job.to_folder(path)
    shards = len(corpus.shards(settings.shard_size))
    warn_of_windows(PackedOutput.open(path), len(spec.sources), shards)
    deliver_report(report, spec.options, None)
    return report


class _Finished(NamedTuple):
    file: PartRecord
    key: str
    report: Report


@dataclass(frozen=True)
class _Job:
    corpus: Corpus
    inputs: list[Input]
    settings: Settings
    runner: Runner
    overwrite: bool

    def to_file(self, path: Path) -> Report:
        """The packs that a folder would hold, in the same order."""
        inputs = digest([item.to_json() for item in self.inputs])
        with locked(path, inside=False) as scratch:
            if path.exists() and (report := self._earlier_report(path, inputs)):
                return report
            partitioning = self._partition(scratch)
            parts, reports = partitioning.parts(range(len(partitioning.keys))), list[Report]()
            with self.runner.stage("Packing", sum(part.size for part in parts)) as tick:
                write_parquet(
                    path,
                    self._schema(inputs=inputs),
                    in_background(_chained(parts, tick, reports.append), _BLOCKS_AHEAD),
                    lambda: report_entry(self._total(partitioning, reports)),
                )
            return partitioning.total(reports)

    def _earlier_report(self, path: Path, inputs: str) -> Report | None:
        """The report in an existing file if this same job wrote it; None if it may be replaced."""
        earlier = read_footer(path)
        if earlier is None:
            raise ExistsError(
                f"{path} exists, and arrowpack didn't write it. Move it, or choose another name."
            )
        if self.overwrite:
            return None
        changed = "its inputs were different, or have changed" if earlier.inputs != inputs else None
        if difference := self.settings.difference(earlier.settings) or changed:
            raise another_job(path, difference)
        return earlier.report

    def to_folder(self, folder: Path) -> Report:
        with locked(folder, inside=True) as scratch:
            self.runner.scratch, job = scratch, Manifest(self.settings, self.inputs)
            manifest = resume_or_start(folder, job, self.overwrite)
            try:
                return self._complete(
                    folder, manifest, bool(job.input_difference(manifest)), scratch
                )
            except (InvalidValueError, InvalidTypeError) as error:
                if isinstance(error, UnusableOutputError) or not any(folder.glob("part-*.parquet")):
                    discard(folder, manifest)
                    raise
                replace(manifest, report=None, failed=True).save(folder)
                kept = " The finished parts are kept: after the fix, run the same command again."
                raise type(error)(*error.parts, kept) from None

    def _complete(
        self, folder: Path, manifest: Manifest, inputs_changed: bool, scratch: Path
    ) -> Report:
        found = self._intact_parts(folder, manifest)
        if manifest.report is not None and found.keys() == manifest.parts.keys():
            return manifest.report
        manifest.report = None
        partitioning = self._partition(scratch)
        count = len(partitioning.keys)
        names = [part_name(number, count) for number in range(count)]
        keys = dict(zip(names, partitioning.keys, strict=True))
        origins = partitioning.origins({one.path: one for one in self.inputs})
        planned = dict(zip(names, origins, strict=True))
        done = {
            name: part
            for name, part in found.items()
            if keys.get(name) == part.key
            and manifest.origins.get(name, None if inputs_changed else planned[name])
            == planned[name]
            and self._has_our_columns(folder / name)
        }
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
        manifest.inputs, manifest.origins, manifest.failed = self.inputs, planned, False
        save()
        missing = [number for number, name in enumerate(names) if name not in done]
        tasks, seq_length = [], self.settings.options.seq_length
        for number, part in zip(missing, partitioning.parts(missing), strict=True):
            key, path = partitioning.keys[number], folder / names[number]
            work = partial(_write_part, part, path, self._schema(part=key), key, seq_length)
            tasks.append(Task(work, part.size))
        self.runner.run("Packing", tasks, record)

        manifest.report = report = self._total(partitioning, [done[name].report for name in names])
        save()
        return report

    @cached_property
    def _stored_schema(self) -> pa.Schema:
        return stored_schema(self._schema())

    def _has_our_columns(self, path: Path) -> bool:
        """A fix in one file can change a column's type in all parts."""
        return bool(self._stored_schema.equals(pq.read_schema(path)))

    def _intact_parts(self, folder: Path, manifest: Manifest) -> dict[str, _Finished]:
        paths = sorted(folder.glob("part-*.parquet"))
        tasks = [Task(partial(_examine, path), path.stat().st_size) for path in paths]
        return {
            part.file.name: part
            for part in self.runner.run("Checking", tasks)
            if part is not None and manifest.parts.get(part.file.name, part.file) == part.file
        }

    def _total(self, partitioning: Partitioning, reports: Sequence[Report]) -> Report:
        report = partitioning.total(reports)
        if self.settings.text is not None and not report.tokens_trained:
            raise UnusableOutputError(
                f"None of the {report.sequences:,} sequences from {self.corpus.files[0].name} has "
                "a trained token. Check that the rows have text or an assistant turn, and that ",
                Arg("seq_length"),
                " leaves room for it.",
            )
        return report

    def _partition(self, scratch: Path) -> Partitioning:
        if self.settings.window is None:
            return GlobalPlan(self.corpus, self.settings, scratch, self.runner)
        return Windowed(self.corpus, self.settings, self.settings.window, self.runner)

    def _schema(self, **identity: str) -> pa.Schema:
        return with_job(self.corpus.roles(self.settings.options).packed, self.settings, **identity)


def _chained(parts: Sequence[Part], tick: Tick, on_report: OnReport) -> Iterator[pa.RecordBatch]:
    for part in parts:
        yield from part.batches(tick, on_report)


def _write_part(
    part: Part, path: Path, schema: pa.Schema, key: str, seq_length: int, tick: Tick
) -> _Finished:
    reports: list[Report] = []
    batches = in_background(part.batches(tick, reports.append), _BLOCKS_AHEAD)
    write_parquet(path, schema, batches, lambda: report_entry(summed(reports, seq_length)))
    return _finished(path, key, summed(reports, seq_length))


def _examine(path: Path, tick: Tick) -> _Finished | None:
    tick(path.stat().st_size, 0)
    footer = read_footer(path)
    if footer is None or footer.part is None:
        return None
    return _finished(path, footer.part, footer.report)


def _finished(path: Path, key: str, report: Report) -> _Finished:
    with path.open("rb") as file:
        record = PartRecord(path.name, path.stat().st_size, checksum(file), report.packs)
    return _Finished(record, key, report)
