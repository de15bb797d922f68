"""Opening a job's corpus, so that one task of several reads little more than its own share.

JSON has its columns and types only in its rows. One job reads all rows for them. A task reads the
first rows of each unit, which are the same for all tasks, and then all rows of its own units.

    units          0        1        2        3
    task 0 of 2    #######  #......  #######  #......
    task 1 of 2    #......  #######  #......  #######

If its own rows change the columns or types, the task stops before it makes a part. So the job
finishes only if no row changes them, and then it has the bytes of a single job.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from arrowpack.errors import Arg, InvalidTypeError, InvalidValueError
from arrowpack.jobs.job import Job
from arrowpack.jobs.reading.corpus import Corpus
from arrowpack.jobs.runner import Runner
from arrowpack.sources.base import Scan, Tick, Unit
from arrowpack.text.encoder import Encoder
from arrowpack.text.options import TextOptions
from arrowpack.text.tokens.tokenizer import Tokenizer

SAMPLE_BYTES = 1 << 22
"""About how much the first rows of all units hold together, unless each has `MIN_HEAD_BYTES`."""
MIN_HEAD_BYTES = 1 << 14
_E = TypeVar("_E", Encoder, None)


def open_tokens(job: Job) -> Corpus:
    def open_with(scan: Scan) -> tuple[Corpus, None]:
        corpus = job.inputs.tokens(job.settings, scan)
        corpus.roles(job.settings.options)  # raises if a column is missing
        return corpus, None

    corpus, _ = _opened(job, open_with)
    return corpus


def open_text(
    job: Job, tokenizer: Tokenizer, text: TextOptions, stored: Mapping[str, Any]
) -> tuple[Corpus, Encoder]:
    return _opened(job, lambda scan: job.inputs.text(job.settings, scan, tokenizer, text, stored))


def _opened(job: Job, open_with: Callable[[Scan], tuple[Corpus, _E]]) -> tuple[Corpus, _E]:
    options = job.settings.options
    if job.task is None or options.group_by or options.row_index:
        return open_with(job.runner.scan)

    scan = _PartialScan(job.runner)
    try:
        corpus, encoder = open_with(scan)
    except (InvalidValueError, InvalidTypeError):
        # Later rows may have what the first rows lack. If not, all rows give the exact error.
        return open_with(job.runner.scan)
    if not scan.results:
        return corpus, encoder
    if encoder is not None and encoder.row_format.sequences_per_row > 1:
        return open_with(job.runner.scan)  # each pair is stored with the number of its row

    own_shards = corpus.shards(job.settings.shard_size)[job.task.number :: job.task.total]
    scan.whole = {_uncounted(unit) for shard in own_shards for unit in shard.units}
    try:
        difference = _difference((corpus, encoder), open_with(scan))
    except (InvalidValueError, InvalidTypeError):
        open_with(job.runner.scan)  # raises too, and knows the number of the row
        raise
    if difference is not None:
        raise InvalidValueError(
            f"The rows of this task have {difference}. The first rows of each range of lines ",
            *("don't show that, and the other tasks see only those. Pass ", Arg("columns")),
            f" without that column, after you remove {job.destination}. Or run the command ",
            *("without ", Arg("task"), ", and with ", Arg("overwrite", True), "."),
        )
    inferred = corpus.read_options.inferred
    units = [_uncounted(unit) if unit.file.format in inferred else unit for unit in corpus.units]
    return replace(corpus, units=units), encoder


class _PartialScan:
    """A `Scan` that reads only the first rows of a unit, unless the unit is in `whole`."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.whole: Collection[Unit] = ()
        self.results: dict[Unit, Any] = {}

    def __call__(self, work: Callable[[Unit, Tick], Any], units: Sequence[Unit]) -> list[Any]:
        head = max(SAMPLE_BYTES // len(units), MIN_HEAD_BYTES)
        wanted = [unit if unit in self.whole else unit._replace(head=head) for unit in units]
        new = [unit for unit in wanted if unit not in self.results]
        self.results.update(zip(new, self._runner.scan(work, new), strict=True))
        return [self.results[unit] for unit in wanted]


def _uncounted(unit: Unit) -> Unit:
    """The unit as its file was described. The first rows don't tell how many rows it has."""
    return unit._replace(first_row=0, rows=None)


def _difference(first: tuple[Corpus, _E], later: tuple[Corpus, _E]) -> str | None:
    """What the later rows have that would change the output."""
    (corpus, encoder), (later_corpus, later_encoder) = first, later
    for kind, schema in later_corpus.read_options.inferred.items():
        known = corpus.read_options.inferred[kind]
        for field in schema:
            if field not in known:
                return f"the column {field.name!r} with the type {field.type}"
        if schema != known:
            return f"the columns {schema.names}, in that order"
    if encoder is None or later_encoder is None or later_encoder.reader == encoder.reader:
        return None
    names = later_encoder.reader.present
    for name in names:
        if name not in encoder.reader.present:
            return f"the column {name!r}"
    return f"the columns {list(names)}, in that order or in other files"
