"""Packs that the user saved as Parquet, from `pack` or `pack_dataset`.

No job recorded its options, and the writer may have dropped all metadata. So the options that
shape a pack are found from the columns, and the counts from the lengths of the pieces.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from arrowpack.core.columns.index import is_list, plain_list
from arrowpack.core.columns.names import INPUT_IDS, LOSS_MASKS, PREFIX_LENGTHS
from arrowpack.core.columns.packs import Packs, require_packed
from arrowpack.core.columns.schema import (
    POSITION_IDS,
    SEGMENT_IDS,
    SEQ_LENGTHS,
    added_name,
    recorded_tokens,
    streams_in,
    tokens_metadata,
)
from arrowpack.errors import InvalidValueError, counting_rows_from, naming
from arrowpack.options import INT32_MAX, Options
from arrowpack.report import BudgetUse, Report
from arrowpack.sources.base import reading
from arrowpack.sources.listing import Source
from arrowpack.storage.footer import footer_bytes, had_report
from arrowpack.storage.packed_output import PackedOutput
from arrowpack.storage.settings import Settings

_SAMPLE_ROWS = 64
_NOT_IDS = (*LOSS_MASKS, "attention_mask", "token_type_ids", POSITION_IDS, SEGMENT_IDS)


@dataclass(frozen=True)
class SavedPacks(PackedOutput):
    """One Parquet file of packs that no job wrote. Its `seq_length` is that of its longest pack."""

    is_saved = True
    schema: pa.Schema = field(kw_only=True)
    """With plain list types, and with the metadata that `pack` gives."""
    sha256: str = field(kw_only=True)
    """Of the footer and the lengths of all pieces."""
    first_rows: Sequence[int] = field(kw_only=True)
    """The number of the first pack in each row group."""

    @classmethod
    def of_file(cls, source: Source) -> SavedPacks | None:
        """None if the file isn't packed. Call it only for a file that has no job's footer."""
        with _opened(source) as (parquet, footer):
            if had_report(footer):
                raise InvalidValueError(
                    f"{source} is damaged: the report of its job can't be read. Remove it, and "
                    "run the command that packed it again."
                )
            if not _has_boundaries(parquet.schema_arrow):
                return None
            with naming(source):
                return cls._measured(source, parquet, footer)

    @classmethod
    def _measured(cls, source: Source, parquet: pq.ParquetFile, footer: bytes) -> SavedPacks:
        require_packed(parquet.schema_arrow)
        pieces = _count(parquet, SEQ_LENGTHS)
        sample = _sample(parquet, pieces.longest_piece)
        shared = _count(parquet, PREFIX_LENGTHS).tokens if sample.tree_column else 0
        budgets = {}
        for name, stream in sample.streams.items():
            counts = _count(parquet, added_name(name, SEQ_LENGTHS))
            capacity = _capacity(counts, stream)
            budgets[name] = BudgetUse(capacity, counts.tokens, counts.tokens)
        options = Options(
            _capacity(pieces, sample),
            column=_ids_column(sample),
            position_ids=POSITION_IDS in sample.columns,
            position_start=_position_start(sample),
            pad=SEGMENT_IDS in sample.added,
            budgets=tuple(sorted((name, use.capacity) for name, use in budgets.items())),
            share_prefixes=sample.tree_column is not None,
        )
        report = Report(
            seq_length=options.seq_length,
            sequences=pieces.pieces,
            packs=pieces.packs,
            tokens_in=pieces.tokens + shared,
            tokens_out=pieces.tokens + shared,
            tokens_shared=shared,
            tokens_trained=None,
            budgets=budgets,
            column=options.column,
        )
        fields = [stored.with_type(plain_list(stored.type)) for stored in parquet.schema_arrow]
        tokens = [name for name in sample.tokens if name not in sample.added]
        schema = pa.schema(fields, tokens_metadata(tokens, list(sample.streams)))
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        return cls(
            source,
            Settings(options, window=None, shard_size=1),
            report,
            parts=(),
            columns=schema.names,
            schema=schema,
            sha256=hashlib.sha256(footer + pieces.sha256).hexdigest(),
            first_rows=list(accumulate((group.num_rows for group in groups), initial=0)),
        )

    @property
    def fingerprint(self) -> str:
        return self.sha256[:32]

    def checked(self, table: pa.Table, group: int) -> pa.Table:
        """A row group as `schema` has it. Each column is compared with the boundaries."""
        fields = [self.schema.field(name) for name in table.column_names]
        table = table.cast(pa.schema(fields, self.schema.metadata))
        if SEQ_LENGTHS in table.column_names:
            with naming(self.source), counting_rows_from(self.first_rows[group]):
                Packs(table)
        return table


def is_packed(source: Source) -> bool:
    """Whether a Parquet file has the column that only packs have."""
    with _opened(source) as (parquet, _):
        return _has_boundaries(parquet.schema_arrow)


def _has_boundaries(schema: pa.Schema) -> bool:
    return any(column.name == SEQ_LENGTHS and is_list(column.type) for column in schema)


@contextmanager
def _opened(source: Source) -> Iterator[tuple[pq.ParquetFile, bytes]]:
    [file] = source.files()
    with reading(file), file.open() as stream:
        footer = footer_bytes(stream)
        metadata = pq.read_metadata(pa.BufferReader(footer))
        # With pre_buffer, or without buffer_size, a whole row group is held in memory.
        options = {"pre_buffer": False, "buffer_size": 1 << 20, "page_checksum_verification": True}
        yield pq.ParquetFile(stream, metadata=metadata, **options), footer


class _Counts(NamedTuple):
    packs: int
    pieces: int
    tokens: int
    longest_pack: int
    longest_piece: int
    sha256: bytes


def _count(parquet: pq.ParquetFile, column: str) -> _Counts:
    """Read a column that has a length for each piece."""
    packs = pieces = tokens = longest_pack = longest_piece = 0
    sha256 = hashlib.sha256()
    for group in range(parquet.num_row_groups):
        table = parquet.read_row_group(group, [column], use_threads=False)
        with counting_rows_from(packs):
            found = Packs(pa.table({SEQ_LENGTHS: table[column]}))
        if found.fills.sum() > INT32_MAX:
            raise InvalidValueError(
                f"A row group has {found.fills.sum():,} tokens, which can't be read at once. Save "
                "the packs again, with about a million tokens in a row group."
            )
        packs += len(table)
        pieces += len(found.lengths)
        tokens += int(found.fills.sum())
        longest_pack = int(found.fills.max(initial=longest_pack))
        longest_piece = int(found.lengths.max(initial=longest_piece))
        sha256.update(found.lengths.tobytes())
    return _Counts(packs, pieces, tokens, longest_pack, longest_piece, sha256.digest())


def _sample(parquet: pq.ParquetFile, longest_piece: int) -> Packs:
    """The first rows with a piece of several tokens, since only those show the token columns.

    If there is no such piece and no metadata, the names of the columns decide.
    """
    schema = parquet.schema_arrow
    if longest_piece <= 1 and recorded_tokens(schema) is None:
        ids = [name for name in schema.names if name.endswith(INPUT_IDS)] or schema.names[:1]
        tokens = [*ids, *(name for name in schema.names if name in _NOT_IDS)]
        schema = schema.with_metadata(tokens_metadata(tokens, streams_in(schema)))
    row = 0
    for batch in parquet.iter_batches(_SAMPLE_ROWS, use_threads=False):
        table = pa.Table.from_batches([batch]).replace_schema_metadata(schema.metadata)
        if longest_piece <= 1 or Packs(table.select([SEQ_LENGTHS])).lengths.max(initial=0) > 1:
            with counting_rows_from(row):
                return Packs(table)
        row += len(table)
    return Packs(schema.empty_table())


def _capacity(counts: _Counts, sample: Packs) -> int:
    """The longest pack. Padding counts too."""
    widths = [sample.sizes[name].max(initial=0) for name in sample.tokens]
    return int(max(1, counts.longest_pack, *widths))


def _ids_column(sample: Packs) -> str:
    if sample.tree_column is not None:
        return sample.unpacked_name(sample.tree_column)
    candidates = [name for name in sample.tokens if name not in _NOT_IDS] or sample.tokens
    if INPUT_IDS in candidates or not len(sample.lengths):
        return INPUT_IDS
    if not candidates:
        raise InvalidValueError(
            f"No column has a value for each token that {SEQ_LENGTHS!r} counts."
        )
    return candidates[0]


def _position_start(sample: Packs) -> int:
    if POSITION_IDS not in sample.added or not sample.lengths.any():
        return 0
    return int(np.min(sample.unpadded(POSITION_IDS)))
