"""An array in a file, and the rows of token ids that are cut from it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.fs as pafs
from numpy.typing import NDArray

from arrowpack.core.columns.index import as_arrow, list_array
from arrowpack.core.columns.names import INPUT_IDS
from arrowpack.core.columns.schema import INT32_LIST
from arrowpack.errors import Arg, InvalidValueError
from arrowpack.sources.base import MAX_ROW_BYTES, File
from arrowpack.util.arrays import Ints

ID_SCHEMA = pa.schema([(INPUT_IDS, INT32_LIST)])
IDS_PER_BATCH = 1 << 20
MAX_DOCUMENT = MAX_ROW_BYTES // 4
_MAX_ID = np.iinfo(np.int32).max
_SAMPLE = 1 << 12
_MIN_SAMPLE = 1 << 6


@dataclass(frozen=True)
class StoredArray:
    """`length` numbers of one type, from byte `offset` of a file."""

    file: File
    dtype: np.dtype[Any]
    offset: int
    length: int

    @property
    def end(self) -> int:
        """The byte after its last number."""
        return self.offset + self.length * self.dtype.itemsize

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """The numbers in this range, or up to the array's end.

        A local file is mapped for as long as the result lives, so its pages don't pile up.
        """
        count = min(stop, self.length) - start
        if count <= 0:
            return np.empty(0, self.dtype)
        is_local = isinstance(self.file.filesystem, pafs.LocalFileSystem)
        with pa.memory_map(self.file.path) if is_local else self.file.open() as stream:
            stream.seek(self.offset + start * self.dtype.itemsize)
            data = stream.read_buffer(count * self.dtype.itemsize)
        if len(data) < count * self.dtype.itemsize:
            raise pa.ArrowInvalid(f"{self.file.name} has become shorter")
        return np.frombuffer(data, self.dtype)


def id_rows(ids: StoredArray, starts: Ints) -> pa.Table:
    """A row for each document. `starts` has the start of each, and then the end of the last."""
    lengths = np.diff(starts)
    if lengths.max() > MAX_DOCUMENT:
        raise InvalidValueError(
            f"{ids.file.name} has a document of over {MAX_DOCUMENT:,} tokens, which is the limit, "
            f"from token {starts[lengths.argmax()]:,} on. Check what marks its documents, or "
            "split that one."
        )
    values = ids.read(int(starts[0]), int(starts[-1]))
    for extreme in int(values.min(initial=0)), int(values.max(initial=0)):
        if not 0 <= extreme <= _MAX_ID:
            raise InvalidValueError(
                f"Read as {ids.dtype.name}, {ids.file.name} holds {extreme:,}, which is no token "
                "id. Check that it is a file of ids of that type."
            )
    rows = list_array(INT32_LIST, starts - starts[0], as_arrow(values.astype(np.int32)))
    return pa.Table.from_arrays([rows], schema=ID_SCHEMA)


def looks_wider(ids: StoredArray) -> bool:
    """Whether every second number is tiny, as the upper halves of wider ids are."""
    sample = ids.read(0, _SAMPLE)
    return len(sample) >= _MIN_SAMPLE and bool(sample[1::2].max() < 16 < sample[::2].max() // 16)


def require_dtype(ids: StoredArray, given: str | None) -> None:
    """For a file that says its type: refuse another type from the user."""
    if given not in (None, ids.dtype.name):
        raise InvalidValueError(
            *(f"{ids.file.name} holds {ids.dtype.name}, but you passed ", Arg("dtype", given)),
            ". Leave that out.",
        )


def require_size(ids: StoredArray, says: str) -> None:
    """Refuse a file that doesn't end where its ids do. `says` names what gave their number."""
    if ids.end != ids.file.size:
        raise pa.ArrowInvalid(f"it has {ids.file.size:,} bytes, but {says} needs {ids.end:,}")
