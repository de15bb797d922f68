"""Ids with no index, as nanoGPT, llm.c and OLMo keep them. One id ends or starts each document."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from arrowpack.errors import Arg, InvalidValueError, Placeholder
from arrowpack.sources.base import Batch, Batches, Description, File, Unit
from arrowpack.sources.ids.arrays import (
    ID_SCHEMA,
    IDS_PER_BATCH,
    StoredArray,
    id_rows,
    looks_wider,
    require_dtype,
    require_size,
)
from arrowpack.sources.marked import MarkedFormat, equal_units
from arrowpack.util.arrays import Ints

_HEADER_BYTES = 1 << 10
"""The size of llm.c's header. NumPy's is shorter, for an array of integers."""
_LLM_C_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
"""By the first two numbers of the header. The third is the number of ids."""
_FIRST_SEARCH = 1 << 14


@dataclass(frozen=True)
class FlatIds(MarkedFormat):
    """Each marker stays in its document. Ids before the first or after the last are one, too."""

    suffixes = (".bin", ".npy", ".ds")
    eos: int | None = None
    bos: int | None = None
    dtype: str | None = None

    def describe(
        self, file: File, columns: Sequence[str] | None, unit_size: int | None = None
    ) -> Description:
        if self.eos is None and self.bos is None:
            raise _needs_marker(file)
        ids = self._ids(file)
        if ids.length and self.next_start(file, range(ids.length)) is None:
            marker = Arg("bos", self.bos) if self.eos is None else Arg("eos", self.eos)
            raise InvalidValueError(
                *(f"Read as {ids.dtype.name}, {file.name} never has the id of ", marker),
                f" among its {ids.length:,} tokens. Check that id, and the type.",
            )
        return ID_SCHEMA, equal_units(file, ids.length, unit_size)

    def column_names(self, file: File) -> list[str]:
        return list(ID_SCHEMA.names)

    def read(self, units: Sequence[Unit], schema: pa.Schema, selects: bool) -> Batches:
        ids = self._ids(units[0].file)
        for unit in units:
            span = self.span(unit, ids.length)
            start = span.start
            for found in self._starts(ids, span, IDS_PER_BATCH):
                inner = found[(found > start) & (found < span.stop)]
                if len(inner):
                    stop = int(inner[-1])
                    share = unit.size * (stop - start) / len(span)
                    yield Batch(id_rows(ids, np.append(start, inner)), share)
                    start = stop
            if span:
                share = unit.size * (span.stop - start) / len(span)
                yield Batch(id_rows(ids, np.array([start, span.stop])), share)

    def next_start(self, file: File, places: range) -> int | None:
        blocks = self._starts(self._ids(file), places, _FIRST_SEARCH)
        return next((int(found[0]) for found in blocks if len(found)), None)

    def _starts(self, ids: StoredArray, places: range, block: int) -> Iterator[Ints]:
        """The starts that the markers in `places` give, in blocks that grow to a batch."""
        marker, shift = (self.bos, 0) if self.eos is None else (self.eos, 1)
        start = places.start
        while start < places.stop:
            stop = min(start + block, places.stop)
            yield np.flatnonzero(ids.read(start, stop) == marker) + (start + shift)
            start = stop
            block = min(2 * block, IDS_PER_BATCH)

    def _ids(self, file: File) -> StoredArray:
        """The content decides, not the name: OLMo's `.npy` files have no header."""
        header = StoredArray(file, np.dtype(np.uint8), 0, file.size).read(0, _HEADER_BYTES)
        ids = _after_npy_header(file, bytes(header)) or _after_llm_c_header(file, bytes(header))
        if ids is None:
            return self._without_header(file)
        require_dtype(ids, self.dtype)
        require_size(ids, "its header")
        return ids

    def _without_header(self, file: File) -> StoredArray:
        if self.dtype is None:
            raise InvalidValueError(
                f"{file.name} doesn't say the type of its ids. Pass the type that it was ",
                *("written with, such as ", Arg("dtype", "uint16"), "."),
            )
        dtype = np.dtype(self.dtype).newbyteorder("<")
        length, rest = divmod(file.size, dtype.itemsize)
        if rest:
            raise InvalidValueError(
                f"{file.name} has {file.size:,} bytes, which is no whole number of {self.dtype}. ",
                *("It is cut short, or ", Arg("dtype"), " is wrong."),
            )
        ids = StoredArray(file, dtype, 0, length)
        if dtype.itemsize < 8 and looks_wider(ids):
            raise InvalidValueError(
                f"Read as {self.dtype}, every second id of {file.name} is 0 or nearly so. Its ids ",
                *("are wider. Pass ", Arg("dtype", f"uint{16 * dtype.itemsize}"), "."),
            )
        return ids


def _after_npy_header(file: File, header: bytes) -> StoredArray | None:
    if not header.startswith(npy.MAGIC_PREFIX):
        return None
    stream = io.BytesIO(header)
    stream.seek(npy.MAGIC_LEN)
    is_version_1 = header.startswith(npy.MAGIC_PREFIX + b"\x01")
    try:
        read: Any = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, _, dtype = read(stream)
    except ValueError as error:
        raise pa.ArrowInvalid(str(error)) from None
    if len(shape) != 1 or dtype.kind not in "iu":
        raise InvalidValueError(
            f"{file.name} holds {dtype} of shape {shape}, not a flat array of token ids. Leave it "
            "out, or save it as integers with one dimension."
        )
    return StoredArray(file, dtype, stream.tell(), shape[0])


def _after_llm_c_header(file: File, header: bytes) -> StoredArray | None:
    magic, version, length = struct.unpack_from("<iiI", header.ljust(_HEADER_BYTES, b"\0"))
    dtype = _LLM_C_TYPES.get((magic, version))
    return None if dtype is None else StoredArray(file, np.dtype(dtype), _HEADER_BYTES, length)


def _needs_marker(file: File) -> InvalidValueError:
    any_id = Placeholder("ID")
    return InvalidValueError(
        f"{file.name} has no index beside it, so its documents are unknown. If it has one, put "
        "that in the same folder. Otherwise pass ",
        *(Arg("eos", any_id), " with the id that ends each document, or "),
        *(Arg("bos", any_id), " with the id that starts each."),
    )
