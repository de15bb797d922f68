"""The `prepare` job: the `pack` job, on rows that are tokenised as they are read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, SupportsIndex

from arrowpack.jobs.options import JOB_OPTIONS
from arrowpack.jobs.pack.job import write_output
from arrowpack.jobs.pack.stages import Reading, tokenised
from arrowpack.jobs.pack.transform import as_in_release_2, transform_of
from arrowpack.jobs.pack.work import Work
from arrowpack.jobs.spec import JobSpec
from arrowpack.options import OPTIONS, Options
from arrowpack.report import Report
from arrowpack.storage.destination import earlier_job
from arrowpack.storage.manifest import Manifest, inputs_of
from arrowpack.storage.settings import Settings
from arrowpack.storage.sources import Location, find_files
from arrowpack.text.encoder import Encoder, warn_of_special_tokens
from arrowpack.text.options import TEXT_OPTIONS, TextOptions
from arrowpack.text.tokens.tokenizer import Tokenizer
from arrowpack.util.declare import require_known


def prepare_files(
    source: Location | Iterable[Location],
    destination: Location,
    seq_length: SupportsIndex,
    strategy: str,
    tokenizer: Any,
    given: Mapping[str, Any],
    split_text: bool = True,
) -> Report:
    require_known(given, OPTIONS | JOB_OPTIONS | TEXT_OPTIONS)
    text = TextOptions.parse({name: given[name] for name in given if name in TEXT_OPTIONS})
    others = {name: given[name] for name in given if name not in TEXT_OPTIONS}
    spec = JobSpec.parse(source, destination, seq_length, strategy, others)
    files = find_files(spec.sources, as_text=True)
    inputs = inputs_of(files)  # before any is read, so that a later change shows
    loaded = Tokenizer.load(tokenizer, text.revision, text.trust_remote_code)
    settings, runner = spec.settings(), spec.runner()
    earlier = None if spec.overwrite else earlier_job(spec.destination)
    reading = Reading(files, settings, runner, spec.max_bad_rows)
    rows, encoder = reading.text(loaded, text, _to_resume(earlier, settings, text))
    options = for_text(spec.options, encoder, split_text)
    settings = _resuming(
        earlier, replace(settings, options=options, transform=transform_of(encoder))
    )
    work = Work(tokenised(rows, encoder, options), inputs, settings, runner, spec.overwrite)
    report = write_output(spec, work)
    warn_of_special_tokens(report.sequences_with_special_tokens or 0, text)
    return report


def _to_resume(earlier: Manifest | None, settings: Settings, text: TextOptions) -> dict[str, Any]:
    """The date and the row formats of an earlier job. Another release might detect others."""
    if earlier is None or (stored := earlier.settings.text) is None:
        return {}
    named = {key: name for key, name in stored.items() if key.endswith("_column")}
    is_same = (earlier.settings.columns, named) == (settings.columns, text.named_columns())
    return stored if is_same and not earlier.failed else {"date": stored.get("date")}


def _resuming(earlier: Manifest | None, settings: Settings) -> Settings:
    """A job that release 0.2 began keeps its settings, on which the keys of its parts depend."""
    if earlier is None or not earlier.settings.has_old_rules:
        return settings
    old = replace(settings, transform=as_in_release_2(settings.text or {}))
    is_other = old.difference(replace(earlier.settings, holdout=None, split=None))
    return settings if earlier.failed and is_other else old


def for_text(options: Options, encoder: Encoder, split_text: bool = True) -> Options:
    """Fill in the defaults of the row format."""
    row_format, values = encoder.row_format, options.to_json()
    values.update(carry=encoder.options.keep, group_by=options.group_by or row_format.group_by)
    if split_text and not (options.group_by or options.budgets):
        values["overflow"] = options.overflow or row_format.overflow
    return Options.parse(values.pop("seq_length"), values.pop("strategy"), values)
