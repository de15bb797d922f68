"""Small packs, trainers for them, and the loss that they must give."""

import datasets
import numpy as np
import pytest
import torch
import transformers
import trl

import arrowpack as ap
from arrowpack.torch import enable_packing, packing_report
from tests.helpers import ROOT
from tests.torch.families import tiny_model
from tests.torch.trainers.settings import QUIET_ON_CPU

SETTINGS = QUIET_ON_CPU | {"max_steps": 1}
ALL_COLUMNS = {"remove_unused_columns": False}
AS_THEY_ARE = ALL_COLUMNS | {"dataset_kwargs": {"skip_prepare_dataset": True}}
IDS = [np.random.default_rng(n).integers(5, 90, n).tolist() for n in (9, 12, 26, 8, 13, 19)]
MASKS = [[int(at >= 4) for at in range(len(ids))] for ids in IDS]
LABELS = [[-100] * 4 + ids[4:] for ids in IDS]
SHIFTED = [[*labels[1:], -100] for labels in LABELS]
PAD = {"pad": True, "pad_values": {"input_ids": 0}}


def tokenizer():
    folder = ROOT / "tests" / "storage" / "release-0.2" / "text" / "tokenizer"
    return transformers.AutoTokenizer.from_pretrained(folder, pad_token="<E>")


def llama():
    return tiny_model("llama", num_hidden_layers=2, vocab_size=max(128, len(tokenizer())))


def packs(options=(), **columns):
    packed = ap.pack({"input_ids": IDS, **columns}, 48, "sequential", **dict(options))
    return datasets.Dataset.from_dict(packed)


def loss_alone(labels=LABELS, sequences=IDS):
    """The mean over all targets, with each sequence in a call of its own."""
    model = llama()
    losses = []
    for ids, targets in zip(sequences, labels, strict=True):
        logits = model(torch.tensor([ids])).logits[0, :-1]
        targets = torch.tensor(targets[1:])
        found = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
        losses.append(found[targets != -100])
    return pytest.approx(torch.cat(losses).mean().item(), abs=1e-5)


def plain(folder, model, collator, dataset, kind=transformers.Trainer, evaluated=None, **settings):
    arguments = transformers.TrainingArguments(folder, **SETTINGS | settings)
    return kind(model, arguments, collator, dataset, evaluated)


def sft(folder, model, collator, dataset, evaluated=None, **settings):
    arguments = trl.SFTConfig(folder, **SETTINGS | settings)
    return trl.SFTTrainer(model, arguments, collator, dataset, evaluated, tokenizer())


def packed_loss(trainer):
    loss = trainer.train().training_loss
    report = packing_report(trainer)
    assert report.skipped == {}
    assert report.kernels == {"attention in buckets": report.calls}
    return loss


def on_trainer(make):
    """As `arrowpack run` does it."""
    return enable_packing(make(llama()))


def on_model(make):
    return make(enable_packing(llama()))


BOTH_LINES = pytest.mark.parametrize("line", [on_trainer, on_model])


class ModelsOwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, **options):
        return model(**inputs).loss
