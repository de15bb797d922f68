"""`export`, beside reading the same packs with pyarrow."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import arrowpack as ap
from benchmarks.files import write_corpus
from benchmarks.measure import CORES, best, heading, ms, on_cores, require, row, target
from benchmarks.paths import writer
from benchmarks.shapes import CHAT

FORMATS = {"megatron": {"eod": 0}, "bridge": {}, "mds": {}}


def run(scale: float) -> None:
    with tempfile.TemporaryDirectory() as name:
        rows, packed, out = (Path(name) / child for child in ("rows", "packed", "out"))
        write_corpus(rows, CHAT, 1e8 * scale)
        ap.pack_files(rows, packed, CHAT.seq_length, overflow="split")
        ids = pq.read_table(packed, columns=["input_ids"])["input_ids"]
        heading(
            "Export", "Format", "Cores", "Size", "Read", "Export", "Times the read", "A plain write"
        )
        for cores in CORES:
            with on_cores(cores):
                read = best(partial(pq.read_table, packed), 3)
                for format_name, options in FORMATS.items():
                    export = partial(ap.export, packed, out / "x", format_name, **options)
                    seconds = best(export, 3, before=partial(shutil.rmtree, out, True))
                    size = sum(path.stat().st_size for path in out.rglob("*"))
                    shutil.rmtree(out)
                    export(seed=None)  # in the stored order, so that it can be compared
                    require(holds(out, format_name, ids), f"the tokens of {format_name}")
                    times = seconds / read
                    target(f"export: {format_name}, {cores} cores", times <= 2, times <= 1.3)
                    cells = f"{size / 1e6:,.0f} MB", ms(read), ms(seconds), f"{times:.2f}×"
                    row(format_name, cores, *cells, ms(plain_write(out, size)))


def holds(folder: Path, format_name: str, ids: pa.ChunkedArray) -> bool:
    """Whether the export has the ids of every pack, in order."""
    if format_name == "bridge":
        return pq.read_table(folder / "x")["input_ids"].cast(ids.type).equals(ids)
    pattern, dtype = ("*.bin", np.uint16) if format_name == "megatron" else ("*.mds", np.int32)
    data, at = b"".join(path.read_bytes() for path in sorted(folder.rglob(pattern))), 0
    for pack in ids.to_numpy():
        if (at := data.find(tokens := pack.astype(dtype).tobytes(), at)) < 0:
            return False
        at += len(tokens)
    return True


def plain_write(folder: Path, size: int) -> float:
    """Of as many bytes as the export has, without flushing them to the disk."""
    path = folder / "bytes"
    return best(writer(path, np.ones(size, np.uint8)), 2, before=partial(path.unlink, True))
