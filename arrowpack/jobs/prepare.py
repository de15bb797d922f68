"""The `prepare` job: the `pack` job, on rows that are tokenised as they are read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, SupportsIndex

from arrowpack.jobs.options import JOB_OPTIONS
from arrowpack.jobs.pack.job import run_job
from arrowpack.jobs.pack.tokenise import Tokenise, new_encoder
from arrowpack.jobs.spec import JobSpec
from arrowpack.options import OPTIONS, Options
from arrowpack.report import Report
from arrowpack.storage.destination import earlier_settings
from arrowpack.storage.sources import Location, find_files
from arrowpack.text.encoder import Encoder, warn_of_special_tokens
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
    encoder = new_encoder(files, tokenizer, text, spec.columns, _format_to_resume(spec, text))
    encoder = keeping_named_columns(encoder, spec.options)
    spec = replace(spec, options=for_text(spec.options, encoder, split_text))
    report = run_job(spec, files, Tokenise(encoder, spec.options))
    warn_of_special_tokens(report.sequences_with_special_tokens or 0, text)
    return report


def _format_to_resume(spec: JobSpec, text: TextOptions) -> str | None:
    """The row format of the job at the destination. A later release might detect another."""
    earlier = None if spec.overwrite else earlier_settings(spec.destination)
    if earlier is None or earlier.text is None or earlier.columns != spec.columns:
        return None
    named = {key: name for key, name in earlier.text.items() if key.endswith("_column")}
    return earlier.text["row_format"] if named == text.named_columns() else None


def keeping_named_columns(encoder: Encoder, options: Options) -> Encoder:
    """`carry`, `budgets` and `group_by` may name a column of the source."""
    key = options.group_by if options.group_by != encoder.row_format.group_by else None
    return encoder.keeping([*options.carry, *dict(options.budgets), *filter(None, [key])])


def for_text(options: Options, encoder: Encoder, split_text: bool = True) -> Options:
    """Fill in the defaults of the row format."""
    row_format, values = encoder.row_format, options.to_json()
    values.update(carry=encoder.options.keep, group_by=options.group_by or row_format.group_by)
    if split_text and not (options.group_by or options.budgets):
        values["overflow"] = options.overflow or row_format.overflow
    return Options.parse(values.pop("seq_length"), values.pop("strategy"), values)
