"""Several budgets: packs and time beside Grain, and instances with known optima."""

import json
import time
from functools import partial

import grain
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import arrowpack as ap
from benchmarks.measure import best, best_in_turns, heading, ms, on_cores, require, row, target
from benchmarks.tight import DATA

STREAMS = "input_ids", "labels"
DOT_PRODUCT = {(256, 448): 1678, (512, 512): 1425, (512, 896): 832}
"""The packs of the rule that adds the item with the largest dot product with the room left."""


def run(scale: float) -> None:
    questions()
    with on_cores(1):
        speed(int(1e6 * scale))
    published(scale)


def table_of(sizes: np.ndarray) -> pa.Table:
    offsets = [np.concatenate([[0], lengths.cumsum()]) for lengths in sizes.T]
    lists = [pa.ListArray.from_arrays(edges, np.ones(edges[-1], np.int32)) for edges in offsets]
    return pa.table(lists, STREAMS)


def with_grain(table: pa.Table, capacities: tuple[int, int]) -> grain.IterDataset:
    columns = (table[name].to_numpy() for name in STREAMS)
    rows = [dict(zip(STREAMS, pair, strict=True)) for pair in zip(*columns, strict=True)]
    return grain.experimental.BestFitPackIterDataset(
        grain.MapDataset.source(rows).to_iter_dataset(grain.ReadOptions(0, 0)),
        length_struct=dict(zip(STREAMS, capacities, strict=True)),
        num_packing_bins=1000,
    )


def questions() -> None:
    masks = pq.read_table(DATA / "tokens/gsm8k_gpt2.parquet")["completion_mask"].to_pylist()
    heading(
        "GSM8K's questions and answers", "Budgets", "Grain", "`bfd`", "`tight`", "Floor", "Time"
    )
    for capacities, rule in DOT_PRODUCT.items():
        sizes = np.minimum([(len(mask) - sum(mask), sum(mask)) for mask in masks], capacities)
        theirs, greedy = (
            len(list(with_grain(table_of(sizes), capacities))),
            ap.plan(sizes, capacities),
        )
        started = time.perf_counter()
        tight, floor = checked(sizes, capacities), greedy.lower_bound
        seconds = time.perf_counter() - started
        target(f"budgets: bfd at {capacities}", len(greedy) < theirs, len(greedy) <= rule)
        target(f"budgets: tight at {capacities}", tight <= 1.005 * floor, tight == floor)
        counts = (f"{count:,}" for count in (theirs, len(greedy), tight, floor))
        row("{}, {}".format(*capacities), *counts, ms(seconds))


def checked(sizes: np.ndarray, capacities: tuple[int, ...]) -> int:
    plan = ap.plan(sizes, capacities, "tight")
    fills = np.add.reduceat(sizes[plan.order], plan.offsets[:-1])
    require((fills <= capacities).all() and len(set(plan.order)) == len(sizes), "the packs")
    return len(plan)


def speed(rows: int) -> None:
    """Grain always pads, and adds segments and positions, so arrowpack does too."""
    capacities, sample = (1024, 512), 20_000
    drawn = np.random.default_rng(0).lognormal((4.5, 4.0), 0.7, (rows, 2))
    sizes = np.clip(drawn.astype(np.int64), 1, capacities)
    options = {"budgets": {"labels": capacities[1]}, "pad": True, "pad_values": {"input_ids": 0}}
    tables = table_of(sizes), table_of(sizes[: rows // 10])
    ours, tenth = best_in_turns(
        *(partial(ap.pack, table, capacities[0], **options) for table in tables), turns=2
    )
    theirs = best(partial(list, with_grain(table_of(sizes[:sample]), capacities)), 2) / sample
    times = theirs * rows / ours
    target("budgets: speed", times >= 30, times >= 100)
    target("budgets: scaling", ours / tenth <= 12)
    heading(
        "Two streams, one core", "Rows", "Grain, per row", "`pack`", "Faster by", "10× the rows"
    )
    cells = f"{theirs * 1e6:.0f} µs", f"{ours / rows * 1e6:.2f} µs", f"{times:.0f}×"
    row(f"{rows:,}", *cells, f"{ours / tenth:.1f}× the time")


def published(scale: float) -> None:
    lines = (DATA / "binpacking/vector3.jsonl").read_text(encoding="utf-8").splitlines()
    instances, started = (
        list(map(json.loads, lines[:: max(1, int(1 / scale))])),
        time.perf_counter(),
    )
    found = np.array(
        [checked(np.array(instance["sizes"]), instance["capacities"]) for instance in instances]
    )
    seconds = (time.perf_counter() - started) / len(found)
    theirs, optima = (
        np.array([instance[key] for instance in instances]) for key in ("best_heuristic", "optimum")
    )
    target("budgets: published", found.sum() <= theirs.sum(), found.sum() == optima.sum())
    heading("Three budgets", "Best heuristic", "`tight`", "Optima", "Optimal on", "Mean time")
    totals = (f"{packs.sum():,}" for packs in (theirs, found, optima))
    row(*totals, f"{(found == optima).sum()} of {len(found)}", ms(seconds))
