"""Models and trainers whose losses read padding, or take care not to."""

import pytest
import torch
import transformers

from arrowpack.torch import enable_packing, packing_report
from tests.torch.families import tiny_model
from tests.torch.trainers.settings import QUIET_ON_CPU

SETTINGS = QUIET_ON_CPU | {"max_steps": 4, "logging_steps": 1, "learning_rate": 0.1, "optim": "sgd"}
SETTINGS |= {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
SETTINGS |= {"train_sampling_strategy": "sequential", "remove_unused_columns": False}
WIDTH = 48
READ = "The call has padding that the trainer's loss reads."


def rows(count=32, unpadded=0):
    """The first `unpadded` rows are full. Of the others, most cells are padding."""
    generator = torch.Generator().manual_seed(0)
    found = []
    for number in range(count):
        length = WIDTH if number < unpadded else 5 + number % 7
        mask = (torch.arange(WIDTH) < length).long()
        ids = torch.randint(5, 60, (WIDTH,), generator=generator) * mask
        found.append({"input_ids": ids, "attention_mask": mask, "labels": number % 2})
    return found


def mean(states, mask, reads_padding):
    if reads_padding:
        return states.mean(1)
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class Classifier(torch.nn.Module):
    """`reads_padding` gets the model, and says whether this call pools the whole row."""

    def __init__(self, reads_padding, is_frozen):
        super().__init__()
        settings = {"pad_token_id": 0, "hidden_dropout_prob": 0.0}
        settings["attention_probs_dropout_prob"] = 0.0
        self.encoder = tiny_model("bert", "Encoders", **settings).base_model
        self.encoder.requires_grad_(not is_frozen)
        size = self.encoder.config.hidden_size
        self.head = torch.nn.Sequential(
            torch.nn.BatchNorm1d(size), torch.nn.Dropout(0.2), torch.nn.Linear(size, 2)
        )
        self.reads_padding = reads_padding
        self.calls = 0

    def forward(self, input_ids, attention_mask, labels):
        self.calls += 1
        states = self.encoder(input_ids, attention_mask).last_hidden_state
        logits = self.head(mean(states, attention_mask, self.reads_padding(self)))
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def trainer_of(folder, model, data=None, base=transformers.Trainer, **settings):
    arguments = transformers.TrainingArguments(folder, **SETTINGS | settings)
    return base(model, arguments, None, data or rows(), rows(8))


def report_of_same(make):
    """The report of a trainer from `make`, whose history must be that of an unchanged one."""
    expected = history(make())
    trainer = enable_packing(make())
    assert history(trainer) == pytest.approx(expected, rel=1e-3, abs=1e-5)
    return packing_report(trainer)


def always(_):
    return True


def never(_):
    return False


def with_first_label(number):
    """Rows with padding on the left. Only this one has a label on its first token."""
    found = []
    for at, row in enumerate(rows(48)):
        ids, mask = row["input_ids"].flip(0), row["attention_mask"].flip(0)
        is_target = mask if at == number else mask * mask.roll(1)
        labels = ids.where(is_target == 1, -100)
        found.append({"input_ids": ids, "attention_mask": mask, "labels": labels})
    return found


def history(trainer):
    """Each loss and gradient norm of training, and each loss of evaluation."""
    trainer.train()
    names = "loss", "grad_norm", "eval_loss"
    return [step[name] for step in trainer.state.log_history for name in names if name in step]
