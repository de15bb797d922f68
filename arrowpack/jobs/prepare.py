"""The `prepare` job: the `pack` job, on rows that are tokenised as they are read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, SupportsIndex

from arrowpack.errors import Arg, InvalidValueError, Placeholder, advising
from arrowpack.jobs.job import Job
from arrowpack.jobs.opening import open_text
from arrowpack.jobs.options import JOB_OPTIONS, TEXT_FILE_OPTIONS
from arrowpack.jobs.pack.steps import pack_corpus
from arrowpack.jobs.pack.tokenise import tokenised, transform_of, with_defaults_of
from arrowpack.options import OPTIONS, Options
from arrowpack.report import Report
from arrowpack.sources.listing import Location
from arrowpack.storage.manifest import Manifest
from arrowpack.storage.settings import Settings
from arrowpack.text.encoder import Encoder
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
) -> Report:
    require_known(given, OPTIONS | JOB_OPTIONS | TEXT_OPTIONS | TEXT_FILE_OPTIONS)
    text = TextOptions.parse({name: given[name] for name in given if name in TEXT_OPTIONS})
    others = {name: given[name] for name in given if name not in TEXT_OPTIONS}
    job = Job.parse(source, destination, seq_length, strategy, others, is_text=True)
    tokenizer = Tokenizer.load(tokenizer, text.revision, text.trust_remote_code)
    text = with_defaults_of(job.settings, text)
    stored = _stored_choices(job.earlier, job.settings, text)
    with advising("keep" if text.keep else "columns"):
        return _prepare(job, tokenizer, text, stored)


def _prepare(
    job: Job, tokenizer: Tokenizer, text: TextOptions, stored: Mapping[str, Any]
) -> Report:
    settings = job.settings
    rows, encoder = open_text(job, tokenizer, text, stored)
    options = _with_pad_id(for_text(settings.options, encoder), tokenizer)
    if not settings.has_early_defaults:
        overflow = settings.options.overflow or ("split" if _can_split(options) else "error")
        options = replace(options, overflow=overflow, needs_targets=True)
    settings = replace(settings, options=options, transform=transform_of(encoder, settings))
    return pack_corpus(replace(job, settings=settings), tokenised(rows, encoder, settings))


def _stored_choices(
    earlier: Manifest | None, settings: Settings, text: TextOptions
) -> dict[str, Any]:
    """What this run takes from an earlier job: its date and, if they apply, its row formats.

    The formats are not detected again, because this release might detect other formats.
    """
    if earlier is None or earlier.settings.text is None:
        return {}
    stored = earlier.settings.text
    named = {key: name for key, name in stored.items() if key.endswith("_column")}
    has_same_columns = (
        earlier.settings.columns == settings.columns and named == text.named_columns()
    )
    is_unconfirmed = earlier.failed or earlier.tasks is not None  # a task hasn't seen all rows
    if has_same_columns and not is_unconfirmed:
        return stored
    return {"date": stored.get("date")}


def for_text(options: Options, encoder: Encoder) -> Options:
    """Fill in the packing options that follow from the row format."""
    row_format = encoder.row_format
    values = options.to_json()
    values.update(carry=encoder.options.keep, group_by=options.group_by or row_format.group_by)
    if row_format.mask is None and _can_split(options):
        values["overflow"] = options.overflow or "split"
    return Options.parse(values.pop("seq_length"), values.pop("strategy"), values)


def _with_pad_id(options: Options, tokenizer: Tokenizer) -> Options:
    """Pad with the tokenizer's pad token, unless the user gave an id."""
    given = dict(options.pad_values)
    if not options.pads or "input_ids" in given:
        return options
    if (pad_id := tokenizer.auto.pad_token_id) is not None:
        return replace(options, pad_values=tuple(sorted({**given, "input_ids": pad_id}.items())))
    problem = f"Padding needs an id, and {tokenizer.name or 'the tokenizer'} has no pad token."
    if (eos_id := tokenizer.auto.eos_token_id) is None:
        any_id = Arg("pad_values", {**given, "input_ids": Placeholder("ID")})
        raise InvalidValueError(f"{problem} Pass ", any_id, ", with the id of any of its tokens.")
    eos = Arg("pad_values", {**given, "input_ids": eos_id})
    raise InvalidValueError(f"{problem} To pad with its EOS token, pass ", eos, ".")


def _can_split(options: Options) -> bool:
    return options.group_by is None and not options.budgets
