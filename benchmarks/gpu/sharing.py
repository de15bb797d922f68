"""Padded batches whose rows start alike, and short padded rows, against the unchanged model."""

import contextlib
import io
import tempfile
from importlib.util import find_spec
from typing import Any

import numpy as np
import tokenizers
import transformers

from arrowpack.torch import enable_packing
from benchmarks.gpu.card import IDS, NAMES, Card, Step, as_row, compare
from benchmarks.measure import row
from benchmarks.steps import padded


def prompts_and_answers(card: Card, prompts: int, each: int) -> list[list[np.ndarray]]:
    """Each prompt with its answers: 896 tokens, and 64 to 192."""
    random = np.random.default_rng(0)
    scale = 16 if card.is_tiny else 1
    lengths = [[896, *random.integers(64, 193, each)] for _ in range(prompts)]
    return [[random.integers(2, IDS, length // scale) for length in own] for own in lengths]


def run(card: Card) -> None:
    rows = max(card.tokens // 1024, 2)
    each = min(rows, 8)
    name = f"{rows} rollouts, {each} for each prompt"
    with as_row(name):
        groups = prompts_and_answers(card, rows // each, each)
        batch = padded([np.r_[prompt, own] for prompt, *answers in groups for own in answers])
        batch["labels"][:, : len(groups[0][0])] = -100
        model = card.qwen()
        compare(name, card.packed(model, lambda: [batch]), card.measured(model, [batch]), 1.8)


def dpo(card: Card) -> None:
    pairs = max(card.tokens // 1024, 2)
    name = f"`DPOTrainer`, {pairs} pairs with long prompts"
    if not find_spec("trl"):
        row(name, "needs TRL", "", "", "")
        return
    with as_row(name):
        compare(name, dpo_step(card, pairs, packs=True), dpo_step(card, pairs, packs=False), 1.8)


def dpo_step(card: Card, pairs: int, packs: bool) -> Step:
    """The median step after the second, under TRL's defaults, which include checkpointing."""
    import datasets
    import trl

    datasets.disable_progress_bars()
    vocabulary = {"<pad>": 0, "<end>": 1} | {str(token): token for token in range(2, IDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>"
    )
    steps = 3 if card.is_tiny else 8
    texts = [
        ["".join(f" {token}" for token in ids) for ids in group]
        for group in prompts_and_answers(card, steps * pairs, 2)
    ]
    rows = [dict(zip(("prompt", "chosen", "rejected"), own, strict=True)) for own in texts]
    times = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(card.clock())
            if len(times) == 2:
                card.start_peak()

    settings = {"per_device_train_batch_size": pairs, "num_train_epochs": 1, "max_length": None}
    settings |= {"report_to": "none", "save_strategy": "no", "use_cpu": not card.is_cuda}
    settings |= {"bf16": card.is_cuda and "bfloat16" in str(card.dtype), "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        trainer = trl.DPOTrainer(
            card.qwen(),
            card.qwen(),
            args=trl.DPOConfig(folder, **settings),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer,
            callbacks=[Clock()],
        )
        loss = (enable_packing(trainer) if packs else trainer).train().training_loss
    return Step(float(np.median(np.diff(times[1:]))), card.peak(), loss)


def encoder(card: Card) -> None:
    """A model so small that the host limits its speed, unless the batch is large."""
    sizes = (32, 32, 1, 4) if card.is_tiny else (384, 1536, 6, 12)
    settings = dict(zip(NAMES, sizes, strict=True)) | ({"vocab_size": IDS} if card.is_tiny else {})
    model = card.built(transformers.AutoModelForMaskedLM, transformers.BertConfig(**settings))
    random = np.random.default_rng(0)
    for count in (8,) if card.is_tiny else (32, card.tokens // 16):
        name = f"MiniLM's shape, on {count:,} sentences"
        lengths = random.lognormal(3, 0.6, count).clip(4, 128).astype(int)
        batches = [padded([random.integers(1, IDS, length) for length in lengths])] * 4
        with as_row(name):
            ours = card.packed(model, lambda batches=batches: batches)
            compare(name, ours, card.measured(model, batches), 1)
