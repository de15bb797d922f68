"""What `arrowpack show` prints: one pack, decoded, with its boundaries and its trained tokens."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from arrowpack.core.columns.names import LOSS_MASKS
from arrowpack.core.columns.packs import Packs
from arrowpack.core.columns.trained import is_trained
from arrowpack.errors import Arg, InvalidValueError, naming
from arrowpack.jobs.pack.tokenise import stored_tokenizer
from arrowpack.jobs.reading.foreign_packs import ForeignPacks
from arrowpack.report import SPLIT_CHATS
from arrowpack.sources.listing import find_files, parse_sources
from arrowpack.storage.outputs import Locations, find_outputs
from arrowpack.storage.pack_reader import PackBatch, PackReader
from arrowpack.storage.packed_output import PackedOutput
from arrowpack.text.options import TextOptions
from arrowpack.text.rows.row_reader import stored_formats
from arrowpack.text.tokens.tokenizer import Tokenizer
from arrowpack.util.checks import integer

_SHARED_TOKENS_SHOWN = 16


@dataclass(frozen=True)
class ShownPiece:
    tokens: int
    """Those that it stores."""
    tokens_trained: int
    runs: list[tuple[str, bool]]
    """Its text in order, and whether each run is trained."""
    carried: dict[str, Any]
    tokens_shared: int
    shared_end: str
    """In a tree pack, the end of the text that it takes from the sequence before it."""
    origin: tuple[str, int] | None = None
    """Its input file, and its row there."""


@dataclass(frozen=True)
class ShownPack:
    number: int
    packs: int
    padding: int
    pieces: list[ShownPiece]


def decode_pack(
    location: Locations, number: int, tokenizer_name: str | None, **loading: Any
) -> ShownPack:
    """Decode the pack with this number. `loading` has more arguments for `Tokenizer.load`."""
    sources = parse_sources(location)
    outputs = find_outputs(sources)
    reader = PackReader.of(*outputs) if outputs else ForeignPacks(find_files(sources))
    (file, _, table), count = _find_pack(reader, number)
    packed = next((output for output in outputs if file in output.part_files()), None)
    source = sources[0] if packed is None else packed.source
    if tokenizer_name is not None:
        tokenizer = Tokenizer.load(tokenizer_name, **loading)
    elif packed is not None and not packed.is_saved:
        tokenizer = stored_tokenizer(packed.settings, **loading)
    else:
        raise InvalidValueError(
            f"{source} doesn't name its tokenizer. Pass ", Arg("tokenizer"), "."
        )
    if packed is not None:
        packed.require_intact([file.path.rpartition("/")[2]])
    column = (packed and packed.settings.options.column) or "input_ids"
    with naming(source):
        packs = Packs(table)
        token_columns = list(map(packs.unpacked_name, packs.tokens))
        if column not in token_columns:
            raise InvalidValueError(f"There is no token column {column!r} to decode.")
    rows = packs.pieces(packs.unpacked_schema()).to_pylist()
    pieces = [
        _decoded(row, shared, column, token_columns, tokenizer)
        for row, shared in zip(rows, packs.shared.tolist(), strict=True)
    ]
    if packed and packed.input_rows and SPLIT_CHATS not in packed.report.notes:
        pieces = [replace(piece, origin=_origin(piece, packed)) for piece in pieces]
    padding = len(table[packs.tree_column or column][0]) - int(packs.fills[0])
    return ShownPack(number, count, padding, pieces)


def _origin(piece: ShownPiece, packed: PackedOutput) -> tuple[str, int]:
    """The input file of a piece, and its row in that file."""
    settings = packed.settings
    row = piece.carried[settings.options.row_index or ""]
    if settings.text is not None:
        row //= stored_formats(settings.text["row_format"], TextOptions())[0].sequences_per_row
    firsts = list(accumulate((rows for _, rows in packed.input_rows), initial=0))
    file_number = bisect_right(firsts, row) - 1
    file_name, _ = packed.input_rows[file_number]
    return file_name, row - firsts[file_number]


def _find_pack(reader: PackReader, number: int) -> tuple[PackBatch, int]:
    """One pack, and the number of packs. Only its row group is decoded."""
    units = reader.units()
    if any(unit.rows is None for unit in units):
        raise InvalidValueError(f"{reader.files[0].name} isn't Parquet, so it can't be shown.")
    firsts = np.cumsum([0, *(unit.rows or 0 for unit in units)]).tolist()
    if not firsts[-1]:
        raise InvalidValueError(f"{reader.files[0].name} has no packs.")
    count = firsts[-1]
    unit_number = bisect_right(firsts, integer("pack", number, 0, count - 1)) - 1
    unit = units[unit_number]
    row = unit.first_row + number - firsts[unit_number]
    batches = reader.batches([unit])
    batch = next(batch for batch in batches if row < batch.first_row + len(batch.table))
    return PackBatch(batch.file, row, batch.table.slice(row - batch.first_row, 1)), count


def _decoded(
    piece: dict[str, Any], shared: int, column: str, token_columns: list[str], tokenizer: Tokenizer
) -> ShownPiece:
    ids = piece[column]
    if not all(isinstance(token, int) and 0 <= token < len(tokenizer.auto) for token in set(ids)):
        raise InvalidValueError(
            f"The pack has ids that {tokenizer.name} doesn't have. Name the right tokenizer with ",
            Arg("tokenizer"),
            ".",
        )
    masks = {name: np.array(piece[name]) for name in token_columns if name in LOSS_MASKS}
    trained = is_trained(masks, len(ids))
    edges = [shared, *(np.flatnonzero(np.diff(trained[shared:])) + shared + 1).tolist(), len(ids)]

    def text(start: int, stop: int) -> str:
        return str(tokenizer.auto.decode(ids[start:stop], clean_up_tokenization_spaces=False))

    # Each run is decoded after the token before it, or some tokenizers drop its leading space.
    runs = []
    for start, stop in pairwise(edges):
        before = max(start - 1, 0)
        run = text(before, stop).removeprefix(text(before, start))
        runs.append((run, bool(trained[start])))
    carried = {name: value for name, value in piece.items() if name not in token_columns}
    shared_end = text(max(shared - _SHARED_TOKENS_SHOWN, 0), shared)
    return ShownPiece(len(ids) - shared, int(trained.sum()), runs, carried, shared, shared_end)
