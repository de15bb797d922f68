"""How few packs `tight` finds, on public histograms and on instances with a known optimum."""

import json
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import arrowpack as ap
from benchmarks.measure import best, heading, ms, require, row, target

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
HISTOGRAMS = {
    "SQuAD": "squad_1_1_384",
    "Wikipedia": "wikipedia_bert_512",
    "OpenChat": "openchat_v1_2048",
}
# The count that a prototype reached, and the LP bound.
KNOWN = [
    ("GSM8K", 512, 2226, 2226),
    ("GSM8K", 1024, 1113, 1113),
    ("GSM8K", 2048, 557, 557),
    ("SQuAD", 384, 40196, 40195),
    ("SQuAD", 512, 29785, 29785),
    ("Wikipedia", 512, 8135727, 8135727),
    ("OpenChat", 2048, 4668, 4664),
    ("OpenChat", 4096, 2325, 2325),
]
OTHER = {
    "GSM8K": (256, 300, 384, 777),
    "SQuAD": (256, 450, 1024),
    "Wikipedia": (384, 700, 1024),
    "OpenChat": (1024, 3000, 8192),
}


def lengths_of(name: str) -> np.ndarray:
    if name == "GSM8K":
        ids = pq.read_table(DATA / "tokens/gsm8k_gpt2.parquet")["input_ids"].combine_chunks()
        return ids.value_lengths().to_numpy().astype(np.int64)
    path = DATA / f"histograms/{HISTOGRAMS[name]}.csv"
    lengths, counts = np.loadtxt(path, int, delimiter=",", skiprows=1).T
    return np.random.default_rng(0).permutation(np.repeat(lengths, counts))


def tight(lengths: np.ndarray, capacity: int, most: int | None = None) -> tuple[ap.Plan, int, str]:
    """The checked plan, the packs of best fit, and the time."""
    lengths = np.minimum(lengths, capacity)
    started = time.perf_counter()
    plan = ap.plan(lengths, capacity, "tight", max_sequences=most)
    took = ms(time.perf_counter() - started)
    require((np.bincount(plan.order) == 1).sum() == len(lengths), "each sequence once")
    require(np.add.reduceat(lengths[plan.order], plan.offsets[:-1]).max() <= capacity, "capacity")
    require(np.diff(plan.offsets).max() <= (most or capacity), "max_sequences")
    return plan, len(ap.plan(lengths, capacity, max_sequences=most)), took


def run(scale: float) -> None:
    ap.plan([4, 4, 3, 3, 3, 3, 6, 6, 6], 10, "tight")  # compiles
    generated()
    if not DATA.exists():
        print(f"\nThe public data sets aren't in {DATA}, so their tables are left out.")
        return
    sets = {name: lengths_of(name) for name in OTHER}
    columns = "Lengths", "`seq_length`", "`bfd`", "`tight`", "`lower_bound`", "Time"
    heading("Known pack counts", *columns)
    for name, capacity, reached, bound in KNOWN:
        plan, plain, took = tight(sets[name], capacity)
        target(f"{name} at {capacity}", len(plan) <= reached, len(plan) == bound)
        counts = (f"{count:,}" for count in (capacity, plain, len(plan), plan.lower_bound))
        row(name, *counts, took)

    heading("Other capacities", *columns)
    for name, capacity in ((name, size) for name, some in OTHER.items() for size in some):
        plan, plain, took = tight(sets[name], capacity)
        close = len(plan) <= max(plan.lower_bound * 1.001, plan.lower_bound + 1)
        counts = (f"{count:,}" for count in (capacity, plain, len(plan), plan.lower_bound))
        target(f"{name} at {capacity}", close)
        row(name, *counts, took)

    heading("Other cases", "Case", "Result")
    wikipedia = sets["Wikipedia"]
    for most, least_filled in ((3, 0.9985), (12, 0.9997)):
        plan, _, took = tight(wikipedia, 512, most)
        case = f"Wikipedia at 512, `max_sequences={most}`"
        target(case, plan.efficiency >= least_filled)
        row(case, f"{plan.efficiency:.3%} filled, in {took}")
    instances = [
        json.loads(line) for line in (DATA / "binpacking/or3_u500.jsonl").read_text().splitlines()
    ]
    solved = sum(
        len(tight(np.array(instance["lengths"]), instance["capacity"])[0]) == instance["optimum"]
        for instance in instances
    )
    target("u500", solved >= 18, solved == 20)
    row("OR-Library u500", f"the optimum on {solved} of 20")
    ratio = best(lambda: ap.plan(wikipedia, 512, "tight")) / best(lambda: ap.plan(wikipedia, 512))
    target("time on Wikipedia", ratio <= 3)
    row("Time on Wikipedia", f"{ratio:.1f}× that of `bfd`")


def triplets(capacity: int, packs: int) -> np.ndarray:
    """Full packs, each cut into three pieces of between a quarter and a half."""
    rng = np.random.default_rng(0)
    pairs = rng.integers(capacity // 4 + 1, capacity // 2, (8 * packs, 2))
    cuts = np.column_stack([pairs, capacity - pairs.sum(axis=1)])
    return rng.permutation(
        cuts[(4 * cuts[:, 2] > capacity) & (2 * cuts[:, 2] < capacity)][:packs].ravel()
    )


def generated() -> None:
    heading(
        "10,000 full packs, each cut in three",
        "`seq_length`",
        "`bfd`",
        "`tight`",
        "Time",
    )
    for capacity in (512, 1000, 2048, 8192, 131072):
        plan, plain, took = tight(triplets(capacity, 10_000), capacity)
        target(f"triplets at {capacity}", len(plan) <= 10_020)
        row(f"{capacity:,}", f"{plain:,}", f"{len(plan):,}", took)

    heading(
        "Tens of thousands of distinct lengths, at 131,072",
        "Lengths",
        "Distinct",
        "`bfd`",
        "`tight`",
        "`lower_bound`",
        "Time",
    )
    rng = np.random.default_rng(0)
    for name, lengths in (
        ("log-normal", np.clip(rng.lognormal(9.5, 1, 200_000), 1, 131072).astype(int)),
        ("uniform", rng.integers(20_000, 70_000, 100_000)),
    ):
        plan, plain, took = tight(lengths, 131072)
        row(
            name,
            *(
                f"{count:,}"
                for count in (len(np.unique(lengths)), plain, len(plan), plan.lower_bound)
            ),
            took,
        )
