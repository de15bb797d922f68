"""What `arrowpack show` prints: one pack, decoded, with its boundaries and its trained tokens."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from arrowpack.columns.packs import Packs
from arrowpack.columns.trained import IGNORED
from arrowpack.errors import Arg, InvalidValueError, naming
from arrowpack.jobs.corpus import Corpus, Shard
from arrowpack.jobs.reader import Reader
from arrowpack.jobs.text import stored_tokenizer
from arrowpack.storage.packed import PackedOutput
from arrowpack.storage.sources import Location, Source
from arrowpack.text.tokenizer import Tokenizer
from arrowpack.util.checks import integer


@dataclass(frozen=True)
class ShownPiece:
    tokens: int
    tokens_trained: int
    runs: list[tuple[str, bool]]
    """Its text in order, and whether each run is trained."""
    carried: dict[str, Any]


@dataclass(frozen=True)
class ShownPack:
    number: int
    packs: int
    padding: int
    pieces: list[ShownPiece]


def decode_pack(location: Location, number: int, tokenizer_name: str | None) -> ShownPack:
    source = Source.parse(location)
    packed = PackedOutput.find(source)
    if tokenizer_name is not None:
        tokenizer = Tokenizer.load(tokenizer_name)
    elif packed is not None:
        tokenizer = stored_tokenizer(packed.settings)
    else:
        raise InvalidValueError(
            f"{source} doesn't name its tokenizer. Pass ", Arg("tokenizer"), "."
        )
    if packed is not None:
        packed.require_intact(())
    table, count, file = _row(Corpus.open(packed.files() if packed else source.files()), number)
    if packed is not None:
        packed.require_intact([file.rpartition("/")[2]])
    column = (packed and packed.settings.options.column) or "input_ids"
    with naming(source):
        packs = Packs(table)
        if column not in packs.tokens:
            raise InvalidValueError(f"There is no token column {column!r} to decode.")
    pieces = [
        _decoded(piece, column, packs.tokens, tokenizer)
        for piece in packs.pieces(packs.unpacked_schema()).to_pylist()
    ]
    return ShownPack(number, count, len(table[column][0]) - int(packs.fills[0]), pieces)


def _row(corpus: Corpus, number: int) -> tuple[pa.Table, int, str]:
    """One pack, the number of packs, and the pack's file. Only its row group is decoded."""
    if any(unit.rows is None for unit in corpus.units):
        raise InvalidValueError(f"{corpus.files[0].name} isn't Parquet, so it can't be shown.")
    firsts = np.cumsum([0, *(unit.rows or 0 for unit in corpus.units)]).tolist()
    if not firsts[-1]:
        raise InvalidValueError(f"{corpus.files[0].name} has no packs.")
    integer("pack", number, 0, firsts[-1] - 1)
    unit = int(np.searchsorted(firsts, number, "right")) - 1
    shard = Shard((corpus.units[unit],), corpus.read_options, 0, number, number - firsts[unit], 1)
    [table] = Reader(shard, None, lambda *_: None)
    return table, firsts[-1], corpus.units[unit].file.path


def _decoded(
    piece: dict[str, Any], column: str, token_columns: list[str], tokenizer: Tokenizer
) -> ShownPiece:
    ids = piece[column]
    if not all(isinstance(one, int) and 0 <= one < len(tokenizer.auto) for one in set(ids)):
        raise InvalidValueError(
            f"The pack has ids that {tokenizer.name} doesn't have. Name the right tokenizer with ",
            Arg("tokenizer"),
            ".",
        )
    trained = np.ones(len(ids), np.bool_)
    for name in IGNORED.keys() & set(token_columns):
        trained &= np.array(piece[name]) != IGNORED[name]
    edges = [0, *(np.flatnonzero(np.diff(trained)) + 1).tolist(), len(ids)]

    def text(start: int, stop: int) -> str:
        return str(tokenizer.auto.decode(ids[start:stop], clean_up_tokenization_spaces=False))

    # Each run is decoded after the token before it, or some tokenizers drop its leading space.
    runs = []
    for start, stop in pairwise(edges):
        before = max(start - 1, 0)
        run = text(before, stop).removeprefix(text(before, start))
        runs.append((run, bool(trained[start])))
    carried = {name: value for name, value in piece.items() if name not in token_columns}
    return ShownPiece(len(ids), int(trained.sum()), runs, carried)
