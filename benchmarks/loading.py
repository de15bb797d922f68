"""`PackedDataset`: speed beside `datasets`, the bytes that a rank reads, memory, and mixing."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import datasets
import numpy as np
import pyarrow.compute as pc
import torch
from torch.utils.data import DataLoader

import arrowpack as ap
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
    """The loaders of Parquet give every column. `TokensLoader` gives only ids, cut anywhere."""
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    sys.path.append(str(Path(sys.prefix) / "peers"))
    import litdata
    from litdata.streaming import Cache, TokensLoader

    datasets.disable_progress_bars()
    converted = datasets.load_dataset(str(folder), cache_dir=folder.with_name("arrow"))["train"]
    tokens = pc.list_flatten(converted.data["input_ids"]).to_numpy()
    blocks = tokens[: len(tokens) // CHAT.seq_length * CHAT.seq_length]
    chunks, size = str(folder.with_name("chunks")), CHAT.seq_length * 4096
    cache = Cache(chunks, chunk_size=size, item_loader=TokensLoader())
    for number, block in enumerate(blocks.reshape(-1, CHAT.seq_length)):
        cache[number] = torch.tensor(block)
    cache.done()
    cache.merge()

    def ours() -> Iterator[torch.Tensor]:
        for batch in PackedLoader(ap.PackedDataset(folder, seed=0), 64, drop_last=False):
            for pack in batch:
                yield {name: torch.from_numpy(one) for name, one in pack.items()}["input_ids"]

    def map_style() -> Iterator[torch.Tensor]:
        rows = converted.with_format("torch")
        for batch in DataLoader(rows, 64, shuffle=True, collate_fn=list):
            yield from (pack["input_ids"] for pack in batch)

    def streaming() -> Iterator[torch.Tensor]:
        rows = datasets.load_dataset(str(folder), split="train", streaming=True)
        return (pack["input_ids"] for pack in rows.shuffle(seed=0).with_format("torch"))

    def with_litdata() -> Iterator[torch.Tensor]:
        loader = TokensLoader(block_size=CHAT.seq_length)
        return iter(litdata.StreamingDataset(chunks, item_loader=loader, shuffle=True))

    heading("Shuffled packs as tensors, one core", "Loader", "Tokens per second", "Times ours")
    loaders = {
        "`PackedDataset`": (ours, tokens),
        "`load_dataset`, streaming": (streaming, tokens),
        "`load_dataset`, map-style, after its conversion to Arrow": (map_style, tokens),
        "litdata's `TokensLoader`, after its conversion; only ids": (with_litdata, blocks),
    }
    rates = []
    with on_cores(1):
        for name, (epoch, expected) in loaders.items():
            found = np.concatenate([ids.numpy() for ids in epoch()])
            require(np.array_equal(np.bincount(found), np.bincount(expected)), f"the ids of {name}")
            rates.append(len(expected) / best(lambda epoch=epoch: sum(map(len, epoch())), 3))
            row(name, f"{rates[-1] / 1e6:.1f}M", f"{rates[-1] / rates[0]:.2f}×")
    target("loading: speed", rates[0] >= 8 * rates[1], rates[0] >= 20 * rates[1])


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
