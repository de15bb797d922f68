"""Trainers for the check, all that a run leaves behind, and faults to plant.

They train on a GPU if there is one.
"""

import random
import re

import datasets
import numpy as np
import torch
import transformers
import trl

import arrowpack as ap
from arrowpack.torch import Collator, enable_packing, packing_report
from arrowpack.torch.engine import costs
from arrowpack.torch.engine.adapters import attention
from arrowpack.torch.proof.state import is_on_trial
from tests.torch.families import tiny_model, with_lora
from tests.torch.trainers.on_packs import AS_THEY_ARE, tokenizer
from tests.torch.trainers.settings import QUIET_ON_CPU
from tests.torch.trees import labels_of, random_rows, tree_packs

SETTINGS = QUIET_ON_CPU | {"use_cpu": not torch.cuda.is_available(), "max_steps": 3}
SETTINGS |= {"logging_steps": 1, "learning_rate": 1e-3, "per_device_train_batch_size": 4}
ROWS = random_rows(1, 32)
PROMPTS = [f"{number} " + "the lamp is on and off " * (1 + number % 3) for number in range(16)]
PAIRS = {"prompt": PROMPTS, "chosen": ["on"] * 16, "rejected": ["off and on"] * 16}


def pack_small_batches(monkeypatch):
    monkeypatch.setattr(costs, "is_worth_packing", lambda saved, *_, **__: saved > 0)


def model_of(family="llama", lora=False, **changes):
    words = tokenizer()
    changes |= {"vocab_size": max(128, len(words)), "max_position_embeddings": 256}
    changes |= {"pad_token_id": words.pad_token_id, "eos_token_id": words.eos_token_id}
    model = tiny_model(family, **changes)
    return with_lora(model, lora_dropout=0.1) if lora else model


def padded_rows():
    return [{"input_ids": row["input_ids"], "labels": labels_of(row)[0].tolist()} for row in ROWS]


def padded(folder, model, data=None, kind=transformers.Trainer, **settings):
    collator = transformers.DataCollatorForSeq2Seq(tokenizer())
    arguments = transformers.TrainingArguments(folder, **SETTINGS | settings)
    return kind(model, arguments, collator, padded_rows() if data is None else data)


def _on(dataset, folder, model, **settings):
    settings = SETTINGS | {"per_device_train_batch_size": 2} | settings
    collator = Collator.for_model(enable_packing(model))
    arguments = transformers.TrainingArguments(folder, **settings)
    return transformers.Trainer(model, arguments, collator, dataset)


def packs(folder, model, **settings):
    dataset = datasets.Dataset.from_dict(ap.pack(datasets.Dataset.from_list(ROWS).to_dict(), 64))
    return _on(dataset, folder, model, **settings)


def trees(folder, model, **settings):
    return _on(datasets.Dataset.from_list(tree_packs(ROWS, 4)), folder, model, **settings)


def sft_on_trees(folder, model, **settings):
    arguments = trl.SFTConfig(folder, **SETTINGS | AS_THEY_ARE | settings)
    collator = Collator.for_model(enable_packing(model))
    dataset = datasets.Dataset.from_list(tree_packs(ROWS, 4))
    return trl.SFTTrainer(model, arguments, collator, dataset, processing_class=tokenizer())


def sft(folder, model, **settings):
    dataset = datasets.Dataset.from_dict({"prompt": PROMPTS, "completion": PAIRS["rejected"]})
    arguments = trl.SFTConfig(folder, **SETTINGS | settings)
    return trl.SFTTrainer(model, arguments, train_dataset=dataset, processing_class=tokenizer())


def dpo(folder, model, **settings):
    return trl.DPOTrainer(
        model,
        args=trl.DPOConfig(folder, **SETTINGS | settings),
        train_dataset=datasets.Dataset.from_dict(PAIRS),
        processing_class=tokenizer(),
    )


def reward(folder, model, **settings):
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(
        model.name_or_path, num_labels=1, dtype=model.dtype
    )
    return trl.RewardTrainer(
        classifier,
        trl.RewardConfig(folder, **SETTINGS | settings),
        train_dataset=datasets.Dataset.from_dict(PAIRS),
        processing_class=tokenizer(),
    )


def grpo(folder, model, **settings):
    settings |= {"num_generations": 4, "max_completion_length": 6, "gradient_accumulation_steps": 2}
    return trl.GRPOTrainer(
        model,
        lambda completion_ids, **_: [sum(ids) % 7 / 7 for ids in completion_ids],
        trl.GRPOConfig(folder, **SETTINGS | settings),
        datasets.Dataset.from_dict({"prompt": PROMPTS}),
        processing_class=tokenizer(),
    )


def outcome(trainer, check, **options):
    """Train, and give all that the check must leave as it is, in a form that `==` compares."""
    enable_packing(trainer, check=check).train(**options)
    tensors = {
        name: getattr(tensor, "full_tensor", tensor.clone)().float().cpu().numpy().tobytes()
        for name, tensor in trainer.model.state_dict().items()
    }
    history = [
        {name: value for name, value in step.items() if not re.search("time|second", name)}
        for step in trainer.state.log_history
    ]
    draws = torch.rand(1).item(), torch.rand(1, device=trainer.args.device).item()
    return {
        "history": history,
        "tensors": tensors,
        "random": (*draws, random.random(), np.random.rand()),  # noqa: NPY002
        "report": packing_report(trainer),
    }


def row_of(table, name):
    """The numbers in a row of the printed table."""
    cells = re.search(rf"^\| {name}[^|]*\|(.*)\|$", table, re.MULTILINE)[1].split("|")
    return [float(cell.split()[0].replace(",", "")) for cell in cells]


def plant(monkeypatch, trainer, fault):
    """Change the engine's attention once the trainer has started, so that no proof sees it."""
    right = attention._uncompiled_attention

    def wrong(layer, layout, *rows):
        is_real = trainer.is_in_train and not is_on_trial()
        return fault(right, layer, layout, *rows) if is_real else right(layer, layout, *rows)

    monkeypatch.setattr(attention, "_uncompiled_attention", wrong)


def shifted_values(right, layer, layout, query, key, value):
    """A tenth of each value is that of the token before it, in any sequence."""
    return right(layer, layout, query, key, 0.9 * value + 0.1 * value.roll(1, 0))


def lost_gradient(right, layer, layout, query, key, value):
    """The outputs are right, but the keys of one layer get no gradient."""
    is_lost = layer.module.layer_idx == 3
    return right(layer, layout, query, key.detach() if is_lost else key, value)


def without_room(model, in_backward_pass=False, error=torch.OutOfMemoryError):
    """Make the model run out of memory on any call that has more than one row."""

    def refuse(*_):
        raise error("No room.")

    def watch(_layer, _inputs, output):
        if len(output) == 1 or is_on_trial():
            return
        if in_backward_pass:
            output.register_hook(refuse)
        else:
            refuse()

    model.model.layers[1].mlp.register_forward_hook(watch)
    return model
