"""Streaming packed files back to rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa

from arrowpack.core.columns.index import index_lists, index_values
from arrowpack.core.columns.packs import Packs, require_packed
from arrowpack.core.columns.rows import build_rows
from arrowpack.core.columns.schema import SEQ_LENGTHS, require_column, tokens_metadata
from arrowpack.core.columns.sizes import Columns, extra_bytes, is_wide
from arrowpack.core.unpack import by_input_row, require_index_to_keep
from arrowpack.errors import Arg, InvalidValueError, Placeholder, naming, warn
from arrowpack.jobs.options import DEFAULT_SHARD_SIZE
from arrowpack.jobs.reading.foreign_packs import reader_of
from arrowpack.jobs.runner import Runner
from arrowpack.jobs.spill import bucket_edges, by_bucket, load, spill
from arrowpack.loading.columns import require_one_tokenizer
from arrowpack.sources.base import Tick, Unit, runs_of
from arrowpack.sources.listing import parse_sources
from arrowpack.sources.parquet import write_parquet
from arrowpack.storage.claim import claimed
from arrowpack.storage.destination import require_usable
from arrowpack.storage.manifest import digest, part_name
from arrowpack.storage.outputs import Locations, find_outputs, require_one_dataset
from arrowpack.storage.pack_reader import PackReader
from arrowpack.storage.packed_output import PackedOutput, require_all_intact
from arrowpack.storage.target import Target
from arrowpack.util.arrays import Ints, offsets_of
from arrowpack.util.threads import in_background, map_in_order

RowBatches = Iterator[pa.RecordBatch]


def unpack_files(
    source: Locations,
    path: Target,
    row_index: str | None,
    keep_index: bool,
    runner: Runner,
    pieces: bool = False,
) -> int:
    """Unpack to Parquet, and return the number of rows. The output appears whole or not at all."""
    require_index_to_keep(row_index, keep_index)
    if pieces and row_index is not None:
        raise InvalidValueError(Arg("row_index"), " can't be used with ", Arg("pieces"), ".")
    sources = parse_sources(source)
    require_usable(sources, path)
    outputs = find_outputs(sources)
    require_one_dataset(outputs)
    require_one_tokenizer(outputs)
    require_all_intact(outputs)
    for packed, strays in zip(outputs, map_in_order(PackedOutput.strays, outputs), strict=True):
        packed.refuse_strays(strays)
    reader = reader_of(outputs, sources)
    jobs = _jobs_of(outputs)
    if row_index is None and not pieces:
        row_index = _index_to_join_by(jobs)
        keep_index = row_index is not None
    if row_index is not None and len(jobs) > 1:
        raise InvalidValueError(
            f"{jobs[0].source} and {jobs[1].source} are from different jobs, whose row numbers "
            "would join unrelated sequences. Unpack them one by one."
        )
    unpacker = _Unpacker(reader, row_index, keep_index)
    rows = 0

    def counted(batches: RowBatches) -> RowBatches:
        nonlocal rows
        for batch in in_background(batches, 4):
            rows += len(batch)
            yield batch

    def write(target: Target, batches: RowBatches) -> None:
        with target.create() as file:
            write_parquet(file, unpacker.schema, counted(batches))

    with claimed(path, inside=False) as claim:
        path.require_unused()
        passes = 1 if row_index is None else 3  # to find the order, to sort, and to join
        with runner.progress("Unpacking", unpacker.size * passes) as tick:
            if row_index:
                parts = unpacker.in_order(claim.scratch, tick)
            else:
                parts = unpacker.as_stored(tick)
            if path.is_one_file:
                write(path, chain.from_iterable(parts))
                return rows
            with path.new_folder(claim.marker.parent.child("rows")) as folder:
                for number, part in enumerate(parts):
                    write(folder.child(part_name(number, len(parts))), part)
    return rows


def _jobs_of(outputs: Sequence[PackedOutput]) -> list[PackedOutput]:
    """The outputs, with those of one job joined: its parts, or the saved files of one folder."""
    jobs: dict[str, PackedOutput] = {}
    for packed in outputs:
        place = packed.source.parent if packed.is_part or packed.is_saved else packed.source
        key = digest(str(place), None if packed.is_saved else packed.settings.identity())
        if key not in jobs:
            jobs[key] = replace(packed, source=place)
        elif packed.is_part:
            jobs[key] = replace(jobs[key], report=jobs[key].report + packed.report)
    return list(jobs.values())


def _index_to_join_by(jobs: list[PackedOutput]) -> str | None:
    """The row index that the jobs stored, if they have split any sequence."""
    for job in jobs:
        _refuse_scattered_pieces(job)
    splitting = [job for job in jobs if job.report.sequences_split]
    unjoinable = [job for job in splitting if job.settings.options.row_index is None]
    if not unjoinable:
        return splitting[0].settings.options.row_index if splitting else None
    problem = (
        f"{unjoinable[0].source} holds the pieces of {unjoinable[0].report.sequences_split:,} "
        "split sequences, and has no row index to join them by."
    )
    if not all(job.settings.has_early_defaults for job in unjoinable):
        raise InvalidValueError(
            *(
                f"{problem} Pack again into a new folder, with ",
                Arg("row_index", Placeholder("NAME")),
            ),
            *(". To get one row for each piece, pass ", Arg("pieces"), "."),
        )
    warn(f"{problem} Each piece becomes a row.")
    return None


def _refuse_scattered_pieces(job: PackedOutput) -> None:
    """Under one plan, a sequence's pieces may be in any part. Only the manifest counts splits."""
    if job.is_part and job.settings.window is None and job.settings.options.overflow == "split":
        raise InvalidValueError(
            f"These parts of {job.source} may hold only some pieces of a split sequence. Name the ",
            "whole folder, with its manifest. To get one row for each piece, pass ",
            *(Arg("pieces"), "."),
        )


def _table_that_shows_tokens(reader: PackReader, units: list[Unit]) -> pa.Table:
    """The first batch with a piece of several tokens, or else the first batch with any rows.

    Only such a piece tells a token column from a column with one value for each piece.
    """
    first = reader.schema.empty_table()
    for _, _, table in reader.batches(units):
        with naming(reader.files[0].name):
            require_packed(table.schema)
            longest = Packs(table.select([SEQ_LENGTHS])).lengths.max(initial=0)
        if longest > 1:
            return table
        if not len(first):
            first = table
    return first


class _Unpacker:
    """Turns stored packs into batches of rows, divided into parts."""

    def __init__(self, reader: PackReader, row_index: str | None, keep_index: bool) -> None:
        self._reader = reader
        self._units = reader.units()
        self._row_index = row_index
        self.size = sum(unit.size for unit in self._units)
        sample = _table_that_shows_tokens(reader, self._units)
        with naming(reader.files[0].name):
            packs = Packs(sample)
            if row_index is not None:
                require_column(reader.schema.names, row_index, "row_index")
        self._tokens = packs.tokens
        self._are_trees = packs.tree_column is not None
        self._streams = list(packs.streams)
        self.schema = packs.unpacked_schema(without=None if keep_index else row_index)
        self._unpacked_tokens = list(map(packs.unpacked_name, packs.tokens))

    def _packs(
        self, units: list[Unit], tick: Tick, only: list[str] | None = None
    ) -> Iterator[Packs]:
        metadata = tokens_metadata(self._tokens, self._streams)
        for batch in self._reader.batches(units, only, tick):
            with batch.locating_errors():
                packs = Packs(batch.table.replace_schema_metadata(metadata))
                if packs.tokens != [name for name in self._tokens if name in packs.columns]:
                    raise InvalidValueError(
                        f"from row {batch.first_row}, the token columns are {packs.tokens}, but "
                        f"earlier they were {self._tokens}. Unpack the files one by one."
                    )
            tick(0, int(packs.fills.sum()))
            yield packs

    def as_stored(self, tick: Tick) -> list[RowBatches]:
        """One row for each piece, in the stored order."""

        def part(units: list[Unit]) -> RowBatches:
            for packs in self._packs(units, tick):
                yield from packs.pieces(self.schema).to_batches()

        return list(map(part, runs_of(self._units, DEFAULT_SHARD_SIZE)))

    def in_order(self, scratch: Target, tick: Tick) -> list[RowBatches]:
        """Sort the pieces by input row in temporary files, and join the pieces of each row."""
        order, offsets, lengths, extra = self._joins(tick)
        positions = np.empty_like(order)
        positions[order] = np.arange(len(order))
        tokens = np.diff(offsets_of(lengths[order])[offsets])
        edges = bucket_edges(
            tokens,
            np.diff(offsets),
            np.diff(offsets_of(extra[order])[offsets]),
            DEFAULT_SHARD_SIZE // 2,
        )

        def sorted_pieces() -> Iterator[tuple[pa.Table, Ints]]:
            first = 0
            for packs in self._packs(self._units, tick):
                new_positions = positions[first : first + len(packs.lengths)]
                ascending = np.argsort(new_positions)
                yield packs.pieces(self.schema, ascending), new_positions[ascending]
                first += len(new_positions)

        segments = spill(scratch.child("pieces.arrows"), sorted_pieces(), offsets[edges])
        buckets = by_bucket(segments, len(edges) - 1)

        def part(number: int) -> RowBatches:
            if buckets[number]:
                joins = offsets[edges[number] : edges[number + 1] + 1]
                yield from self._joined(*load(buckets[number]), joins - joins[0])
            tick(self.size / len(buckets), 0)

        return [part(number) for number in range(len(buckets))]

    def _joins(self, tick: Tick) -> tuple[Ints, Ints, Ints, Ints]:
        """The order and offsets that join pieces into rows, and each piece's length and bytes."""
        row_index = self._row_index or ""
        found = [(np.empty(0, np.int64),) * 4]
        tokens = [name for name in self.schema.names if name in self._unpacked_tokens]
        # A second stream's bytes count like those of a carried list.
        roles = Columns(tokens, [name for name in self.schema.names if name not in tokens])
        wide = is_wide(self.schema, roles)
        only = None if wide or self._are_trees else [SEQ_LENGTHS, row_index]
        for packs in self._packs(self._units, lambda share, _: tick(share, 0), only):
            lengths = packs.shared + packs.lengths
            extra = np.zeros_like(lengths)
            if wide:
                per_row, per_token = extra_bytes(packs.pieces(self.schema), roles, lengths)
                extra = per_row + per_token * lengths
            found.append((packs.integers(row_index), lengths, packs.counts, extra))
        rows, lengths, counts, extra = map(np.concatenate, zip(*found, strict=True))
        order, offsets = by_input_row(rows, lengths, offsets_of(counts), row_index)
        return order, offsets, lengths, extra

    def _joined(self, pieces: pa.Table, order: Ints, offsets: Ints) -> RowBatches:
        columns = {}
        lengths = {}
        for name in self.schema.names:
            if name in (*self._unpacked_tokens, *self._streams):
                columns[name], lengths[name] = index_lists(name, pieces.column(name))
            else:
                columns[name] = index_values(pieces.column(name))
        return build_rows(self.schema, columns, lengths, order, offsets)
