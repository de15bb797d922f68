"""The rejected answers of preference pairs are never trained as ordinary targets."""

import copy

import numpy as np
import pytest

import arrowpack as ap
from tests.helpers import ONLY_OURS, need

torch, transformers, trl, datasets = map(need, ("torch", "transformers", "trl", "datasets"))
from arrowpack.torch import Collator, enable_packing, sequence_logprobs  # noqa: E402
from tests.torch.trainers.on_packs import (  # noqa: E402
    ALL_COLUMNS,
    BOTH_LINES,
    ModelsOwnLoss,
    llama,
    loss_alone,
    packed_loss,
    plain,
    sft,
    tokenizer,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(*ONLY_OURS)]


TEXTS = [{"prompt": f"{n} the lamp is", "chosen": " on", "rejected": " off and on"} for n in "123"]


def pairs():
    sides = ap.tokenize(TEXTS, tokenizer())
    return datasets.Dataset(ap.pack(sides, 96, group_by="pair"))


@pytest.mark.parametrize("options", [{}, {"sequence_ids": True}, {"keep": ["chosen"]}], ids=str)
@pytest.mark.parametrize("settings", [{}, ALL_COLUMNS, {"label_smoothing_factor": 0.1}], ids=str)
def test_trainer_never_trains_rejected_answers(tmp_path, options, settings):
    model = llama()
    trainer = plain(tmp_path, model, Collator.for_model(model, **options), pairs(), **settings)
    with pytest.raises(ap.ArrowpackError, match="rejected answers"):
        trainer.train()


@BOTH_LINES
@pytest.mark.parametrize("is_packed", [True, False])
def test_trls_collator_never_trains_rejected_answers(tmp_path, line, is_packed):
    dataset = pairs() if is_packed else datasets.Dataset.from_dict(ap.unpack(pairs()[:]))
    trainer = line(lambda model: sft(tmp_path, model, None, dataset, completion_only_loss=True))
    with pytest.raises(ap.ArrowpackError, match="rejected answers"):
        trainer.train()


def test_as_advised_the_chosen_answers_train_alone(tmp_path):
    texts = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in TEXTS]
    dataset = datasets.Dataset(ap.pack(ap.tokenize(texts, tokenizer()), 96))
    model = enable_packing(llama())
    sides = ap.unpack(pairs()[:])
    chosen = [at for at, is_chosen in enumerate(sides["chosen"]) if is_chosen]
    ids = [sides["input_ids"][at] for at in chosen]
    labels = [np.where(sides["completion_mask"][at], sides["input_ids"][at], -100) for at in chosen]
    trainer = plain(tmp_path, model, Collator.for_model(model), dataset)
    assert packed_loss(trainer) == loss_alone(labels, ids)


class Preferences(transformers.Trainer):
    def compute_loss(self, model, inputs, **options):
        unused = "labels", "sequence_ids"
        logits = model(**{name: inputs[name] for name in inputs.keys() - unused}).logits
        chosen, rejected = sequence_logprobs(logits, inputs).reshape(-1, 2).T
        return -torch.nn.functional.logsigmoid(chosen - rejected).mean()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loss_of_the_users_own_may_compare_pairs_but_not_train_them(tmp_path, workers):
    def trainer(kind):
        model = enable_packing(llama())
        collator = Collator.for_model(model, sequence_ids=True)
        return plain(tmp_path, model, collator, pairs(), kind, dataloader_num_workers=workers)

    with pytest.raises(ap.ArrowpackError, match="rejected answers"):
        trainer(ModelsOwnLoss).train()
    model, sides = llama(), ap.unpack(pairs()[:])
    sums = []
    for ids, mask in zip(sides["input_ids"], sides["completion_mask"], strict=True):
        labels = torch.tensor(np.where(mask, ids, -100))
        sums.append(-model(torch.tensor([ids]), labels=labels[None]).loss * sum(mask))
    chosen, rejected = torch.stack(sums).reshape(-1, 2).T
    expected = -torch.nn.functional.logsigmoid(chosen - rejected).mean().item()
    assert packed_loss(trainer(Preferences)) == pytest.approx(expected, abs=1e-4)


def test_a_subclass_with_another_collator_never_trains_rejected_answers(tmp_path):
    dataset = pairs().remove_columns("completion_mask")
    collator = trl.trainer.sft_trainer.DataCollatorForLanguageModeling(0)
    parts = llama(), collator, dataset, ModelsOwnLoss
    with pytest.raises(ap.ArrowpackError, match="rejected answers"):
        enable_packing(plain(tmp_path, *parts, **ALL_COLUMNS)).train()


class Delegates(transformers.Trainer):
    def compute_loss(self, *args, **options):
        return super().compute_loss(*args, **options)


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_subclass_with_label_smoothing_never_trains_rejected_answers(tmp_path, is_ours):
    model = enable_packing(llama())
    if is_ours:
        collator = Collator.for_model(model, sequence_ids=True)
    else:
        collator = trl.trainer.sft_trainer.DataCollatorForLanguageModeling(0)
    settings = ALL_COLUMNS | {"label_smoothing_factor": 0.1}
    dataset = pairs().remove_columns("completion_mask")
    with pytest.raises(ap.ArrowpackError, match=r"rejected answers.*label_smoothing_factor=0"):
        plain(tmp_path, model, collator, dataset, Delegates, **settings).train()


def test_a_plain_loop_never_trains_rejected_answers():
    model = llama()
    with pytest.raises(ap.ArrowpackError, match=r"rejected answers.*sequence_ids=True"):
        Collator.for_model(model)(pairs()[:])
    batch = copy.deepcopy(Collator.for_model(model, sequence_ids=True)(pairs()[:]))
    del batch["sequence_ids"]
    with pytest.raises(ap.ArrowpackError, match="rejected answers"):
        model(**need("accelerate").utils.send_to_device(batch, "cpu"))
    assert type(batch["labels"][:, 1:]) is torch.Tensor
