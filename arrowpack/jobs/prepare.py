"""The `prepare` job: the `pack` job, on rows that are tokenised as they are read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, SupportsIndex

from arrowpack.jobs.options import JOB_OPTIONS
from arrowpack.jobs.pack.job import run_job
from arrowpack.jobs.spec import JobSpec
from arrowpack.jobs.text import TextStep, detect_encoder
from arrowpack.options import OPTIONS, Options
from arrowpack.report import Report
from arrowpack.storage.sources import Location, find_files
from arrowpack.text.encoder import PAIR, Encoder, warn_of_special_tokens
from arrowpack.text.options import TEXT_OPTIONS, TextOptions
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
    encoder = keeping_named_columns(
        detect_encoder(files, tokenizer, text, spec.columns), spec.options
    )
    spec = replace(spec, options=for_text(spec.options, encoder, split_text))
    report = run_job(spec, files, TextStep(encoder, spec.options))
    warn_of_special_tokens(report.sequences_with_special_tokens or 0, text)
    return report


def keeping_named_columns(encoder: Encoder, options: Options) -> Encoder:
    """`carry`, `budgets` and `group_by` may name a column of the source."""
    named = [*encoder.options.keep, *options.carry, *dict(options.budgets)]
    if options.group_by and not (options.group_by == PAIR and encoder.row_format.name == "pairs"):
        named.append(options.group_by)
    return replace(encoder, options=replace(encoder.options, keep=tuple(dict.fromkeys(named))))


def for_text(options: Options, encoder: Encoder, split_text: bool = True) -> Options:
    """With the defaults that depend on the row format."""
    values = {**options.to_json(), "carry": encoder.options.keep}
    if encoder.row_format.name == "pairs":
        values["group_by"] = options.group_by or PAIR
    if (
        split_text
        and encoder.row_format.name == "text"
        and not (options.group_by or options.budgets)
    ):
        values["overflow"] = options.overflow or "split"
    return Options.parse(values.pop("seq_length"), values.pop("strategy"), values)
