"""The `balanced` strategy against verl's micro-batches."""

import runpy
import sys
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch  # noqa: F401  (verl imports it, and it must outlive the stand-ins below)

import arrowpack as ap
from benchmarks.measure import best, heading, ms, require, row, target

RANKS, SEQ_LENGTH, DRAWS = 8, 8192, 6


def verls_partitions() -> Callable[..., Any]:
    """Its module is loaded alone, since the package imports Ray, which isn't needed here."""
    path = Path(sys.prefix) / "peers" / "verl" / "utils" / "seqlen_balancing.py"
    unused = ["verl", "verl.protocol", "verl.utils", "verl.utils.device"]
    with mock.patch.dict(sys.modules, dict.fromkeys(unused, mock.Mock())):
        return runpy.run_path(str(path))["get_seqlen_balanced_partitions"]


def with_verl(partitions: Callable[..., Any], lengths: list[int], costs: list[int]) -> list[Any]:
    """As its `rearrange_micro_batches` does: more micro-batches, until all fit."""
    for packs in count(-(-sum(lengths) // (SEQ_LENGTH * RANKS)) * RANKS, RANKS):
        found = partitions(costs, packs, equal_size=False)
        if all(sum(lengths[item] for item in pack) <= SEQ_LENGTH for pack in found):
            return found
    raise AssertionError


def excess(packs: list[Any], costs: np.ndarray) -> float:
    return max(costs[pack].sum() for pack in packs) / max(costs.max(), costs.sum() / len(packs)) - 1


def run(scale: float) -> None:
    partitions = verls_partitions()
    heading(
        "Balanced micro-batches",
        *("Lengths", "Cost", "Packs", "verl's", "Above the bound", "verl's", "Time", "verl's"),
        "Faster by",
    )
    for size in (128, 512, 1024):
        for name, allowed in (("Tokens", 0.01), ("verl's", 0.06)):
            results = [draw(partitions, size, name, seed) for seed in range(DRAWS)]
            packs, theirs, above, their_above, seconds, their_seconds = np.array(results).T
            ratio = their_seconds.sum() / seconds.sum()
            target(f"balance, {size}, {name}", above.max() <= allowed, size != 512 or ratio >= 50)
            row(
                *(f"{size:,}", name, f"{packs.sum():,.0f}", f"{theirs.sum():,.0f}"),
                *(f"{above.max():.2%}", f"{their_above.max():.2%}"),
                *(ms(seconds.mean()), ms(their_seconds.mean()), f"{ratio:.0f}×"),
            )


def draw(partitions: Callable[..., Any], size: int, cost: str, seed: int) -> list[float]:
    lengths = np.random.default_rng(seed).lognormal(7, 0.7, size).clip(1, SEQ_LENGTH).astype(int)
    costs = lengths if cost == "Tokens" else 24576 * lengths + lengths**2
    ours = partial(ap.plan, lengths, SEQ_LENGTH, "balanced", multiple_of=RANKS, costs=costs)
    theirs = partial(with_verl, partitions, lengths.tolist(), costs.tolist())
    plan = ours()
    packs, their_packs = np.split(plan.order, plan.offsets[1:-1]), theirs()
    require(max(lengths[pack].sum() for pack in packs) <= SEQ_LENGTH, "capacity")
    require(sorted(plan.order) == list(range(size)), "each sequence once")
    fewest = -(-len(ap.plan(lengths, SEQ_LENGTH, "tight")) // RANKS) * RANKS
    target(f"packs, {size}, {cost}", len(plan) <= fewest)
    quality = [len(packs), len(their_packs), excess(packs, costs), excess(their_packs, costs)]
    return [*quality, best(ours), best(theirs, runs=3, budget=1)]
