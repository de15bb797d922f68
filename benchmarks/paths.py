"""The other ways into `pack`, and the plain operations that no packer can beat."""

import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from trl.data_utils import _pack_bfd

import arrowpack as ap
from benchmarks.measure import best, best_in_turns, heading, ms, on_cores, require, row, target
from benchmarks.shapes import LIKE_TRL, SHAPES, Shape, batches_of

BLOCK = 16 << 20


def run(scale: float) -> None:
    datasets.disable_progress_bars()
    for title, times_of in (("Other paths", paths), ("Fixed costs", fixed_costs)):
        columns = [times_of(shape, shape.table(scale)) for shape in SHAPES]
        heading(title, "", *(shape.name for shape in SHAPES))
        for name in columns[0]:
            row(name, *(ms(column[name]) for column in columns))
    heading(
        "20 batches, all results kept, on one core",
        "Shape",
        "TRL's private function",
        "`pack`",
        "Faster by",
    )
    for shape in SHAPES:
        batch_by_batch(shape, batches_of(shape.table(scale))[:20])


def batch_by_batch(shape: Shape, batches: list[pa.Table]) -> None:
    """The function that each side gives to `map`, without the work of `datasets` around it."""
    theirs = partial(_pack_bfd, seq_length=shape.seq_length)
    ours = partial(ap.pack, seq_length=shape.seq_length, position_ids=False)
    with on_cores(1), warnings.catch_warnings():
        warnings.simplefilter("ignore", ap.ArrowpackWarning)  # each is still made
        require(theirs(batches[0]).equals(ours(batches[0])), f"batch by batch, {shape.name}")
        slow, fast = best_in_turns(
            lambda: list(map(theirs, batches)), lambda: list(map(ours, batches))
        )
    target(f"batch by batch, {shape.name}", slow >= 20 * fast, slow >= 40 * fast)
    row(shape.name, ms(slow), ms(fast), f"{slow / fast:.1f}×")


def paths(shape: Shape, table: pa.Table) -> dict[str, float]:
    size, batches = shape.seq_length, batches_of(table)
    pack = partial(ap.pack, seq_length=size, **LIKE_TRL)
    dataset = datasets.Dataset(pa.concat_tables(batches), fingerprint="benchmark")
    order = np.random.default_rng(0).permutation(len(table))
    shuffled = partial(ap.pack_dataset, dataset.select(order), size, **LIKE_TRL)
    require(shuffled().data.table.equals(pack(table.take(order))), f"shuffled, {shape.name}")
    settings = {"seq_length": size, **LIKE_TRL}
    mapped = partial(dataset.map, ap.pack, batched=True, fn_kwargs=settings)
    require(mapped().data.table.equals(pa.concat_tables(map(pack, batches))), f"map, {shape.name}")
    unchanged = partial(dataset.with_format("arrow").map, lambda batch: batch, batched=True)
    return {
        "`pack`": best(partial(pack, table)),
        "`pack`, with `seed`": best(partial(pack, table, seed=0)),
        "`pack_dataset`, after `shuffle`": best(shuffled),
        "`pack_stream`": best(lambda: sum(map(len, ap.pack_stream(batches, **settings)))),
        "`Dataset.map(ap.pack)`": best(mapped, runs=3),
        "`Dataset.map` of a function that does nothing": best(unchanged, runs=3),
    }


def fixed_costs(shape: Shape, table: pa.Table) -> dict[str, float]:
    """For as many bytes as the packs have."""
    pack = partial(ap.pack, seq_length=shape.seq_length, **LIKE_TRL)
    source = np.ones(pack(table).nbytes, np.uint8)
    one_row, calls = table[:1], len(table.to_batches(1000))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "bytes"
        return {
            "A write to a new file": best(
                writer(path, source), before=partial(path.unlink, missing_ok=True)
            ),
            "As many calls of `pack` as batches, on one row each": best(
                lambda: [pack(one_row) for _ in range(calls)]
            ),
        }


def writer(path: Path, data: np.ndarray) -> Callable[[], Any]:
    def write() -> None:
        with path.open("wb", buffering=0) as file:
            for start in range(0, len(data), BLOCK):
                file.write(data[start : start + BLOCK])

    return write
