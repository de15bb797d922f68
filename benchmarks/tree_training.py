"""Training on tree packs: an epoch's CPU time, a step's peak memory, and a real model's losses.

Times are those of two layers of SmolLM2-135M's widths, on one thread, in float32.
"""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import transformers

import arrowpack as ap
from arrowpack.core.columns.names import LOSS_MASKS
from arrowpack.torch import Collator, enable_packing, packing_report
from benchmarks import tree_data
from benchmarks.measure import heading, in_new_process, memory, require, row, target
from benchmarks.steps import VOCABULARY, Batch, epoch, in_turns, small_model

SEQ_LENGTH = 8192
Rows = list[dict[str, Any]]


def run(scale: float) -> None:
    if not tree_data.TEXT.exists():
        return
    epochs(scale)
    peaks(scale)
    real_model()


def rows_of(table: pa.Table, seq_length: int, vocabulary: int | None = None) -> Rows:
    """The sequences that fit, with labels. With a `vocabulary`, the ids wrap around."""
    [mask] = LOSS_MASKS.keys() & set(table.column_names)
    rows = []
    for ids, is_target in zip(table["input_ids"].to_pylist(), table[mask].to_pylist(), strict=True):
        ids = np.array(ids) if vocabulary is None else 1 + np.array(ids) % (vocabulary - 1)
        labels = np.where(is_target, ids, -100)
        if len(ids) <= seq_length:
            rows.append({"input_ids": ids.tolist(), "labels": labels.tolist()})
    return rows


def batches_of(model: Any, packs: pa.Table) -> list[Batch]:
    collator = Collator.for_model(model)
    return [collator(packs.slice(number, 1)) for number in range(len(packs))]


def one_at_a_time(rows: Rows) -> Iterator[Batch]:
    for sequence in rows:
        tensors = {name: torch.tensor([values]) for name, values in sequence.items()}
        yield tensors | {"use_cache": False}


def prove_trees(model: Any) -> None:
    """The first call on trees runs their proof, which is no part of a step."""
    rows = [{"input_ids": [1, 2, last], "labels": [-100, -100, last]} for last in (3, 4)]
    epoch(model, batches_of(model, ap.pack(rows, 8, share_prefixes=True)))


def epochs(scale: float) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    heading(
        f"An epoch at {SEQ_LENGTH:,}",
        *("Data", "Tokens", "Computed: `bfd`; trees", "One sequence at a time", "`bfd` packs"),
        *(
            "Tree packs",
            "Faster than one at a time",
            "Faster than `bfd`",
            "Fewer tokens than `bfd`",
        ),
    )
    chats = max(round(3 * scale), 1)
    over_single, over_bfd, fewer = compare(
        f"{chats} agent runs, split", tree_data.split_chats(chats)
    )
    target("trees: an epoch, against bfd packs", over_bfd >= 3.5, over_bfd >= fewer)
    target("trees: an epoch, against single sequences", over_single >= 4.5, over_single >= 7)
    compare(f"{chats} agent runs, whole", tree_data.whole_chats(chats))
    pairs = max(round(40 * scale), 1)
    compare(f"{pairs} pairs", tree_data.pairs(pairs))
    compare(f"{chats} chats with long reasoning", tree_data.long_reasoning(chats))
    torch.set_num_threads(threads)


def compare(name: str, table: pa.Table) -> tuple[float, float, float]:
    """How much faster trees are than single sequences and `bfd`, and the ratio of their tokens."""
    rows = rows_of(table, SEQ_LENGTH, VOCABULARY)
    on_bfd, on_trees = (enable_packing(small_model()) for _ in range(2))
    prove_trees(on_trees)
    before = packing_report(on_trees).computed
    bfd_packs = ap.pack(rows, SEQ_LENGTH)
    tree_packs = ap.pack(rows, SEQ_LENGTH, share_prefixes=True)
    works = {
        "single": partial(epoch, small_model(), list(one_at_a_time(rows))),
        "bfd": partial(epoch, on_bfd, batches_of(on_bfd, bfd_packs)),
        "trees": partial(epoch, on_trees, batches_of(on_trees, tree_packs)),
    }
    times = in_turns(works, 1)

    tokens = sum(len(sequence["input_ids"]) for sequence in rows)
    bfd_tokens = packing_report(on_bfd).computed
    tree_tokens = packing_report(on_trees).computed - before
    ratios = (
        times["single"] / times["trees"],
        times["bfd"] / times["trees"],
        bfd_tokens / tree_tokens,
    )
    row(
        *(name, f"{tokens:,}", f"{bfd_tokens:,}; {tree_tokens:,}"),
        *(f"{seconds:.1f} s" for seconds in times.values()),
        *(f"{ratio:.2f}×" for ratio in ratios),
    )
    return ratios


def deep_model(kind: str) -> Any:
    """Eight layers. The hybrid is a narrow Qwen3.5, in which six are gated DeltaNet."""
    if kind == "attention":
        return small_model(num_hidden_layers=8)
    sizes = {"hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 8}
    attention = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 64}
    linear = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    config = transformers.Qwen3_5TextConfig(vocab_size=VOCABULARY, **sizes, **attention, **linear)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def peaks(scale: float) -> None:
    seq_length = max(round(SEQ_LENGTH * min(scale, 1)), 2048)
    heading(
        f"A step's peak memory, with 8 layers at {seq_length:,}",
        *("Model", "Tokens in the tree's paths", "Ordinary pack", "Tree pack", "Ratio"),
    )
    pack = deepest_pack(seq_length)
    paths = sum(pack["seq_lengths"][0].as_py()) + sum(pack["prefix_lengths"][0].as_py())
    for kind, must in (("attention", 1.3), ("hybrid", 2)):
        code = f"from benchmarks.tree_training import peak; peak({kind!r}, {seq_length}, {{}})"
        ordinary, tree = (int(in_new_process(code.format(is_tree))) for is_tree in (False, True))
        target(f"trees: memory, {kind}", tree <= must * ordinary, tree <= 1.1 * ordinary)
        row(kind, f"{paths:,}", f"{ordinary:,} MiB", f"{tree:,} MiB", f"{tree / ordinary:.2f}×")


def deepest_pack(seq_length: int) -> pa.Table:
    """Of the tree packs of some agent runs that are nearly full, the one with the longest paths."""
    rows = rows_of(tree_data.split_chats(12), seq_length, VOCABULARY)
    packs = ap.pack(rows, seq_length, share_prefixes=True)
    stored, shared = (
        np.array([sum(lengths) for lengths in packs[name].to_pylist()])
        for name in ("seq_lengths", "prefix_lengths")
    )
    is_full = stored >= 0.95 * stored.max()
    return packs.slice(np.argmax(shared * is_full), 1)


def peak(kind: str, seq_length: int, is_tree: bool) -> None:
    """Print the MiB that one step adds to a new process.

    The ordinary pack has the tree's stored tokens as three sequences, which share nothing.
    """
    pack = deepest_pack(seq_length)
    if not is_tree:
        parts = np.array_split(pack["tree_input_ids"][0].as_py(), 3)
        pack = ap.pack([{"input_ids": ids.tolist()} for ids in parts], seq_length)
    model = enable_packing(deep_model(kind), share_prefixes=False)
    prove_trees(model)
    batches = batches_of(model, pack)
    resident = memory("VmRSS")
    epoch(model, batches)
    print((memory("VmHWM") - resident) >> 20)


def real_model(steps: int = 4, turns: int = 4) -> None:
    """Each step has the first turns of one agent run, with 128 tokens of its system prompt."""
    plain = transformers.AutoModelForCausalLM.from_pretrained(tree_data.SMOL, dtype=torch.float32)
    packing = enable_packing(copy.deepcopy(plain).train())
    plain.train()
    optimizers = [torch.optim.AdamW(model.parameters(), 1e-4) for model in (plain, packing)]
    heading(
        f"Training {tree_data.SMOL.partition('/')[2]}",
        *("Step", "Tokens", "Stored", "Loss on separate sequences", "Loss on a tree pack"),
    )
    table = tree_data.split_chats(steps)
    system_prompt = shared_length(rows_of(table, SEQ_LENGTH))
    for step in range(steps):
        chat = table.filter(table["chat"].to_numpy() == step).slice(0, turns)
        rows = [
            {name: values[:128] + values[system_prompt - 8 :] for name, values in turn.items()}
            for turn in rows_of(chat, SEQ_LENGTH)
        ]
        trees = batches_of(packing, ap.pack(rows, SEQ_LENGTH, share_prefixes=True))
        separate = one_step(plain, optimizers[0], list(one_at_a_time(rows)))
        tree = one_step(packing, optimizers[1], trees)
        require(abs(tree - separate) < 1e-3 * separate, f"the losses {separate} and {tree}")
        tokens = sum(len(turn["input_ids"]) for turn in rows)
        stored = sum(batch["input_ids"].numel() for batch in trees)
        row(step + 1, f"{tokens:,}", f"{stored:,}", f"{separate:.5f}", f"{tree:.5f}")


def shared_length(rows: Rows) -> int:
    """The number of tokens that all rows start with."""
    width = min(len(sequence["input_ids"]) for sequence in rows)
    starts = np.array([sequence["input_ids"][:width] for sequence in rows])
    return int((starts == starts[0]).all(axis=0).argmin())


def one_step(model: Any, optimizer: Any, batches: list[Batch]) -> float:
    """One update on the mean loss of all targets, which it returns."""
    targets = sum(int((batch["labels"][:, 1:] != -100).sum()) for batch in batches)
    total = 0.0
    for batch in batches:
        loss = model(**batch, num_items_in_batch=targets).loss
        loss.backward()
        total += loss.item()
    optimizer.step()
    optimizer.zero_grad()
    return total
