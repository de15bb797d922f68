"""MDS, the format of mosaicml-streaming. A pack is a sample, with all its columns."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from arrowpack.core.columns.copying.gather import Runs, gatherer_for
from arrowpack.core.columns.copying.kernels import INDEX_BITS
from arrowpack.core.columns.index import as_arrow, as_numpy, is_number
from arrowpack.core.columns.packs import Packs
from arrowpack.errors import Arg, InvalidTypeError, InvalidValueError, RowError
from arrowpack.exports.base import Create, Export, Read
from arrowpack.util.arrays import Ints, offsets_of

_SIZE_LIMIT = 1 << 26
_HEADER_BYTES = 1 << 12  # room for a shard's config


class _Bytes(NamedTuple):
    """A run of bytes for each sample."""

    data: NDArray[np.uint8]
    sizes: Ints


class _Samples(NamedTuple):
    encodings: dict[str, str]
    data: NDArray[np.uint8]
    sizes: Ints


class Mds(Export):
    name = "MDS"
    holds_any_column = True

    def encode(self, packs: Packs) -> _Samples:
        names = {name: name for name in packs.columns}
        if self.tokens_as is not None:
            if self.tokens_as in names.keys() - {self.column}:
                raise InvalidValueError(
                    Arg("tokens_as", self.tokens_as),
                    " names another column. To replace that column, pass ",
                    self.dropping(self.tokens_as),
                    ".",
                )
            names[self.tokens_as] = names.pop(self.column)
        encodings, sizes, runs = {}, [], []
        for name, stored in sorted(names.items()):
            values, counts = packs.values(stored), packs.sizes[stored]
            encodings[name], own = _column(stored, values, counts, self.dropping(stored))
            sizes.append(sum(cells.sizes for cells in own))
            runs += own
        header = np.stack(sizes, axis=1).astype("<u4").view(np.uint8)
        runs.insert(0, _Bytes(header.ravel(), np.full(len(header), header.shape[1])))
        return _Samples(encodings, *_joined(runs))

    def write(self, read: Read, create: Create) -> None:
        shards: list[dict[str, Any]] = []
        for some in _shards(read()):
            name, encodings = f"shard.{len(shards):05d}.mds", some[0].encodings
            config = {
                **{"version": 2, "format": "mds", "compression": None, "hashes": []},
                "size_limit": _SIZE_LIMIT,
                "column_names": list(encodings),
                "column_encodings": list(encodings.values()),
                "column_sizes": [None] * len(encodings),
            }
            text = json.dumps(config, sort_keys=True).encode()
            sizes = np.concatenate([cells.sizes for cells in some])
            offsets = offsets_of(sizes) + 4 * (len(sizes) + 2) + len(text)
            if offsets[-1] >= 1 << 32:
                raise InvalidValueError("A pack has over 4 GiB, which MDS can't hold.")
            with create(name) as file:
                file.write(np.append(len(sizes), offsets).astype("<u4").tobytes() + text)
                for cells in some:
                    file.write(cells.data.data)
            raw_data = {"basename": name, "bytes": int(offsets[-1]), "hashes": {}}
            shards.append({**config, "samples": len(sizes), "raw_data": raw_data, "zip_data": None})
        with create("index.json") as file:
            file.write(json.dumps({"shards": shards, "version": 2}, sort_keys=True).encode())

    def usage(self, destination: str) -> str:
        where = "remote" if "://" in destination else "local"
        return f"StreamingDataset({where}={destination!r}, shuffle=True, batch_size=...)"


def _column(name: str, values: pa.Array, counts: Ints, drop: Arg) -> tuple[str, list[_Bytes]]:
    """The column's encoding, and the runs that make up its value in each sample."""
    remedy = " To leave that column out, pass ", drop, "."
    if not is_number(values.type):
        items = values.to_pylist()
        try:
            texts = [json.dumps(items[a:b]).encode() for a, b in pairwise(offsets_of(counts))]
        except TypeError:
            raise InvalidTypeError(
                f"Column {name!r} has values of {values.type}, which MDS can't hold.", *remedy
            ) from None
        sizes = np.fromiter(map(len, texts), np.int64, len(texts))
        return "json", [_Bytes(np.frombuffer(b"".join(texts), np.uint8), sizes)]
    if values.null_count:
        row = np.searchsorted(np.cumsum(counts), np.argmax(values.is_null()), "right")
        raise RowError(f"Column {name!r} has a null in", row, ", which MDS can't hold.", *remedy)
    numbers = as_numpy(values.cast(pa.uint8()) if values.type == pa.bool_() else values)

    # An array starts with a byte that says "one axis, its size in 2^power bytes", and that size.
    powers = np.searchsorted([1 << 8, 1 << 16], counts, "right")
    shapes = np.column_stack([4 + powers, counts.astype("<u4")[:, None].view(np.uint8)])
    used = 1 + (1 << powers)
    return f"ndarray:{numbers.dtype}", [
        _Bytes(shapes[np.arange(5) < used[:, None]].astype(np.uint8), used),
        _Bytes(numbers.view(np.uint8), counts * numbers.itemsize),
    ]


def _joined(runs: list[_Bytes]) -> _Bytes:
    """For each sample, its runs in order."""
    chunks = [as_arrow(cells.data.view(np.int8)) for cells in runs]
    assert all(len(cells.data) == cells.sizes.sum() for cells in runs)
    starts = [
        number << INDEX_BITS | offsets_of(cells.sizes)[:-1] for number, cells in enumerate(runs)
    ]
    sizes = np.column_stack([cells.sizes for cells in runs])
    interleaved = Runs(np.column_stack(starts).ravel(), sizes.ravel(), int(sizes.sum()))
    joined = gatherer_for(chunks, pa.int8()).gather(interleaved)
    return _Bytes(as_numpy(joined).view(np.uint8), sizes.sum(axis=1))


def _shards(batches: Iterable[_Samples]) -> Iterator[list[_Samples]]:
    """The samples of each shard. Where a shard ends doesn't depend on the batches."""
    held: list[_Samples] = []
    room = _SIZE_LIMIT - _HEADER_BYTES
    for encodings, data, sizes in batches:
        while len(sizes):
            count = max(int(np.searchsorted(np.cumsum(sizes + 4), room, "right")), not held)
            size = int(sizes[:count].sum())
            held.append(_Samples(encodings, data[:size], sizes[:count]))
            data, sizes, room = data[size:], sizes[count:], room - size - 4 * count
            if len(sizes):
                yield held
                held, room = [], _SIZE_LIMIT - _HEADER_BYTES
    if held:
        yield held
