"""An epoch on tree packs against one on `bfd` packs. Both run under `enable_packing`.

By default, that also computes only once what the sequences of one `bfd` pack share.
"""

from typing import Any

import numpy as np
import pyarrow as pa

import arrowpack as ap
from arrowpack.torch import Collator
from benchmarks.gpu.card import IDS, Batch, Card, as_row, compare


def agent_runs(count: int, seq_length: int) -> pa.Table:
    """A sequence for each turn, after one system prompt. Lengths shrink to fit a small card."""
    random = np.random.default_rng(0)
    scale = min(seq_length / 8192, 1)

    def text(mean: int) -> np.ndarray:
        return random.integers(1, IDS, 1 + int(scale * random.gamma(2, mean / 2)))

    system = random.integers(1, IDS, int(scale * 1400))
    rows: dict[str, list[Any]] = {"input_ids": [], "completion_mask": []}
    for _ in range(count):
        history = system
        for _ in range(random.integers(6, 19)):
            prompt = np.r_[history, text(150)]
            answer = text(90)
            ids = np.r_[prompt, text(4), answer]  # later turns don't repeat the reasoning
            if len(ids) <= seq_length:
                rows["input_ids"].append(ids)
                rows["completion_mask"].append((np.arange(len(ids)) >= len(prompt)).astype(np.int8))
            history = np.r_[prompt, answer]
    return pa.table(rows)


def run(card: Card, rows: pa.Table | None = None) -> None:
    name = "Tree packs of the given rows" if rows else "Tree packs of random agent runs"
    rows = rows or agent_runs(2 if card.is_tiny else 12, card.tokens)
    model = card.qwen()

    def batches(share_prefixes: bool) -> list[Batch]:
        packs = ap.pack(rows, card.tokens, share_prefixes=share_prefixes)
        collator = Collator.for_model(model)
        return [collator(packs.slice(number, 1)) for number in range(len(packs))]

    with as_row(name):
        ours = card.packed(model, lambda: batches(True), passes=2)
        theirs = card.packed(model, lambda: batches(False), passes=1)
        compare(f"{name}, against `bfd` packs", ours, theirs, 4, saves_memory=False)
        theirs = card.packed(model, lambda: batches(False), passes=1, share_prefixes=False)
        compare(f"{name}, against `bfd` packs that share nothing", ours, theirs, 4, False)
