"""Tree packs: how few they are, beside `bfd` and TRL's `TreeRow`, and how long they take."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from trl.trainer.async_grpo_trainer import TreeRow

import arrowpack as ap
from arrowpack.core.columns.index import as_numpy
from benchmarks import tree_data
from benchmarks.measure import best_in_turns, heading, ms, on_cores, require, row, target

SPLIT_CHATS = "Agent runs, a sequence for each turn"


def run(scale: float) -> None:
    datasets.disable_progress_bars()
    cases: dict[str, tuple[pa.Table, dict[str, Any]]] = {
        SPLIT_CHATS: (tree_data.split_chats(), {"seq_length": 16384}),
        "The same runs, whole": (tree_data.whole_chats(), {"seq_length": 16384}),
        "Preference pairs": (tree_data.pairs(), {"seq_length": 2048, "group_by": "pair"}),
        "Long reasoning": (tree_data.long_reasoning(), {"seq_length": 16384}),
    }
    heading("Tree packs", "Rows", "Tokens", "Stored", "`bfd`", "`TreeRow`", "Trees", "Bound")
    for name, (table, options) in cases.items():
        _count(name, table, options)

    with on_cores(1):
        heading("Their time, on one core", "`pack`", "Without", "With", "Ratio", "10× the rows")
        for name, (table, options) in cases.items():
            _time_pack(name, table, options)
        _time_pack("Short rows that share little", _short_rows(), {"seq_length": 2048})

        heading("The other interfaces, on the agent runs", "Call", "Without", "With", "Ratio")
        with tempfile.TemporaryDirectory() as folder:
            for name, call in _interfaces(tree_data.split_chats(), Path(folder)).items():
                plain, trees = best_in_turns(call, partial(call, share_prefixes=True), turns=3)
                row(name, ms(plain), ms(trees), f"{trees / plain:.1f}×")


def _count(name: str, table: pa.Table, options: dict[str, Any]) -> None:
    reports: list[ap.Report] = []
    packs = ap.pack(
        table, share_prefixes=True, row_index="row", on_report=reports.append, **options
    )
    require(ap.unpack(packs, row_index="row").equals(table), f"{name} come back from their trees")
    [report] = reports
    by_length = len(ap.pack(table, **options))
    peer = _tree_rows(table, options["seq_length"])
    stored = report.tokens_out - report.tokens_shared
    row(
        name,
        f"{report.tokens_out:,}",
        f"{stored:,}",
        by_length,
        peer,
        len(packs),
        report.lower_bound,
    )
    target(f"{name}: no more packs than bfd or TreeRow", len(packs) <= min(by_length, peer))
    if name == SPLIT_CHATS:
        target(f"{name}: 30 packs", len(packs) <= 30, len(packs) == report.lower_bound)


def _tree_rows(table: pa.Table, budget: int) -> int:
    """Each sequence, in input order, goes to the row in which it adds the fewest tokens.

    All rows stay open, which TRL's own batcher can't afford. Its rows may part a pair.
    """
    rows: list[TreeRow] = []
    ids, masks = (table.column(number).to_numpy() for number in (0, 1))
    for sample_ids, mask in zip(ids, masks, strict=True):
        sample = {"input_ids": sample_ids, "completion_mask": mask, "group_id": 0}
        fitting = [tree_row for tree_row in rows if tree_row.fits(sample, budget)]
        if not fitting:
            fitting = [TreeRow()]
            rows += fitting
        min(fitting, key=lambda tree_row: tree_row.cost(sample)).add(sample)
    return len(rows)


def _time_pack(name: str, table: pa.Table, options: dict[str, Any]) -> None:
    plain, trees, tenfold = best_in_turns(
        partial(ap.pack, table, **options),
        partial(ap.pack, table, share_prefixes=True, **options),
        partial(ap.pack, _tenfold(table), share_prefixes=True, **options),
        clock=time.process_time,
    )
    row(name, ms(plain), ms(trees), f"{trees / plain:.1f}×", f"{tenfold / trees:.1f}×")
    if name == SPLIT_CHATS:
        target(f"{name}: 4× the time without sharing", trees <= 4 * plain, trees <= 1.5 * plain)
        target(f"{name}: linear time", tenfold <= 13 * trees)


def _tenfold(table: pa.Table) -> pa.Table:
    """Ten copies, each with ids of its own, so that they share nothing with each other."""
    ids = table["input_ids"].combine_chunks()
    copies = []
    for number in range(10):
        moved = as_numpy(pc.list_flatten(ids)) + 100_000 * number
        copies.append(
            table.set_column(0, "input_ids", pa.ListArray.from_arrays(ids.offsets, moved))
        )
    return pa.concat_tables(copies)


def _short_rows() -> pa.Table:
    """The worst case: many rows that agree in a token or two, so that the tree has many nodes."""
    random = np.random.default_rng(0)
    lengths = random.integers(20, 200, 30_000)
    offsets = np.append(0, lengths.cumsum())
    ids = np.minimum(random.zipf(1.3, offsets[-1]), 50_000).astype(np.int32)
    is_answer = np.arange(offsets[-1]) >= np.repeat(offsets[:-1] + lengths // 2, lengths)
    columns = {"input_ids": ids, "completion_mask": is_answer.astype(np.int8)}
    return pa.table({name: pa.ListArray.from_arrays(offsets, one) for name, one in columns.items()})


def _interfaces(table: pa.Table, folder: Path) -> dict[str, Callable[..., Any]]:
    pq.write_table(table, folder / "rows.parquet")
    dataset = datasets.Dataset(table)
    job = partial(ap.pack_files, folder / "rows.parquet", folder / "out", 16384, overwrite=True)
    return {
        "`map(ap.pack)`": lambda **options: dataset.map(
            ap.pack, batched=True, fn_kwargs={"seq_length": 16384, **options}
        ),
        "`pack_dataset`": partial(ap.pack_dataset, dataset, 16384),
        "`pack_stream`": lambda **options: list(ap.pack_stream(table, 16384, **options)),
        "`pack_files`": job,
        '`pack_files`, `window="all"`': partial(job, window="all"),
    }
