"""Megatron's files and flat files as sources: speed against Parquet, and memory."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import arrowpack as ap
from benchmarks.files import WITH_PEAK, timed
from benchmarks.measure import heading, least_in_turns, on_cores, require, row, target

EOS = 50_256
SEQ_LENGTH = 2048
TOKENS = 100_000_000
LARGE_BYTES = 4_000_000_000
WORKER_MIB = 600
"""The bound that docs/benchmarks.md gives for one worker."""
FLAGS = ["--seq-length", SEQ_LENGTH, "--overflow", "split", "--no-position-ids", "--json"]


def run(scale: float) -> None:
    with tempfile.TemporaryDirectory() as name:
        against_parquet(Path(name), int(TOKENS * scale))
    with tempfile.TemporaryDirectory() as name:
        memory_on_a_large_file(Path(name), int(LARGE_BYTES * scale))


def documents(tokens: int) -> pa.ListArray:
    """Lengths with a long tail, as on the web, and ids whose frequencies follow Zipf's law."""
    random = np.random.default_rng(0)
    ends = np.cumsum(random.lognormal(6, 1, tokens // 100).astype(np.int64) + 1)
    ends = np.append(ends[ends < tokens], tokens)
    ids = np.exp(random.random(tokens, np.float32) * np.log(EOS - 1)).astype(np.int32)
    ids[ends - 1] = EOS
    return pa.ListArray.from_arrays(np.append(0, ends).astype(np.int32), ids)


def against_parquet(folder: Path, tokens: int) -> None:
    rows = documents(tokens)
    # Snappy and a dictionary are what pyarrow and datasets write by default.
    pq.write_table(pa.table({"input_ids": rows}), folder / "rows.parquet", row_group_size=1000)
    rows.values.to_numpy().astype(np.uint16).tofile(folder / "flat.bin")
    ap.pack_files(folder / "rows.parquet", folder / "whole", 1 << 20, "sequential")
    ap.export(folder / "whole", folder / "indexed", "megatron", eod=EOS, seed=None)
    sources = {
        "Parquet": [folder / "rows.parquet"],
        "Megatron": [folder / "indexed.bin"],
        "Flat": [folder / "flat.bin", "--eos", EOS, "--dtype", "uint16"],
    }

    def seconds(name: str) -> float:
        source, *flags = sources[name]
        command = ["-m", "arrowpack", "pack", source, folder / "out", *FLAGS, *flags]
        with on_cores(1):
            took, printed = timed(command, folder / "out", 1)
        report = json.loads(printed)
        require((report["sequences"], report["tokens_out"]) == (len(rows), tokens), name)
        return took

    times = dict(zip(sources, least_in_turns(seconds, sources, 3), strict=True))
    heading(f"Packing {tokens:,} tokens, on one core", "Source", "Seconds", "Speed over Parquet's")
    for name, took in times.items():
        speed = times["Parquet"] / took
        row(name, f"{took:.2f}", f"{speed:.2f}×")
        if name != "Parquet":
            target(f"{name} files against Parquet", speed >= 1, speed >= 1.3)


def memory_on_a_large_file(folder: Path, size: int) -> None:
    ids = documents(1 << 22).values.to_numpy().astype(np.uint32)
    repeats = max(round(size / ids.nbytes), 1)
    with (folder / "flat.bin").open("wb") as file:
        for _ in range(repeats):
            file.write(ids.data)
    flags = [*FLAGS, "--eos", EOS, "--dtype", "uint32", "--workers", 1]
    command = ["-c", WITH_PEAK, "pack", folder / "flat.bin", folder / "out", *flags]
    took, printed = timed(command, folder / "out", 1)
    report, peak = printed.splitlines()
    require(json.loads(report)["tokens_out"] == repeats * len(ids), "the large flat file")
    peak_mib = int(peak) / 2**20
    heading("One worker on a flat file", "Size", "Seconds", "Peak memory")
    row(f"{repeats * ids.nbytes / 1e9:.1f} GB", f"{took:.0f}", f"{peak_mib:,.0f} MiB")
    target("Memory on a large flat file", peak_mib < WORKER_MIB)
