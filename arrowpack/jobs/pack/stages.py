"""The stages that come before packing: read, tokenise, choose the split."""

from __future__ import annotations

from collections.abc import Sequence

from arrowpack.errors import naming
from arrowpack.formats.base import File
from arrowpack.jobs.pack.holdout import Holdout
from arrowpack.jobs.pack.tokenise import Tokenise
from arrowpack.jobs.reading.corpus import Corpus
from arrowpack.jobs.runner import Runner
from arrowpack.storage.settings import SPLITS, Settings
from arrowpack.storage.target import Target


def read_and_tokenise(
    files: list[File],
    columns: Sequence[str] | None,
    tokenise: Tokenise | None,
    runner: Runner,
    shard_size: int | None,
) -> Corpus:
    if tokenise is None:
        return Corpus.open(files, columns, runner, shard_size)
    encoder = tokenise.encoder
    rows = Corpus.open(files, encoder.options.keep, runner, shard_size, encoder.row_format.columns)
    with naming(files[0].name):
        return rows.then(tokenise, encoder.schema(rows.schema))


def choose_split(corpus: Corpus, settings: Settings, saved: Target | None = None) -> Corpus:
    """The rows of the split that `settings` name, if they name one."""
    if settings.holdout is None:
        return corpus
    options, is_validation = settings.options, settings.split == SPLITS[1]
    column = corpus.roles(options).column
    return corpus.then(Holdout(settings.holdout, is_validation, options, column, saved))
