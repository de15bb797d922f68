"""Packs against the fastest other ways to train the same sequences."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import peft
import pyarrow as pa
import torch
import transformers

import arrowpack as ap
from arrowpack.torch import Collator
from arrowpack.torch.internals import has_flash_kernel, variable_length_attention
from benchmarks.gpu.card import GIB, IDS, Card, as_row, compare
from benchmarks.measure import row
from benchmarks.shapes import CHAT
from benchmarks.steps import padded, shuffled

GSM8K = 93, 126, 161, 221
"""Its lengths at 4 quantiles."""


def chat_lengths() -> list[int]:
    return np.quantile(CHAT.lengths(), (np.arange(4) + 0.5) / 4).astype(int).tolist()


def run(card: Card) -> None:
    if card.is_tiny:
        against_peers(card, card.qwen, "Packs", GSM8K[:2], card.tokens)
        return
    against_peers(card, card.qwen, "Packs of GSM8K's lengths", GSM8K, card.tokens)
    against_peers(card, card.qwen, "Packs of chats", chat_lengths(), card.tokens)
    if card.tokens > 2048:
        against_peers(card, card.qwen, "Packs of chats, in batches of 2,048", chat_lengths(), 2048)


def compiled(card: Card) -> None:
    """Each layer is compiled by itself, on both sides. All layers then share their graphs."""

    def build() -> Any:
        torch.compiler.reset()
        model = card.qwen()
        for layer in model.model.layers:
            layer.compile(dynamic=True, backend="aot_eager" if card.is_tiny else "inductor")
        return model

    lengths = GSM8K[:2] if card.is_tiny else chat_lengths()
    against_peers(card, build, "Compiled layers, packs of chats", lengths, card.tokens)


def with_lora(card: Card) -> None:
    name = "Qwen3-8B with LoRA and checkpointing, packs of chats"
    if card.memory < 39 * GIB and not card.is_tiny:
        row(name, "needs 40 GB", "", "", "")
        return

    def build() -> Any:
        model = card.qwen("Qwen3-8B")
        model.activation_checkpointing_enable()
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))

    if card.is_tiny:
        against_peers(card, build, name, GSM8K[:2], card.tokens)
    else:
        against_peers(card, build, name, chat_lengths()[1::2], card.tokens // 2)


def against_peers(
    card: Card, build: Callable[[], Any], name: str, lengths: Sequence[int], tokens: int
) -> None:
    """The same sequences in one batch of each length, in as many packs, and in padded batches.

    No batch has more than about `tokens` cells.
    """
    random = np.random.default_rng(0)
    equal = [random.integers(1, IDS, (tokens // length, length)) for length in lengths]
    sequences = shuffled(equal)
    groups = [[{"input_ids": ids.tolist()} for ids in own] for own in dealt(sequences, len(equal))]
    rows = tokens // max(lengths)
    mixed = [padded(sequences[at : at + rows]) for at in range(0, len(sequences), rows)]
    packs: list[pa.Table] = [ap.pack(group, 2 * tokens, "sequential") for group in groups]

    with as_row(name):
        model = build()
        ours = card.packed(model, lambda: [*map(Collator.for_model(model), packs)])
        model = None  # so that two models never take memory at once
        model = build()  # a collator's guard stays on its model, and the peers have none
        theirs = card.measured(model, [padded(list(batch)) for batch in equal])
        compare(f"{name}, against equal lengths", ours, theirs, 0.9)
        theirs = card.measured(model, mixed, passes=1)
        compare(f"{name}, against padded batches", ours, theirs, 1, saves_memory=False)
        if backend := flash_backend(card):
            flatten = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
            model.set_attn_implementation(backend)
            theirs = card.measured(model, [*map(flatten, groups)])
            compare(f"{name}, against `padding_free`", ours, theirs, 1)
        else:
            row(f"{name}, against `padding_free`", "needs a flash kernel", "", "", "")


def dealt(sequences: Sequence[np.ndarray], count: int) -> list[list[np.ndarray]]:
    """Groups of mixed lengths and nearly equal sizes, so that peak memory compares fairly."""
    groups: list[list[np.ndarray]] = [[] for _ in range(count)]
    for ids in sorted(sequences, key=len, reverse=True):
        min(groups, key=lambda group: sum(map(len, group))).append(ids)
    return groups


def flash_backend(card: Card) -> str | None:
    """TRL's `padding_free` needs flash attention. Without flash-attn, it gets torch's build."""
    if transformers.utils.is_flash_attn_2_available():
        return "flash_attention_2"
    if not has_flash_kernel(torch.empty(128, dtype=card.dtype, device=card.device)):
        return None
    transformers.AttentionInterface.register("torch_varlen", torch_varlen)
    return "torch_varlen"


def torch_varlen(_module: Any, *tensors: Any, scaling: float, **given: Any) -> tuple[Any, None]:
    rows = (tensor.squeeze(0).transpose(0, 1) for tensor in tensors[:3])
    names = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"
    boundaries = (given[name] for name in names)
    return variable_length_attention(*rows, *boundaries, 0.0, True, False, scale=scaling)[
        None
    ], None
