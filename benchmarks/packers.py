"""Each packer on the same rows, as its users would call it: how many packs, and how long."""

from collections.abc import Callable
from functools import partial
from typing import Any

import datasets
import grain
import lightbinpack
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import trl

import arrowpack as ap
from benchmarks.measure import best, heading, ms, require, row
from benchmarks.shapes import CHAT
from benchmarks.tight import DATA

Packer = tuple[Callable[[], Any], Callable[[Any], list[int]]]
"""The work, and what finds the tokens in each pack of its result."""


def run(scale: float) -> None:
    datasets.disable_progress_bars()
    inputs = {
        "GSM8K at 512": (pq.read_table(DATA / "tokens/gsm8k_gpt2.parquet"), 512),
        "A fifth of chat": (CHAT.table(0.2 * scale), CHAT.seq_length),
    }
    columns = [results(table, size) for table, size in inputs.values()]
    heading("Packs and time", "Packer", *inputs)
    for name in columns[0]:
        row(name, *(column[name] for column in columns))


def results(table: pa.Table, size: int) -> dict[str, str]:
    ids = pc.list_slice(table["input_ids"], 0, size)  # Grain and LightBinPack don't truncate
    lengths, cells = pc.list_value_length(ids).to_numpy(), {}
    for name, (work, fills_of) in packers(pa.table({"input_ids": ids}), lengths, size).items():
        fills = fills_of(work())
        require(sum(fills) == lengths.sum() and max(fills) <= size, name)
        cells[name] = f"{len(fills):,} in {ms(best(work, runs=3))}"
    return cells


def packers(table: pa.Table, lengths: np.ndarray, size: int) -> dict[str, Packer]:
    """Each gets the rows in its own form, made outside its time."""
    dataset = datasets.Dataset(table, fingerprint="benchmark")
    rows = grain.MapDataset.source([{"input_ids": ids} for ids in table["input_ids"].to_numpy()])
    with_grain = grain.experimental.BestFitPackIterDataset(
        rows.to_iter_dataset(grain.ReadOptions(0, 0)),
        length_struct={"input_ids": size},
        num_packing_bins=1000,
    )

    def of_dataset(packed: datasets.Dataset) -> list[int]:
        return pc.list_value_length(packed.data["input_ids"]).to_pylist()

    return {
        "arrowpack, `bfd`": (partial(ap.pack_dataset, dataset, size), of_dataset),
        "arrowpack, `tight`": (partial(ap.pack_dataset, dataset, size, "tight"), of_dataset),
        "TRL, `pack_dataset`": (partial(trl.pack_dataset, dataset, size), of_dataset),
        "Grain, best fit into 1,000 open packs": (
            lambda: list(with_grain),
            lambda packs: [np.count_nonzero(pack["input_ids_segment_ids"]) for pack in packs],
        ),
        "LightBinPack, `obfd`, which only plans": (
            partial(lightbinpack.obfd, lengths.tolist(), size),
            lambda packs: [lengths[pack].sum() for pack in packs],
        ),
    }
