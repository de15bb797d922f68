"""Writing a folder of parts, and resuming from the parts that are finished."""

from __future__ import annotations

import time
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from arrowpack.errors import InvalidTypeError, InvalidValueError, UnusableOutputError
from arrowpack.jobs.job import Job
from arrowpack.jobs.pack import writing
from arrowpack.jobs.pack.parts import Part
from arrowpack.jobs.reading.corpus import Corpus
from arrowpack.jobs.runner import Runner, Task
from arrowpack.notes import SPLIT_CHATS
from arrowpack.options import Options
from arrowpack.report import Report, summed
from arrowpack.sources.base import Tick, reading
from arrowpack.sources.parquet import stored_schema
from arrowpack.storage.claim import Claim, claimed
from arrowpack.storage.destination import discard, find_earlier, remove_parts, resume_or_start
from arrowpack.storage.footer import read_footer
from arrowpack.storage.manifest import PART, Manifest, PartRecord, part_name
from arrowpack.storage.target import Target


class _Finished(NamedTuple):
    file: PartRecord
    key: str
    report: Report
    schema: pa.Schema | None = None
    """Of a part that an earlier run wrote."""


def write_folder(job: Job, corpus: Corpus, has_split_chats: bool = False) -> Report:
    """`has_split_chats` says that rows of the other split gave several sequences."""
    folder = job.destination
    new = Manifest(job.settings, list(job.inputs.recorded))
    if folder.scheme:  # a job that will be refused must not stop the one that is running
        find_earlier(folder, new, job.overwrite)
    with claimed(folder, inside=True) as claim:
        job.runner.claim = claim
        manifest = resume_or_start(folder, new, job.overwrite)
        try:
            found = _intact_parts(folder, manifest, job.runner)
            if manifest.report and found.keys() == manifest.parts.keys():
                folder.mark_finished()  # the job may have stopped just before this step
                return manifest.report
            return _complete(job, corpus, manifest, found, claim, has_split_chats)
        except (InvalidValueError, InvalidTypeError) as error:
            has_parts = any(map(PART.fullmatch, folder.sizes()))
            if isinstance(error, UnusableOutputError) or not has_parts:
                discard(folder, manifest)
                raise
            folder.mark_unfinished()
            replace(manifest, report=None, failed=True).save(folder)
            kept = " The finished parts are kept: after the fix, run the same command again."
            raise type(error)(*error.parts, kept) from None


def _complete(
    job: Job,
    corpus: Corpus,
    manifest: Manifest,
    found: dict[str, _Finished],
    claim: Claim,
    has_split_chats: bool,
) -> Report:
    """Keep the found parts that are still right, and make the others."""
    folder = job.destination
    inputs = list(job.inputs.recorded)
    inputs_changed = bool(Manifest(job.settings, inputs).input_difference(manifest))
    manifest.report = None
    partitioning = writing.partition(job, corpus, claim.scratch)
    count = len(partitioning.keys)
    names = [part_name(number, count) for number in range(count)]
    keys = dict(zip(names, partitioning.keys, strict=True))
    origins = partitioning.origins({item.path: item for item in inputs})
    planned = dict(zip(names, origins, strict=True))
    schema = stored_schema(writing.packed_schema(job, corpus))
    done = {
        name: part
        for name, part in found.items()
        if keys.get(name) == part.key
        and manifest.origins.get(name, None if inputs_changed else planned[name]) == planned[name]
        and schema.equals(part.schema)  # a fix in one file can change a column's type in all parts
    }
    next_save = 0.0

    def save() -> None:
        nonlocal next_save
        started = time.monotonic()
        claim.require_held()
        manifest.parts = {name: part.file for name, part in done.items()}
        manifest.save(folder)
        # A long manifest is saved less often. Parts that it misses are found by their footers.
        next_save = started + 20 * (time.monotonic() - started)

    def record(part: _Finished) -> None:
        done[part.file.name] = part
        if time.monotonic() >= next_save:
            save()

    folder.mark_unfinished()
    remove_parts(folder, manifest, keep=list(done))
    manifest.inputs = inputs
    manifest.origins = planned
    manifest.failed = False
    save()
    missing = [number for number, name in enumerate(names) if name not in done]
    tasks = []
    for number, part in zip(missing, partitioning.parts(missing), strict=True):
        key = partitioning.keys[number]
        path = folder.child(names[number])
        own_schema = writing.packed_schema(job, corpus, part=key)
        write = partial(_write_part, part, path, own_schema, key, job.settings.options)
        tasks.append(Task(write, part.size))
    job.runner.run("Packing", tasks, record)

    report = writing.checked_total(job, partitioning, [done[name].report for name in names])
    manifest.columns = schema.names
    has_split_chats |= SPLIT_CHATS in report.notes
    manifest.input_rows = [] if has_split_chats else writing.input_rows(job, corpus)
    manifest.report = report
    save()
    folder.mark_finished()
    return report


def _write_part(
    part: Part, path: Target, schema: pa.Schema, key: str, options: Options, tick: Tick
) -> _Finished:
    with path.create() as file:
        report = writing.write_packs(file, schema, [part], partial(summed, options=options), tick)
        return _Finished(PartRecord.of(path.name, file, report.packs), key, report)


def _intact_parts(folder: Target, manifest: Manifest, runner: Runner) -> dict[str, _Finished]:
    tasks = [
        Task(partial(_examine, folder.child(name), size), size)
        for name, size in folder.sizes().items()
        if PART.fullmatch(name)
    ]
    return {
        part.file.name: part
        for part in runner.run("Checking", tasks)
        if part is not None and _is_listed(part.file, manifest)
    }


def _is_listed(found: PartRecord, manifest: Manifest) -> bool:
    """True if the part matches the manifest, or is not listed yet."""
    listed = manifest.parts.get(found.name, found)
    return (listed.size, listed.sha256, listed.packs) == (found.size, found.sha256, found.packs)


def _examine(path: Target, size: int, tick: Tick) -> _Finished | None:
    tick(size, 0)
    footer = read_footer(path)
    if footer is None or footer.part is None:
        return None
    with reading(file := path.files()[0]), file.open() as stream:
        record = PartRecord.of(path.name, stream, footer.report.packs)
    return _Finished(record, footer.part, footer.report, footer.schema)
