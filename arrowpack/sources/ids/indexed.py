"""Ids with an index of their documents beside them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np
import pyarrow as pa

from arrowpack.core.columns.index import as_arrow, list_array
from arrowpack.sources.base import Batch, Batches, Description, File, Format, Unit
from arrowpack.sources.ids.arrays import (
    ID_SCHEMA,
    IDS_PER_BATCH,
    StoredArray,
    id_rows,
    require_dtype,
)
from arrowpack.util.arrays import Ints

_LOSS_MASK = pa.field("loss_mask", pa.list_(pa.int8()))
_DOCUMENTS_PER_READ = 1 << 16


class DocumentIndex(Protocol):
    ids: StoredArray
    loss_mask: StoredArray | None
    documents: int

    def starts(self, first: int, stop: int) -> Ints:
        """The first token of each of these documents, and then of document `stop`."""


@dataclass(frozen=True)
class IndexedIds(Format):
    """Each document of the index is a row."""

    dtype: str | None = None
    """The type that the user gave. It must be the index's."""

    @abstractmethod
    def companions(self, path: str) -> list[str]:
        """The path of this file's index, and then of any other file that is read with it."""

    @abstractmethod
    def index(self, file: File) -> DocumentIndex:
        """Open the index, and check that it covers the whole file."""

    def describe(
        self, file: File, columns: Sequence[str] | None, unit_size: int | None = None
    ) -> Description:
        index = self.index(file)
        require_dtype(index.ids, self.dtype)
        whole = range(index.documents), range(index.ids.length)
        runs = _halved(index, *whole, unit_size or index.ids.length) if index.documents else ()
        units = [
            Unit(file, max(len(tokens), 1), number, documents.start, len(documents), documents)
            for number, (documents, tokens) in enumerate(runs)
        ]
        return ID_SCHEMA if index.loss_mask is None else ID_SCHEMA.append(_LOSS_MASK), units

    def read(self, units: Sequence[Unit], schema: pa.Schema, selects: bool) -> Batches:
        index = self.index(units[0].file)
        for unit in units:
            for starts in _batches(index, unit.extent or range(0)):
                table = id_rows(index.ids, starts)
                if index.loss_mask is not None:
                    values = as_arrow(index.loss_mask.read(starts[0], starts[-1]).copy())
                    masks = list_array(_LOSS_MASK.type, starts - starts[0], values)
                    table = table.append_column(_LOSS_MASK, masks)
                yield Batch(table, int(starts[-1] - starts[0]))


def _halved(
    index: DocumentIndex, documents: range, tokens: range, size: int
) -> Iterator[tuple[range, range]]:
    """Runs of documents of up to `size` tokens. It reads one entry of the index for each run."""
    if len(tokens) <= size or len(documents) == 1:
        yield documents, tokens
        return
    half = len(documents) // 2
    [middle] = _starts(index, documents[half], documents[half]).tolist()
    yield from _halved(index, documents[:half], range(tokens.start, middle), size)
    yield from _halved(index, documents[half:], range(middle, tokens.stop), size)


def _batches(index: DocumentIndex, documents: range) -> Iterator[Ints]:
    """The starts of these documents, in runs of about `IDS_PER_BATCH` tokens."""
    for first in documents[::_DOCUMENTS_PER_READ]:
        starts = _starts(index, first, min(first + _DOCUMENTS_PER_READ, documents.stop))
        firsts = np.flatnonzero(np.diff(starts[:-1] // IDS_PER_BATCH, prepend=-1))
        for start, stop in pairwise([*firsts.tolist(), len(starts) - 1]):
            yield starts[start : stop + 1]


def _starts(index: DocumentIndex, first: int, stop: int) -> Ints:
    starts = index.starts(first, stop)
    require_ascending(starts, index.ids.length)
    return starts


def require_ascending(places: Ints, length: int) -> None:
    """Refuse entries of an index that go backwards, or point outside an array of this length."""
    if places.min() < 0 or places.max() > length or (np.diff(places) < 0).any():
        raise pa.ArrowInvalid("its index goes backwards, or points outside the data")
