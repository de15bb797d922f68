"""Packs that another program stored, in any format that a source can have."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pyarrow as pa

from arrowpack.jobs.reading.corpus import Corpus, Shard
from arrowpack.jobs.reading.shard_reader import ShardReader
from arrowpack.sources.base import File, Tick, Unit
from arrowpack.sources.listing import Source, find_files
from arrowpack.storage.pack_reader import Columns, PackReader
from arrowpack.storage.packed_output import PackedOutput


class ForeignPacks(PackReader):
    """A `PackReader` for files that have no manifest, and need not be Parquet."""

    def __init__(self, files: Sequence[File]) -> None:
        super().__init__(files)
        self._corpus = Corpus.open(list(files))
        self.schema = self._corpus.schema

    def units(self, columns: Columns = None) -> list[Unit]:
        return self._corpus.units

    def _tables(self, unit: Unit, columns: Columns, tick: Tick) -> Iterator[pa.Table]:
        shard = Shard.of([unit], self._corpus.read_options)
        with ShardReader(shard.only(columns) if columns else shard, None, tick) as tables:
            yield from tables


def reader_of(outputs: Sequence[PackedOutput], sources: Sequence[Source]) -> PackReader:
    """A reader with one schema for the outputs. Without any, it reads the sources as they are."""
    if not outputs:
        return ForeignPacks(find_files(sources))
    if len(outputs) == 1 and not outputs[0].is_saved:
        return PackReader.of(*outputs)
    return ForeignPacks([file for packed in outputs for file in packed.part_files()])
