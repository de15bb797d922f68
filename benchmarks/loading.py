"""`PackedDataset`: its speed beside other loaders."""

import os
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
from benchmarks.measure import best, heading, on_cores, require, row, target
from benchmarks.shapes import CHAT


def run(scale: float) -> None:
    with tempfile.TemporaryDirectory() as name:
        write_corpus(rows := Path(name) / "rows", CHAT, 1e8 * scale)
        ap.pack_files(rows, folder := Path(name) / "packed", CHAT.seq_length, overflow="split")
        speed(folder)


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
                yield {name: torch.from_numpy(values) for name, values in pack.items()}["input_ids"]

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
