"""Where `enable_packing` could make a step slower: counts, and CPU time on one thread."""

import copy
import time
from functools import partial
from typing import Any

import numpy as np
import peft
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from arrowpack.torch import enable_packing, packing_report
from benchmarks.measure import heading, ms, require, row, target
from benchmarks.steps import VOCABULARY, Batch, compare, epoch, in_turns, padded, small_model

LAYERS = 36


class Operators(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return function(*args, **kwargs or {})


def run(scale: float) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    operators()
    heading("Little to gain", "Work", "Without `enable_packing`", "With it", "Faster by")
    narrow = small_model(hidden_size=72, intermediate_size=192, vocab_size=512)
    compare("2,048 short rows on a narrow model", narrow, padded(rows(2048, 4, 24, 512)), 0.9, 1)
    tree = [np.minimum(ids, 4) for ids in rows(8192, 4, 16, 6)]
    compare("8,192 short rows that form a tree", narrow, padded(tree), 0.9, 1)
    large_head()
    small_batch()
    host_time()
    graphs()
    torch.set_num_threads(threads)


def rows(count: int, least: int, most: int, vocabulary: int = VOCABULARY) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    return [random.integers(1, vocabulary, n) for n in random.integers(least, most + 1, count)]


def operators() -> None:
    heading("Operators in a step on 256 rows", "Model", "Unchanged", "With it", "Times as many")
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 512}
    sizes |= {"num_hidden_layers": 4, "num_attention_heads": 4, "pad_token_id": 0}
    grouped = {"num_key_value_heads": 2, "head_dim": 64}
    causal, masked = transformers.AutoModelForCausalLM, transformers.AutoModelForMaskedLM
    configs = {
        "Llama": (causal, transformers.LlamaConfig(**sizes, **grouped)),
        "BERT with dropout": (masked, transformers.BertConfig(**sizes)),
        "Gemma 2": (causal, transformers.Gemma2Config(sliding_window=64, **sizes, **grouped)),
    }
    batch = padded(rows(256, 8, 128))
    for name, (head, config) in configs.items():
        model = head.from_config(config).train()
        plain, ours = (count_operators(own, batch) for own in (model, packing_copy(model)))
        target(f"costs: operators of {name}", ours < 4 * plain, ours <= 1.5 * plain)
        row(name, f"{plain:,}", f"{ours:,}", f"{ours / plain:.2f}×")


def packing_copy(model: Any) -> Any:
    return enable_packing(copy.deepcopy(model))


def count_operators(model: Any, batch: Batch) -> int:
    with Operators() as counted:
        model(**batch).loss.backward()
    return counted.count


def large_head() -> None:
    """The same sequences as one padded batch, and as two batches of equal lengths."""
    model, random = small_model(vocab_size=49_152), np.random.default_rng(0)
    long, short = (list(random.integers(1, 49_152, shape)) for shape in ((2, 256), (6, 68)))
    packing, batch = packing_copy(model), padded(long + short)
    works = {
        "padded": lambda: epoch(model, [batch]),
        "equal": lambda: epoch(model, [padded(long), padded(short)]),
        "ours": lambda: epoch(packing, [batch]),
    }
    times = in_turns(works, 3)
    ratio = times["equal"] / times["ours"]
    target("costs: a large head", ratio >= 0.7, ratio >= 0.9)
    title = f"A batch that is {batch['attention_mask'].float().mean():.0%} real, and 49,152 ids"
    heading(title, "Padded", "Equal lengths", "With `enable_packing`", "Times equal lengths")
    row(*(f"{seconds:.2f} s" for seconds in times.values()), f"{ratio:.2f}×")


def narrow_with_lora() -> Any:
    """3,000 modules, whose step is nearly all host time. So is a small batch's step on a GPU."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": LAYERS}
    model = small_model(**sizes, num_attention_heads=4, num_key_value_heads=2, vocab_size=512)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))


def small_batch() -> None:
    title = f"A step on {LAYERS} narrow layers with LoRA"
    heading(title, "Batch", "Unchanged", "With `enable_packing`", "Times as long")
    plain = narrow_with_lora()
    packing = packing_copy(plain)
    for count in (4, 8):
        batch = padded(rows(count, 8, 64, 512))
        works = {
            "plain": partial(epoch, plain, [batch]),
            "ours": partial(epoch, packing, [batch]),
        }
        before, after = in_turns(works, 15).values()
        target(f"costs: a small batch of {count} rows", after < before, after <= 0.7 * before)
        name = f"{count} rows, {batch['attention_mask'].float().mean():.0%} real"
        row(name, ms(before), ms(after), f"{after / before:.2f}×")
    require(not packing_report(packing).skipped, "a small batch wasn't packed")


class TimedForward(partial):
    """A model's own `forward`, with the CPU time of its last call."""

    seconds = 0.0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        started = time.process_time()
        output = super().__call__(*args, **kwargs)
        self.seconds = time.process_time() - started
        return output


def timed_model() -> tuple[Any, TimedForward]:
    model = narrow_with_lora()
    inner = model.get_base_model()
    inner.forward = TimedForward(type(inner).forward, inner)
    return model, inner.forward


def around_and_inside(model: Any, forward: TimedForward, batch: Batch) -> tuple[float, float]:
    """The CPU time of one call, around the model's own `forward` and inside it."""
    started = time.process_time()
    loss = model(**batch).loss
    seconds = time.process_time() - started
    loss.backward()  # as in training, the next call finds nothing of this one in the CPU's caches
    return seconds - forward.seconds, forward.seconds


def host_time() -> None:
    """A packed call, less a call of the unchanged model on one sequence of as many tokens."""
    sequences = rows(8, 2, 4, 512) + rows(1, 12, 12, 512)
    plain, packing = timed_model(), timed_model()
    enable_packing(packing[0])
    calls = (*plain, padded([np.concatenate(sequences)])), (*packing, padded(sequences))
    times = [[around_and_inside(*call) for call in calls] for _ in range(40)]
    require(not packing_report(packing[0]).skipped, "the timed call wasn't packed")
    before, after = np.min(times, axis=0)
    around, inside = after - before
    target("costs: host time of a call", around <= 0.003, around <= 0.001)
    columns = "Checks, plan and outputs", "In each layer, with its gathers", "In all"
    heading(f"Host time that packing adds to a call of {LAYERS} layers with LoRA", *columns)
    row(ms(around), f"{1e6 * inside / LAYERS:.0f} µs", ms(around + inside))


def graphs() -> None:
    made, calls = [], []

    def backend(graph: Any, _inputs: Any) -> Any:
        made.append(graph)
        return lambda *args: calls.append(graph) or graph(*args)

    model = small_model(hidden_size=72, intermediate_size=192, num_hidden_layers=8)
    compiled = torch.compile(enable_packing(model), backend=backend)
    for count in range(8, 16):
        calls.clear()
        epoch(compiled, [padded(rows(count, 8, 128))])
    target("costs: graph calls", len(calls) <= 6, len(calls) == 1)
    heading("8 compiled layers", "Graph calls in a step", "Graphs compiled for 8 sizes")
    row(len(calls), len(made))
