"""`export`, beside reading the same packs with pyarrow."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import arrowpack as ap
from benchmarks.files import write_corpus
from benchmarks.measure import CORES, best, heading, ms, on_cores, require, row, target
from benchmarks.paths import writer
from benchmarks.shapes import CHAT

# The random ids have no EOD. Its check reads one token per sequence.
FORMATS = {"megatron": {"eod": 0, "drop": ["boundaries"]}, "bridge": {}, "mds": {}}


def run(scale: float) -> None:
    with tempfile.TemporaryDirectory() as name:
        rows, packed, out = (Path(name) / one for one in ("rows", "packed", "out"))
        write_corpus(rows, CHAT, 1e8 * scale)
        report = ap.pack_files(rows, packed, CHAT.seq_length, overflow="split")
        heading(
            "Export", "Format", "Cores", "Size", "Read", "Export", "Times the read", "A plain write"
        )
        for cores in CORES:
            with on_cores(cores):
                read = best(partial(pq.read_table, packed), 3)
                for format_name, options in FORMATS.items():
                    export = partial(ap.export, packed, out / "x", format_name, **options)
                    seconds = best(export, 3, before=partial(shutil.rmtree, out, True))
                    size = sum(one.stat().st_size for one in out.rglob("*"))
                    require(size >= 2 * report.tokens_out, "the size of the export")
                    times = seconds / read
                    target(f"export: {format_name}, {cores} cores", times <= 2, times <= 1.3)
                    cells = f"{size / 1e6:,.0f} MB", ms(read), ms(seconds), f"{times:.2f}×"
                    row(format_name, cores, *cells, ms(plain_write(out, size)))


def plain_write(folder: Path, size: int) -> float:
    """Of as many bytes as the export has, without flushing them to the disk."""
    path = folder / "bytes"
    return best(writer(path, np.ones(size, np.uint8)), 2, before=partial(path.unlink, True))
