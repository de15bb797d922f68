"""The Parquet job as a whole process: speed, memory, scaling, and being killed."""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import arrowpack as ap
from benchmarks.measure import CORES, heading, least_in_turns, on_cores, require, row, target
from benchmarks.shapes import CHAT, Shape

WITH_TRL = """
import sys, datasets, trl
datasets.disable_progress_bars()
source, destination, cache, cores = sys.argv[1:]
how = {"num_proc": int(cores)} if cores != "1" else {}
rows = datasets.load_dataset("parquet", data_files=source, split="train", cache_dir=cache)
trl.pack_dataset(rows, 2048, map_kwargs=how).to_parquet(destination)
"""
# The encoding is the one that the job uses for these columns.
REWRITE = """
import sys, pyarrow.parquet as pq
pq.write_table(
    pq.read_table(sys.argv[1]), sys.argv[2], compression="zstd", compression_level=1,
    use_dictionary=False, write_statistics=False,
    column_encoding={"labels.list.element": "DELTA_BINARY_PACKED"},
)
"""
WITH_PEAK = """
import atexit, sys
from arrowpack.cli import main
from benchmarks.measure import memory
atexit.register(lambda: print(memory("VmHWM")))
main()
"""
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def run(scale: float) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Truncated beforehand, so that every program reads and writes the same tokens.
        table = CHAT.table(scale)
        table = pa.table(
            [pc.list_slice(column, 0, CHAT.seq_length) for column in table], table.schema.names
        )
        pq.write_table(table, folder / "chat.parquet", row_group_size=10_000)
        against_peers(folder)
        cost_of_shuffling(folder)
        memory_and_scaling(folder, scale)
        kills(folder)


def pack_flags(source: Path, destination: Path, *more: str) -> list[str]:
    flags = ["--seq-length", str(CHAT.seq_length), "--overflow", "truncate", "--no-position-ids"]
    return ["pack", str(source), str(destination), *flags, *more]


def timed(args: list[object], out: Path, runs: int) -> tuple[float, str]:
    """The least seconds of a Python process that writes into the emptied folder `out`."""
    env = {**os.environ, "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    times = []
    for _ in range(runs):
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        started = time.perf_counter()
        command = [sys.executable, *map(str, args)]
        printed = subprocess.run(
            command, check=True, capture_output=True, text=True, env=env
        ).stdout
        times.append(time.perf_counter() - started)
    return min(times), printed


def fingerprint(path: Path) -> list[tuple[int, int]]:
    """The length and the sum of the tokens of each sequence, in no order."""
    ids = ap.unpack(pq.read_table(path))["input_ids"].to_numpy()
    return sorted((len(tokens), int(tokens.sum())) for tokens in ids)


def against_peers(folder: Path) -> None:
    source, out = folder / "chat.parquet", folder / "out"
    heading(
        "The chat shape, Parquet to Parquet",
        *("Cores", "Into", "arrowpack", "TRL", "Faster by", "pyarrow rewrite", "Faster by"),
    )
    names = {"one file": "packed.parquet", "a folder": "packed"}
    fingerprints = {}

    def seconds(cores: int, name: str) -> float:
        if name == "trl.parquet":
            args = ["-c", WITH_TRL, source, out / name, out / "cache", cores]
        elif name == "copy.parquet":
            args = ["-c", REWRITE, source, out / name]
        else:
            args = ["-m", "arrowpack", *pack_flags(source, out / name)]
        with on_cores(cores):
            took, _ = timed(args, out, 1)
        if name != "copy.parquet" and name not in fingerprints:
            fingerprints[name] = fingerprint(out / name)
        return took

    for cores in CORES:
        fingerprints.clear()
        outputs = ["trl.parquet", "copy.parquet", *names.values()]
        trl, rewrite, *jobs = least_in_turns(partial(seconds, cores), outputs, turns=3)
        for (into, name), ours in zip(names.items(), jobs, strict=True):
            require(fingerprints[name] == fingerprints["trl.parquet"], f"the job into {into}")
            target(f"TRL, {into}, {cores} cores", trl >= 4 * ours, trl >= 10 * ours)
            target(f"rewrite, {into}, {cores} cores", rewrite >= 0.85 * ours, rewrite >= 1.2 * ours)
            peers = ((f"{peer:.1f} s", f"{peer / ours:.2f}×") for peer in (trl, rewrite))
            row(cores, into, f"{ours:.1f} s", *(cell for pair in peers for cell in pair))


def cost_of_shuffling(folder: Path) -> None:
    source, out = folder / "chat.parquet", folder / "out"
    heading("The cost of the default order", "Order", "Time", "Peak memory")
    results = []
    for order, flags in (("shuffled", []), ("longest first", ["--no-shuffle"])):
        args = ["-c", WITH_PEAK, *pack_flags(source, out / "packed", "--workers", "1", *flags)]
        seconds, printed = timed(args, out, 5)
        results.append((seconds, int(printed.split()[-1]) / 2**20))
        row(order, f"{seconds:.1f} s", f"{results[-1][1]:,.0f} MiB")
    (seconds, peak), (plain_seconds, plain_peak) = results
    target("shuffling, time", seconds <= 1.1 * plain_seconds)
    target("shuffling, memory", peak <= 1.05 * plain_peak)


def write_corpus(folder: Path, shape: Shape, tokens: float) -> None:
    folder.mkdir()
    while tokens > 0:
        number = len(list(folder.iterdir()))
        table = shape.table(min(0.115, tokens / 8e7), seed=number)
        pq.write_table(table, folder / f"{number:03}.parquet", row_group_size=5000)
        tokens -= len(table["input_ids"].chunk(0).values)


def memory_and_scaling(folder: Path, scale: float) -> None:
    sizes, out = {"small": 1e8 * scale, "large": 1e9 * scale}, folder / "out"
    for name, tokens in sizes.items():
        write_corpus(folder / name, CHAT, tokens)
    pa.default_memory_pool().release_unused()
    heading(
        f"{sizes['small']:,.0f} tokens, and ten times as many",
        *("Job", "Peak memory", "Time", "Tokens per second"),
    )
    for flags in ("--workers 1", "--workers 2", "--workers 1 --window all"):
        seconds, peaks = [], []
        for name in sizes:
            args = ["-c", WITH_PEAK, *pack_flags(folder / name, out / "packed", *flags.split())]
            took, printed = timed(args, out, 1)
            seconds.append(took)
            peaks.append(int(printed.split()[-1]) / 2**20)
        workers = int(flags.split()[1])
        target(f"memory, {flags}", max(peaks) < 1024 * workers)
        target(f"scaling, {flags}", seconds[1] <= 12 * seconds[0])
        row(
            f"`{flags}`",
            f"{peaks[0]:,.0f} and {peaks[1]:,.0f} MiB",
            f"{seconds[0]:.1f} and {seconds[1]:.1f} s",
            f"{sizes['large'] / seconds[1] / 1e6:.0f} million",
        )


def kills(folder: Path) -> None:
    out = folder / "out"
    args = ["-m", "arrowpack", *pack_flags(folder / "small", out, "--shard-size", "4000000")]
    seconds, _ = timed(args, out, 1)
    expected = (out / "_arrowpack.json").read_text(), sorted(out.iterdir())
    moments, same, killed = random.Random(0), 0, 0
    while killed < 20:
        shutil.rmtree(out, ignore_errors=True)
        with subprocess.Popen([sys.executable, *args], **QUIET) as process:
            time.sleep(moments.uniform(0.15, 1) * seconds)  # before that, Python is still starting
            process.kill()
        if process.returncode:
            killed += 1
            subprocess.run([sys.executable, *args], check=True, **QUIET)
            # The manifest holds the checksums that the resumed job took of every part.
            same += ((out / "_arrowpack.json").read_text(), sorted(out.iterdir())) == expected
    heading("Killed at a random moment, then resumed", "Kills", "Same bytes")
    target("kills", same == killed)
    row(killed, same)
