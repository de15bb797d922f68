"""`PackedDataset`: speed beside `datasets`, the bytes that a rank reads, memory, and mixing."""

import os
import shutil
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import datasets
import numpy as np
import torch

import arrowpack as ap
from arrowpack.storage.packed import PackedOutput
from arrowpack.torch import PackedLoader
from benchmarks.files import write_corpus
from benchmarks.measure import best, heading, in_new_process, on_cores, require, row, target
from benchmarks.shapes import CHAT

RANK = """
import arrowpack as ap
from arrowpack.torch import PackedLoader
from benchmarks.loading import bytes_read
from benchmarks.measure import memory
resident, read = memory("VmRSS"), bytes_read()
dataset = ap.PackedDataset({source!r}, seed=0)
for batch in PackedLoader(dataset, 64, rank={ranks} - 1, world_size={ranks}):
    pass
print(bytes_read() - read, memory("VmHWM") - resident)
"""


def bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def run(scale: float) -> None:
    with tempfile.TemporaryDirectory() as name:
        small, other, large = (Path(name) / one for one in ("small", "other", "large"))
        for path, tokens, options in (
            (small, 1e8, {}),
            (other, 1e8 * 3 / 7, {"max_sequences": 4}),  # its packs are less full
            (large, 1e9, {}),
        ):
            write_corpus(rows := Path(name) / "rows", CHAT, tokens * scale)
            ap.pack_files(rows, path, CHAT.seq_length, overflow="split", **options)
            shutil.rmtree(rows)
        speed(small)
        mix = {str(small): 0.7, str(other): 0.3}
        ranks({"100M": {str(small): 1}, "1B": {str(large): 1}, "A mix of 143M": mix})
        shares(mix)


def speed(folder: Path) -> None:
    def ours() -> int:
        loader = PackedLoader(ap.PackedDataset(folder, seed=0), 64, drop_last=False)
        rows = (
            {k: torch.from_numpy(v) for k, v in one.items()} for batch in loader for one in batch
        )
        return sum(len(one["input_ids"]) for one in rows)

    def with_datasets() -> int:
        rows = datasets.load_dataset(str(folder), split="train", streaming=True)
        return sum(len(one["input_ids"]) for one in rows.shuffle(seed=0).with_format("torch"))

    def with_litdata() -> int:
        rows = litdata.StreamingDataset(str(copy), item_loader=ParquetLoader(), shuffle=True)
        tensors = ({k: torch.from_numpy(np.array(v)) for k, v in one.items()} for one in rows)
        return sum(len(one["input_ids"]) for one in tensors)

    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    sys.path.append(str(Path(sys.prefix) / "peers"))
    import litdata
    from litdata.streaming.item_loader import ParquetLoader

    copy = shutil.copytree(folder, folder.with_name("indexed"), ignore=shutil.ignore_patterns("_*"))
    with redirect_stdout(sys.stderr):
        litdata.index_parquet_dataset(str(copy))
    heading(
        "Shuffled packs as tensors, one core",
        "Loader",
        "Tokens per second",
        "arrowpack is faster by",
    )
    results, tokens = {}, PackedOutput.open(folder).report.tokens_out
    with on_cores(1):
        for name, work in {
            "arrowpack": ours,
            "datasets": with_datasets,
            "litdata": with_litdata,
        }.items():
            seconds = best(lambda work=work: require(work() == tokens, "the tokens of an epoch"), 3)
            results[name] = tokens / seconds
            row(name, f"{results[name] / 1e6:.1f}M", f"{results['arrowpack'] / results[name]:.1f}×")
    times = results["arrowpack"] / results["datasets"]
    target("loading: speed", times >= 8, times >= 20 and results["arrowpack"] > results["litdata"])


def ranks(sources: dict[str, dict[str, float]]) -> None:
    heading("One rank's epoch", "Tokens", "Ranks", "Bytes read, over its share", "Memory")
    for name, source in sources.items():
        stored = sum(part.stat().st_size for path in source for part in Path(path).iterdir())
        for count in (1, 8):
            read, peak = map(int, in_new_process(RANK.format(source=source, ranks=count)).split())
            times = read * count / stored
            target(f"loading: bytes, {name}, {count} ranks", times <= 2, times <= 1.1)
            target(f"loading: memory, {name}, {count} ranks", peak <= 2**30, peak <= 2**28)
            row(name, count, f"{times:.2f}×", f"{peak / 2**20:,.0f} MiB")


def shares(mix: dict[str, float]) -> None:
    dataset = ap.PackedDataset(mix, seed=0)
    tokens = np.array([len(pack["input_ids"]) for pack in dataset])
    sources, _ = dataset._epochs._reader._schedule.between(0, len(dataset))
    first, both = (
        np.convolve(one, np.ones(1000), "valid") for one in (tokens * (sources == 0), tokens)
    )
    error = np.abs(first / both - next(iter(mix.values()))).max()
    target("loading: shares", error <= 0.01)
    heading("A mix of 70% and 30%", "The largest error of a share, in any 1,000 packs in a row")
    row(f"{100 * error:.2f} points")
