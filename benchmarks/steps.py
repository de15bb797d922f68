"""A training step with `enable_packing` against one without: CPU time, one thread, float32."""

import copy
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import transformers

import arrowpack as ap
from arrowpack.torch import Collator, enable_packing
from arrowpack.torch.engine.layout import Layout, shared_places
from arrowpack.torch.engine.sequences import default_positions, padded_sequences
from benchmarks.measure import (
    best,
    heading,
    headline,
    in_new_process,
    memory,
    ms,
    require,
    row,
    target,
)
from benchmarks.shapes import CHAT
from benchmarks.tight import lengths_of

VOCABULARY = 3300
Batch = dict[str, Any]


def small_model(head: Any = transformers.AutoModelForCausalLM, **more: Any) -> Any:
    """Two layers of SmolLM2-135M's widths."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    tokens = {"vocab_size": VOCABULARY, "max_position_embeddings": 8192, "pad_token_id": 0}
    config = transformers.LlamaConfig(**sizes | heads | tokens | more)
    torch.manual_seed(0)
    return head.from_config(config).train()


def run(scale: float) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Attention on this batch costs")
        packs()
    padded_batches()
    laying_out()
    torch.set_num_threads(threads)


def epoch(model: Any, batches: Iterable[Batch]) -> float:
    """Forward and backward on each batch. Returns the mean loss of all targets."""
    total = targets = 0
    for batch in batches:
        loss, count = model(**batch).loss, int((batch["labels"][:, 1:] != -100).sum())
        loss.backward()
        model.zero_grad()
        total, targets = total + loss.item() * count, targets + count
    return total / targets


def in_turns(works: dict[str, Callable[[], Any]], turns: int) -> dict[str, float]:
    """The least CPU time of each. All must give the same losses."""
    times, losses = dict.fromkeys(works, np.inf), []
    for name, work in list(works.items()) * turns:
        started = time.process_time()
        losses.append(work())
        times[name] = min(times[name], time.process_time() - started)
    require(np.allclose(losses, losses[0], rtol=1e-3), f"the losses {losses}")
    return times


def padded(rows: list[np.ndarray]) -> Batch:
    ids = torch.nn.utils.rnn.pad_sequence(
        [torch.tensor(tokens) for tokens in rows], batch_first=True
    )
    mask, labels = (ids != 0).long(), ids.where(ids != 0, -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels, "use_cache": False}


def equal_batches(shape: str, seq_length: int) -> list[np.ndarray]:
    """One batch of `seq_length` tokens at each of a few quantiles of the lengths."""
    lengths = lengths_of(shape) if shape == "GSM8K" else CHAT.lengths()
    count, random = (8 if seq_length == 2048 else 4), np.random.default_rng(0)
    chosen = np.quantile(lengths, (np.arange(count) + 0.5) / count).astype(int)
    return [random.integers(1, VOCABULARY, (seq_length // length, length)) for length in chosen]


def packed_batches(model: Any, sequences: list[np.ndarray], seq_length: int) -> list[Batch]:
    """The sequences stay shuffled, so each pack has mixed lengths."""
    rows = [{"input_ids": sequence.tolist()} for sequence in sequences]
    collator, table = Collator.for_model(model), ap.pack(rows, seq_length, "sequential")
    return [collator(table.slice(number, 1)) for number in range(len(table))]


def shuffled(batches: list[np.ndarray]) -> list[np.ndarray]:
    sequences = [sequence for batch in batches for sequence in batch]
    return [sequences[at] for at in np.random.default_rng(0).permutation(len(sequences))]


def packs() -> None:
    heading(
        "Real tokens per CPU second",
        *("Lengths", "`seq_length`", "Padded to the longest", "Packs alone", "Equal lengths"),
        *("Packs with it", "Times equal lengths", "Memory of packs: alone; with it"),
    )
    plain, packing = small_model(), enable_packing(small_model())
    for shape, seq_length in [(kind, size) for kind in ("GSM8K", "chat") for size in (2048, 8192)]:
        equal = equal_batches(shape, seq_length)
        sequences = shuffled(equal)
        size = len(sequences) // len(equal)
        starts = range(0, len(sequences), size)
        ways = {
            "padded": (plain, [padded(sequences[at : at + size]) for at in starts]),
            "alone": (plain, packed_batches(plain, sequences, seq_length)),
            "equal": (plain, [padded(list(batch)) for batch in equal]),
            "line": (packing, packed_batches(packing, sequences, seq_length)),
        }
        works = {name: lambda way=way: epoch(*way) for name, way in ways.items()}
        times = in_turns(works, 1)
        for name, again in in_turns({way: works[way] for way in ("equal", "line")}, 1).items():
            times[name] = min(times[name], again)
        code = f"from benchmarks.steps import peak; peak({shape!r}, {seq_length}, {{}})"
        before, after = (int(in_new_process(code.format(line))) for line in (False, True))
        ratio, name = times["equal"] / times["line"], f"{shape} at {seq_length}"
        target(f"steps: packs of {name}", ratio >= 0.85, ratio >= 1)
        target(f"steps: memory, {name}", after <= before)
        found = [sum(map(len, sequences)) / seconds for seconds in times.values()]
        headline[f"{shape} lengths, {seq_length:,}"], rates = found, map("{:,.0f}".format, found)
        row(shape, f"{seq_length:,}", *rates, f"{ratio:.2f}×", f"{before:,}; {after:,} MiB")


def peak(shape: str, seq_length: int, with_line: bool) -> None:
    """Print the MiB that a step on one pack adds to a new process, set-up included."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    model, sequences = small_model(), shuffled(equal_batches(shape, seq_length))
    resident = memory("VmRSS")
    model = enable_packing(model) if with_line else model
    epoch(model, packed_batches(model, sequences, seq_length)[:1])
    print((memory("VmHWM") - resident) >> 20)


def compare(name: str, model: Any, batch: Batch, must: float, aim: float, turns: int = 3) -> None:
    models = {"plain": model, "line": enable_packing(copy.deepcopy(model))}
    works = {key: lambda model=model: epoch(model, [batch]) for key, model in models.items()}
    report(name, *in_turns(works, turns).values(), must, aim)


def report(name: str, slow: float, fast: float, must: float = 0, aim: float = 0) -> None:
    target(f"steps: {name}", slow >= must * fast, slow >= aim * fast)
    row(name, f"{slow:.2f} s", f"{fast:.2f} s", f"{slow / fast:.2f}×")


def padded_batches() -> None:
    heading("Padded batches", "Work", "Without `enable_packing`", "With it", "Faster by")
    ids = np.random.default_rng(0).integers(1, VOCABULARY, (8, 1024))
    compare("A batch with nothing to save", small_model(), padded(list(ids[:, :256])), 0.95, 1, 9)
    ids[:, 0] = 1
    name = "The same, but all rows start with one token"
    compare(name, small_model(), padded(list(ids[:, :256])), 0.95, 1, 9)
    ids[:, :768] = ids[0, :768]
    rollouts = padded(list(ids))
    rollouts["labels"][:, :768] = -100
    compare("8 rollouts of 256 tokens after a prompt of 768", small_model(), rollouts, 2, 2.8)


def laying_out() -> None:
    """64 prompts of 1,024 tokens, with 8 rollouts of up to 2,048 each."""
    random = np.random.default_rng(0)
    ids = random.integers(1, 50_000, (512, 3072))
    ids[:, :1024] = ids[::8, :1024].repeat(8, axis=0)
    mask = (np.arange(3072) < random.integers(1025, 3073, (512, 1))).astype(np.int64)

    def lay_out() -> torch.Tensor:
        sequences = padded_sequences(mask, default_positions("mask", ids, mask, 0))
        layout = Layout(ids.shape, sequences, shared_places(ids, sequences))
        return layout.pack(torch.from_numpy(ids))

    require(lay_out().numel() <= mask.sum() - 448 * 1024, "the shared prompts")
    seconds = best(lay_out, 15, clock=time.process_time)
    target("steps: laying out", seconds <= 0.05, seconds <= 0.01)
    heading("Laying out 512 rollouts", "Tokens", "CPU time")
    row(f"{mask.sum():,}", ms(seconds))
