"""The job on harder inputs: JSON Lines, wide rows, lengths that need `tight`, and Ctrl-C."""

import json
import math
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.files import QUIET, WITH_PEAK, timed
from benchmarks.measure import CORES, heading, least_in_turns, on_cores, require, row, target
from benchmarks.real_ids import TOKENS
from benchmarks.shapes import CHAT, SHORT

WITH_PYARROW = """
import sys, pyarrow.json, pyarrow.parquet
pyarrow.parquet.write_table(pyarrow.json.read_json(sys.argv[1]), sys.argv[2], compression="zstd")
"""


def run(scale: float) -> None:
    for part in (json_lines, compressed, tight, wide_rows):
        with tempfile.TemporaryDirectory() as name:
            part(Path(name), scale)


def json_lines(folder: Path, scale: float) -> None:
    """Beside pyarrow, which only converts the file, and holds all of it in memory."""
    source, out = folder / "rows.jsonl", folder / "out"
    heading("JSON Lines of token ids", "Rows", "Cores", "pyarrow", "The job", "Times pyarrow's")
    ids = pq.read_table(TOKENS / "gsm8k_gpt2.parquet")["input_ids"]
    real = pa.concat_tables([pa.table({"input_ids": ids, "labels": ids})] * math.ceil(20 * scale))
    inputs = [(shape.name, shape.table(scale / 2), shape.seq_length) for shape in (SHORT, CHAT)]
    for label, table, seq_length in [*inputs, ("GSM8K, repeated", real, 2048)]:
        with source.open("w") as file:
            for batch in table.to_batches(10_000):
                file.writelines(json.dumps(record) + "\n" for record in batch.to_pylist())
        flags = ["pack", source, out / "p", "--seq-length", seq_length, "--overflow", "split"]
        for cores in CORES:
            with on_cores(cores):
                peer, _ = timed(["-c", WITH_PYARROW, source, out / "p"], out, 3)
                expected = sums(out / "p")
                ours, _ = timed(["-m", "arrowpack", *flags], out, 3)
            require(sums(out / "p") == expected, f"JSON Lines, {label}")
            name = f"{label}, {source.stat().st_size / 1e6:,.0f} MB"
            row(name, cores, f"{peer:.1f} s", f"{ours:.1f} s", f"{ours / peer:.1f}×")


def compressed(folder: Path, scale: float) -> None:
    """One worker reads and writes on two threads, so it gains from a second core too."""
    out = folder / "out"
    table = CHAT.table(scale / 2)
    expected = sums_of(table)
    encoder = msgspec.json.Encoder()

    def job(source: Path, case: tuple[int, int]) -> float:
        cores, workers = case
        pack = ["-m", "arrowpack", "pack", source, out / "p", "--seq-length", CHAT.seq_length]
        with on_cores(cores):
            took, _ = timed([*pack, "--overflow=split", f"--workers={workers}"], out, 1)
        require(sums(out / "p") == expected, f"{source.name}, {workers} workers")
        return took

    heading(
        "One compressed file of JSON Lines",
        *("File", "One worker, one core", "One worker, two cores", "Two workers", "Faster by"),
    )
    for suffix in ("zst", "gz"):
        source = folder / f"rows.jsonl.{suffix}"
        with pa.output_stream(source) as file:
            for batch in table.to_batches(10_000):
                file.write(encoder.encode_lines(batch.to_pylist()))
        seconds = least_in_turns(partial(job, source), [(1, 1), (2, 1), (2, 2)], turns=5)
        ratios = [slower / seconds[2] for slower in seconds[:2]]
        target(f"two workers, {source.name}", ratios[1] >= 1.6, ratios[1] >= 1.9)
        times = (f"{own:.1f} s" for own in seconds)
        row(source.name, *times, f"{ratios[0]:.2f}×; {ratios[1]:.2f}×")


def sums(path: Path) -> list[int]:
    return sums_of(pq.read_table(path, columns=["input_ids", "labels"]))


def sums_of(table: pa.Table) -> list[int]:
    return [pc.sum(pc.list_flatten(column)).as_py() for column in table]


def tokens_of(lengths: np.ndarray, random: np.random.Generator) -> pa.Array:
    offsets = np.concatenate([[0], lengths.cumsum()])
    return pa.ListArray.from_arrays(offsets, random.integers(0, 50_000, offsets[-1], np.int32))


def tight(folder: Path, scale: float) -> None:
    source, out, random = folder / "rows.parquet", folder / "out", np.random.default_rng(0)
    lengths = random.normal(700, 150, int(34e6 * scale / 700)).astype(np.int64).clip(1)
    pq.write_table(pa.table({"input_ids": tokens_of(lengths, random)}), source, 5000)
    pack = ["-m", "arrowpack", "pack", source, out / "p", "--seq-length", 2048, "--json"]
    heading("Lengths from normal(700, 150), at 2,048", "Job", "Packs", "Time", "Ctrl-C takes")
    results = []
    for flags in ("--strategy bfd", "--strategy tight", "--strategy tight --window all"):
        args = [*pack, *flags.split()]
        seconds, printed = timed(args, out, 3)
        results.append((json.loads(printed)["packs"], seconds))
        wait = max(interrupted([*args, "--overwrite"], seconds * part) for part in (0.4, 0.55, 0.7))
        target(f"Ctrl-C, {flags}", wait <= 2)
        row(f"`{flags}`", f"{results[-1][0]:,}", f"{seconds:.1f} s", f"{wait:.1f} s")
    (most, fastest), (packs, seconds), (fewest, _) = results
    target("tight in a job: time", seconds <= 3 * fastest)
    target("tight in a job: packs", most - packs >= 0.9 * (most - fewest))


def interrupted(args: list[object], after: float) -> float:
    """The seconds from the signal to the exit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    with subprocess.Popen([sys.executable, *map(str, args)], **QUIET) as process:
        time.sleep(after)
        process.send_signal(signal.SIGINT)
        started = time.perf_counter()
    require(process.returncode != 0, "a job ended before its Ctrl-C")
    return time.perf_counter() - started


def wide_rows(folder: Path, scale: float) -> None:
    source, random = folder / "rows", np.random.default_rng(0)
    source.mkdir()
    pack = "pack --seq-length 2048 --row-index row --workers 1 {0}/rows"
    commands = {
        "inspect": "inspect {0}/rows",
        "pack --window all": pack + " {0}/out/p --window all",
        "pack": pack + " {0}/packed/p",
        "verify": "verify {0}/rows {0}/packed/p",
        "unpack": "unpack {0}/packed/p {0}/out/u",
        "unpack --row-index": "unpack {0}/packed/p {0}/out/u --row-index row",
    }
    peaks = {name: [] for name in commands}
    for files in (range(1), range(1, 10)):
        for number in files:
            rows = int(3000 * scale)
            table = {
                "input_ids": tokens_of(random.integers(20, 200, rows), random),
                "image": [random.bytes(100_000) for _ in range(rows)],
            }
            pq.write_table(pa.table(table), source / f"{number}.parquet")
        for name, command in commands.items():
            out = folder / ("packed" if name == "pack" else "out")
            _, printed = timed(["-c", WITH_PEAK, *command.format(folder).split()], out, 1)
            peaks[name].append(int(printed.split()[-1]) / 2**20)
    heading("Rows that carry 100 kB", "Command", f"{0.3 * scale:g} GB", f"{3 * scale:g} GB")
    for name, found in peaks.items():
        target(f"memory, wide rows, {name}", max(found) < 1024)
        row(f"`{name}`", *(f"{peak:,.0f} MiB" for peak in found))
