"""Training steps on a GPU, in bfloat16, with random weights. It needs no download.

`--tiny` runs it on any device with small models, to test this file.
"""

import argparse
import gc
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import peft
import torch
import transformers
from accelerate.utils import send_to_device

import arrowpack as ap
from arrowpack.torch import Collator, disable_packing, enable_packing, packing_report
from benchmarks import measure
from benchmarks.measure import heading, require, row, target
from benchmarks.shapes import CHAT
from benchmarks.steps import Batch, padded, shuffled

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
NAMES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
SHAPES = {"Qwen3-0.6B": (1024, 3072, 28, 16), "8B with LoRA": (4096, 12288, 36, 32)}
VOCABULARY, TOKENS = 151_936, 4096
GSM8K = 84, 103, 118, 134, 151, 172, 198, 250
"""Its lengths at 8 quantiles."""


class Step(NamedTuple):
    seconds: float
    memory: int
    loss: float


def measured(model: Any, batches: Sequence[Batch]) -> Step:
    """The best of three passes, after one that warms up. The loss is the mean of all targets."""
    batches, times = send_to_device(batches, DEVICE), []
    counts = [int((batch["labels"][:, 1:] != -100).sum()) for batch in batches]
    gc.collect()
    for _ in range(4):
        if DEVICE.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        started, total = time.perf_counter(), 0
        for batch, count in zip(batches, counts, strict=True):
            loss = model(**batch).loss
            loss.backward()
            model.zero_grad()
            total = total + loss.detach() * count
        torch.get_device_module(DEVICE).synchronize()
        times.append(time.perf_counter() - started)
    memory = torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else 0
    return Step(min(times[1:]), memory, float(total) / sum(counts))


def report(name: str, ours: Step, peer: Callable[[], Step], must: float, aim: float = 0) -> None:
    try:
        theirs = peer()
    except torch.OutOfMemoryError:
        row(name, "out of memory", f"{ours.seconds:.3f} s", "", "")
        return
    require(abs(ours.loss / theirs.loss - 1) < 0.02, f"{name}: {ours.loss} and {theirs.loss}")
    ratio = theirs.seconds / ours.seconds
    target(name, ratio >= must, ratio >= aim)
    target(f"{name}: memory", ours.memory <= 1.02 * theirs.memory)
    memory = f"{theirs.memory / 2**30:.1f}; {ours.memory / 2**30:.1f} GiB"
    row(name, f"{theirs.seconds:.3f} s", f"{ours.seconds:.3f} s", f"{ratio:.2f}×", memory)


def with_packing(model: Any, make: Callable[[], Sequence[Batch]]) -> Step:
    enable_packing(model)
    step = measured(model, make())
    print(f"<!-- {packing_report(model)} -->".replace("\n", " "), file=sys.stderr)
    disable_packing(model)
    return step


def causal_model(name: str, is_tiny: bool) -> Any:
    sizes = dict(zip(NAMES, (32, 32, 1, 8) if is_tiny else SHAPES[name], strict=True))
    tokens = {"vocab_size": 512 if is_tiny else VOCABULARY, "head_dim": 8 if is_tiny else 128}
    config = transformers.Qwen3Config(num_key_value_heads=8, use_cache=False, **sizes, **tokens)
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if "LoRA" in name:
        model.activation_checkpointing_enable()
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    return model.train()


def packs(model: Any, name: str, lengths: Sequence[int], compiles: bool) -> None:
    random = np.random.default_rng(0)
    equal = [random.integers(1, 512, (TOKENS // length, length)) for length in lengths]
    sequences = shuffled(equal)
    rows = [{"input_ids": ids.tolist()} for ids in sequences]
    table = ap.pack(rows, TOKENS, "sequential").to_pylist()
    ours = with_packing(model, lambda: [*map(Collator.for_model(model), ([own] for own in table))])
    report(
        f"{name}, against equal lengths",
        ours,
        lambda: measured(model, [*map(padded, map(list, equal))]),
        0.9,
        1,
    )

    # As TRL's padding_free makes them. Without flash attention, transformers masks the whole row.
    flatten = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    split = (
        [
            {"input_ids": ids.tolist()}
            for ids in np.split(own["input_ids"], np.cumsum(own["seq_lengths"])[:-1])
        ]
        for own in table
    )
    flat = [flatten(own) for own in split]
    report(f"{name}, against padding_free", ours, lambda: padding_free(model, flat), 1)
    if compiles:
        size = len(sequences) // len(equal)
        batches = [padded(sequences[at : at + size]) for at in range(0, len(sequences), size)]
        report(
            f"{name}, against compiled padded batches", ours, lambda: compiled(model, batches), 1
        )


def padding_free(model: Any, batches: Sequence[Batch]) -> Step:
    has_flash = transformers.utils.is_flash_attn_2_available()
    model.set_attn_implementation("flash_attention_2" if has_flash else "sdpa")
    try:
        return measured(model, batches)
    finally:
        model.set_attn_implementation("sdpa")


def compiled(model: Any, batches: Sequence[Batch]) -> Step:
    """Each layer by itself, which compiles one graph for all."""
    layers = model.model.layers
    model.model.layers = torch.nn.ModuleList(torch.compile(own, dynamic=True) for own in layers)
    try:
        return measured(model, batches)
    finally:
        model.model.layers = layers


def answers(model: Any, name: str, prompts: int, each: int) -> None:
    """Answers of 64 to 192 tokens, after prompts of 896."""
    random, rows = np.random.default_rng(0), []
    for prompt in random.integers(1, 512, (prompts, 896)):
        rows += [np.r_[prompt, random.integers(1, 512, n)] for n in random.integers(64, 193, each)]
    batch = padded(rows)
    batch["labels"][:, :896] = -100
    report(name, with_packing(model, lambda: [batch]), lambda: measured(model, [batch]), 1.8, 2.8)


def minilm() -> None:
    config = transformers.BertConfig(**dict(zip(NAMES, (384, 1536, 6, 12), strict=True)))
    model = transformers.BertForMaskedLM(config).to(DEVICE, torch.bfloat16).train()
    random = np.random.default_rng(0)
    lengths = random.lognormal(3, 0.6, 128 if DEVICE.type == "cuda" else 2).clip(4, 128).astype(int)
    batch = padded([random.integers(1, 512, length) for length in lengths])
    ours = with_packing(model, lambda: [batch])
    report("MiniLM's shape, on 128 sentences", ours, lambda: measured(model, [batch]), 1, 1.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    is_tiny = parser.parse_args().tiny
    if DEVICE.type != "cuda" and not is_tiny:
        parser.error("torch finds no GPU")
    warnings.filterwarnings("ignore", "Attention on this batch costs")
    device = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    flash = "with" if transformers.utils.is_flash_attn_2_available() else "without"
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{device}, {versions}, {flash} flash-attn")
    heading("A step", "Work", "The peer", "With `enable_packing`", "Faster by", "Peak memory")
    chat = np.quantile(CHAT.lengths(), (np.arange(8) + 0.5) / 8).astype(int)
    for name in SHAPES:
        has_room = is_tiny or torch.cuda.get_device_properties(DEVICE).total_memory > 39 * 2**30
        if "LoRA" in name and not has_room:
            row(name, "needs 40 GB", "", "", "")
            continue
        model = causal_model(name, is_tiny)
        for shape, lengths in {"GSM8K": GSM8K, "chats": chat}.items():
            chosen = lengths[:1] if is_tiny else lengths[:: 2 if "LoRA" in name else 1]
            packs(model, f"{name}, packs of {shape}", chosen, "LoRA" not in name)
        answers(model, f"{name}, 4 pairs", 4, 2)
        answers(model, f"{name}, 8 rollouts", 1, 8)
        del model
    minilm()
    print("\nTargets missed:", "; ".join(measure.missed) or "none")


if __name__ == "__main__":
    main()
