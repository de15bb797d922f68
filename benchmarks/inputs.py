"""The job on harder inputs: JSON Lines, wide rows, lengths that need `tight`, and Ctrl-C."""

import json
import math
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.files import QUIET, WITH_PEAK, fingerprint, timed
from benchmarks.measure import CORES, heading, on_cores, require, row, target
from benchmarks.real_ids import TOKENS
from benchmarks.shapes import CHAT, SHORT

RELEASE = "21a2537"
FROM_FOLDER = """
import sys
sys.path.insert(0, sys.argv.pop(1))
from arrowpack.cli import main
main()
"""
ROOT = Path(__file__).resolve().parents[1]


def run(scale: float) -> None:
    for part in (json_lines, tight, wide_rows):
        with tempfile.TemporaryDirectory() as name:
            part(Path(name), scale)


def json_lines(folder: Path, scale: float) -> None:
    release, source, out = folder / "release", folder / "rows.jsonl", folder / "out"
    release.mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASE, "arrowpack"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=release, check=True)
    heading("JSON Lines of token ids", "Rows", "Cores", "Release 0.1.0", "Now", "Faster by")
    ids = pq.read_table(TOKENS / "gsm8k_gpt2.parquet")["input_ids"]
    real = pa.concat_tables([pa.table({"input_ids": ids, "labels": ids})] * math.ceil(20 * scale))
    inputs = [(one.name, one.table(scale / 2), one.seq_length) for one in (SHORT, CHAT)]
    for label, table, seq_length in [*inputs, ("GSM8K, repeated", real, 2048)]:
        with source.open("w") as file:
            for batch in table.to_batches(10_000):
                file.writelines(json.dumps(one) + "\n" for one in batch.to_pylist())
        flags = ["pack", source, out / "p", "--seq-length", seq_length, "--overflow", "split"]
        for cores in CORES:
            times, found = [], []
            with on_cores(cores):
                for code in (release, ROOT):
                    times.append(timed(["-c", FROM_FOLDER, code, *flags], out, 3)[0])
                    found.append(fingerprint(out / "p"))
            require(found[0] == found[1], f"JSON Lines, {label}")
            before, now = times
            target(f"JSON Lines, {label}, {cores} cores", now <= before)
            name = f"{label}, {source.stat().st_size / 1e6:,.0f} MB"
            row(name, cores, f"{before:.1f} s", f"{now:.1f} s", f"{before / now:.1f}×")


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
