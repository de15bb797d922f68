"""The sampler's balance, the collator's speed, and what packing gains in training."""

import time
from itertools import pairwise

import numpy as np
import pyarrow as pa
import torch
import transformers
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

import arrowpack as ap
from arrowpack.torch import BalancedSampler, Collator
from benchmarks.measure import best, heading, ms, require, row, target
from benchmarks.shapes import CHAT, Shape
from benchmarks.tight import DATA, lengths_of


def run(scale: float) -> None:
    heading("Training", "Work", "Against", "arrowpack", "Result")
    if DATA.exists():
        balance()
    collating()
    training()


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
        require(all(torch.equal(theirs(one)[name], ours(one)[name]) for one in batches), name)
    slow, fast = (
        best(lambda one=one: [one(batch) for batch in batches]) / len(batches)
        for one in (theirs, ours)
    )
    row(
        "Collating 8 packs of 2,048, as lists",
        f"TRL's, {ms(slow)}",
        ms(fast),
        f"{slow / fast:.1f}× faster",
    )
    target("collator", slow >= 3 * fast)


def training() -> None:
    """An epoch of a small Llama, with about 2,000 real tokens a step on both sides."""
    table = Shape("short chats", 192, 4.6, 0.7, 512).table().select(["input_ids"])
    sequences = [[token % 2000 for token in ids[:512]] for ids in table["input_ids"].to_pylist()]
    packs = ap.pack(pa.table({"input_ids": sequences}), 512, seed=0).to_pylist()
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 768,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2000, **sizes))
    pad, pack = DataCollatorForLanguageModeling(pad_token_id=0), Collator.for_model(model)
    padded = [pad([{"input_ids": ids} for ids in sequences[i : i + 16]]) for i in range(0, 192, 16)]
    packed = [pack(packs[first : first + 4]) for first in range(0, len(packs), 4)]
    optimizer, rates = torch.optim.AdamW(model.parameters()), []
    for batches in (packed[:2], padded, packed):  # the first warms up
        started = time.perf_counter()
        for batch in batches:
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        rates.append(sum(map(len, sequences)) / (time.perf_counter() - started))
    _, slow, fast = rates
    row(
        "Real tokens per second, 2-layer Llama, CPU",
        f"Padded to a batch's longest, {slow:,.0f}",
        f"{fast:,.0f}",
        f"{fast / slow:.1f}× faster",
    )
