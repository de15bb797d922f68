"""TRL's unchanged trainers, with and without `enable_packing`: CPU time, one thread, float32."""

import contextlib
import copy
import io
import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import tokenizers
import torch
import transformers
import trl

import arrowpack as ap
from arrowpack.torch import Collator, enable_packing
from benchmarks.measure import heading
from benchmarks.steps import VOCABULARY, epoch, in_turns, report, small_model
from benchmarks.text import SMOL
from benchmarks.tight import DATA


def run(scale: float) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    lines = (DATA / "text/gsm8k_preference.jsonl").read_text(encoding="utf-8").splitlines()
    rows = [json.loads(line) for line in lines]
    examples = "".join(f"{row['prompt']}\n{row['chosen']}\n\n" for row in rows[-3:])
    pairs = [{**row, "prompt": row["prompt"] + "\n"} for row in rows[:24]]
    worked = [{**row, "prompt": examples + row["prompt"]} for row in pairs]
    small, scorer = small_model(), transformers.AutoModelForSequenceClassification
    tokenizer = small_tokenizer([text for row in rows for text in row.values()])

    heading(
        "TRL's trainers, 3 steps of 8 pairs",
        "Work",
        "Without `enable_packing`",
        "With it",
        "Faster by",
    )
    report("`DPOTrainer` on GSM8K's pairs", *times("DPO", small, tokenizer, pairs), 1.4, 1.8)
    name = "`DPOTrainer`, with three worked examples in each prompt"
    report(name, *times("DPO", small, tokenizer, worked), 2.2, 3)
    reward = small_model(scorer, num_labels=1)
    report("`RewardTrainer` on the latter", *times("Reward", reward, tokenizer, worked), 4, 6)
    real = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    found = times("DPO", real, transformers.AutoTokenizer.from_pretrained(SMOL), pairs[:8], 1)
    report("`DPOTrainer` on the real SmolLM2-135M, one step of GSM8K's pairs", *found)
    split_chats(rows, small, tokenizer)
    torch.set_num_threads(threads)


def split_chats(rows: list[Any], model: Any, tokenizer: Any) -> None:
    """Eight chats of four problems. Qwen3's template strips the earlier solutions."""
    turns = []
    for record in rows[:32]:
        reasoning, _, result = record["chosen"].rpartition("\n")
        answer = {"role": "assistant", "content": result, "reasoning_content": reasoning}
        turns += [{"role": "user", "content": record["prompt"]}, answer]
    chats = {"messages": [turns[at : at + 8] for at in range(0, 64, 8)], "id": list(range(8))}
    template = (Path(trl.__file__).parent / "chat_templates/qwen3.jinja").read_text()
    how = {"chat_template": template, "reasoning": "split", "keep": ["id"]}
    packs = ap.pack(pa.table(ap.tokenize(chats, tokenizer, **how)), 4096, group_by="id")
    works = {}
    for shares in (False, True):
        own = enable_packing(copy.deepcopy(model), share_prefixes=shares)
        batches = [Collator.for_model(own)([pack]) for pack in packs.to_pylist()]
        works[str(shares)] = partial(epoch, own, batches)
    heading("Chats under `reasoning='split'`", "Work", "Without sharing", "With it", "Faster by")
    report("Four turns with reasoning", *in_turns(works, 2).values())


def small_tokenizer(texts: list[str]) -> Any:
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(
        texts, VOCABULARY, special_tokens=["<pad>", "<end>"], show_progress=False
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(bpe.to_str()),
        pad_token="<pad>",
        eos_token="<end>",
    )


def times(kind: str, model: Any, tokenizer: Any, pairs: list[Any], turns: int = 2) -> list[float]:
    """Of `trainer.train()`, without and with the line. The reference model packs too."""
    settings = {"use_cpu": True, "bf16": False, "activation_checkpointing": False}
    settings |= {"num_train_epochs": 1, "per_device_train_batch_size": 8, "logging_steps": 1}
    settings |= {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}

    def trainer(trained: Any) -> Any:
        return getattr(trl, f"{kind}Trainer")(
            *(copy.deepcopy(trained) for _ in range(2 if kind == "DPO" else 1)),
            args=getattr(trl, f"{kind}Config")(folder, **settings),
            train_dataset=datasets.Dataset.from_list(pairs),
            processing_class=tokenizer,
        )

    def train(trainers: list[Any]) -> list[float]:
        (ready := trainers.pop()).train()
        steps = [step for step in ready.state.log_history if "loss" in step]
        return [step[key] for step in steps for key in ("loss", "grad_norm")]

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        models = {"plain": model, "line": enable_packing(copy.deepcopy(model))}
        ready = {name: [trainer(trained) for _ in range(turns)] for name, trained in models.items()}
        works = {name: lambda waiting=waiting: train(waiting) for name, waiting in ready.items()}
        return list(in_turns(works, turns).values())
