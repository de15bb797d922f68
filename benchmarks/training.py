"""The sampler's balance, and the collator's speed."""

from itertools import pairwise

import numpy as np
import torch
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

import arrowpack as ap
from arrowpack.torch import BalancedSampler, Collator
from benchmarks.measure import best, heading, ms, require, row, target
from benchmarks.shapes import CHAT
from benchmarks.tight import DATA, lengths_of


def run(scale: float) -> None:
    heading("Training", "Work", "Against", "arrowpack", "Result")
    if DATA.exists():
        balance()
    collating()


def balance(ranks: int = 8) -> None:
    lengths = lengths_of("OpenChat")
    plan = ap.plan(lengths, 4096)
    packs = [lengths[plan.order[start:stop]] for start, stop in pairwise(plan.offsets)]
    costs = np.array([np.square(pack).sum() for pack in packs])
    samplers = [BalancedSampler(packs, num_replicas=ranks, rank=rank) for rank in range(ranks)]
    ours = costs[np.hstack([list(sampler) for sampler in samplers])]
    random = np.resize(np.random.default_rng(0).permutation(costs), ours.shape)
    theirs, ours = (steps.mean(axis=1).sum() / steps.max(axis=1).sum() for steps in (random, ours))
    row(
        "Balance, OpenChat at 4,096 on 8 ranks",
        f"Random order, {theirs:.3f}",
        f"{ours:.3f}",
        "",
    )
    target("balance", ours >= 0.97)


def collating() -> None:
    rows = ap.pack(CHAT.table(0.02), CHAT.seq_length, overflow="truncate", seed=0).to_pylist()
    batches = [rows[first : first + 8] for first in range(0, len(rows), 8)]
    theirs = DataCollatorForLanguageModeling(pad_token_id=0, padding_free=True)
    ours = Collator(flash_attention=True, seq_idx=True)  # all that TRL's makes
    for name in ("input_ids", "labels", "position_ids", "seq_idx"):
        require(all(torch.equal(theirs(batch)[name], ours(batch)[name]) for batch in batches), name)
    slow, fast = (
        best(lambda collate=collate: [collate(batch) for batch in batches]) / len(batches)
        for collate in (theirs, ours)
    )
    row(
        "Collating 8 packs of 2,048, as lists",
        f"TRL's, {ms(slow)}",
        ms(fast),
        f"{slow / fast:.1f}× faster",
    )
    target("collator", slow >= 3 * fast)
