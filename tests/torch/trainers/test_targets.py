"""Under any collator, a trainer trains what the columns of its packs say, or is stopped."""

import copy
import random

import numpy as np
import pytest

import arrowpack as ap
from tests.helpers import ONLY_OURS, ROOT, need

torch, transformers, trl, datasets = map(need, ("torch", "transformers", "trl", "datasets"))
from arrowpack.torch import Collator, enable_packing, packing_report, sequence_logprobs  # noqa: E402
from tests.torch.families import tiny_model  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(*ONLY_OURS)]
SETTINGS = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
SETTINGS |= {"max_steps": 1, "disable_tqdm": True}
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
    assert report.calls
    assert not report.skipped
    return loss


def on_trainer(make):
    """As `arrowpack run` does it."""
    return enable_packing(make(llama()))


def on_model(make):
    return make(enable_packing(llama()))


BOTH_LINES = pytest.mark.parametrize("line", [on_trainer, on_model])


@BOTH_LINES
@pytest.mark.parametrize("settings", [{}, ALL_COLUMNS], ids=str)
@pytest.mark.parametrize("mask", ["completion_mask", "loss_mask"])
def test_a_mask_that_trls_collator_ignores_is_refused(tmp_path, line, settings, mask):
    trainer = line(lambda model: sft(tmp_path, model, None, packs(**{mask: MASKS}), **settings))
    with pytest.raises(ap.ArrowpackError, match=f"{mask!r} excludes.*for_model.*skip_prepare"):
        trainer.train()


@pytest.mark.parametrize(
    "columns", [{"completion_mask": MASKS}, {"shift_labels": SHIFTED}], ids=min
)
@pytest.mark.parametrize("options", [{}, PAD])
def test_our_collator_as_advised_trains_only_the_answers(tmp_path, columns, options):
    model = enable_packing(llama())
    dataset = packs(options, **columns)
    trainer = sft(tmp_path, model, Collator.for_model(model), dataset, **AS_THEY_ARE)
    assert packed_loss(trainer) == loss_alone()


@BOTH_LINES
@pytest.mark.parametrize(
    ("columns", "settings"),
    [
        ({"completion_mask": MASKS}, {"completion_only_loss": True}),
        ({"assistant_masks": MASKS}, {}),
        ({"labels": LABELS, "completion_mask": MASKS}, {}),
    ],
)
def test_trls_collator_may_train_packs_whose_labels_are_right(tmp_path, line, columns, settings):
    trainer = line(lambda model: sft(tmp_path, model, None, packs(**columns), **settings))
    assert packed_loss(trainer) == loss_alone()


@pytest.mark.parametrize("form", [lambda table: table, list, datasets.Dataset.to_iterable_dataset])
def test_a_mask_that_excludes_tokens_of_one_late_pack_is_found(tmp_path, form):
    masks = [[1, 1, 1]] * 1200
    masks[1111] = [0, 0, 1]
    rows = {"input_ids": [[5, 6, 7]] * 1200, "completion_mask": masks}
    dataset = form(datasets.Dataset.from_dict(ap.pack(rows, 6, "sequential")))
    collator = trl.trainer.sft_trainer.DataCollatorForLanguageModeling(0)
    trainer = enable_packing(plain(tmp_path, llama(), collator, dataset, **ALL_COLUMNS))
    with pytest.raises(ap.ArrowpackError, match="'completion_mask' excludes"):
        trainer.train()


def with_ids_as_labels(rows):
    batch = transformers.default_data_collator(rows)
    return batch | {"labels": batch["input_ids"].where(batch["position_ids"] > 0, -100)}


def with_padded_labels(rows):
    batch = transformers.default_data_collator(rows)
    return batch | {"labels": batch["labels"].where(batch["input_ids"] > 0, 0)}


@BOTH_LINES
@pytest.mark.parametrize(
    ("collator", "columns", "told"),
    [
        (with_ids_as_labels, {"labels": LABELS}, "'labels' excludes"),
        (with_ids_as_labels, {"shift_labels": SHIFTED}, "'shift_labels' excludes"),
        (with_ids_as_labels, {"labels": [[7] * len(ids) for ids in IDS]}, "other targets"),
        (with_padded_labels, {"labels": LABELS}, "the padding"),
        (transformers.default_data_collator, {"labels": IDS}, "the first token of a sequence"),
        (transformers.DataCollatorWithFlattening(), {"labels": LABELS}, "see each other"),
    ],
)
def test_other_collators_that_spoil_packs_are_refused(tmp_path, line, collator, columns, told):
    trainer = line(lambda model: plain(tmp_path, model, collator, packs(PAD, **columns)))
    with pytest.raises(ap.ArrowpackError, match=told):
        trainer.train()


def test_the_default_collator_may_train_packs_whose_labels_are_right(tmp_path):
    trainer = enable_packing(plain(tmp_path, llama(), None, packs(PAD, labels=LABELS)))
    assert packed_loss(trainer) == loss_alone()


def test_without_their_boundaries_packs_are_single_sequences(tmp_path):
    dataset = packs(labels=LABELS).remove_columns(["seq_lengths", "position_ids"])
    collator = transformers.DataCollatorWithFlattening()
    trainer = enable_packing(plain(tmp_path, llama(), collator, dataset))
    assert packed_loss(trainer) == loss_alone(dataset["labels"], dataset["input_ids"])


def test_packs_that_trl_has_truncated_are_refused(tmp_path):
    def trainer(**settings):
        return enable_packing(sft(tmp_path, llama(), None, packs(labels=LABELS), **settings))

    with pytest.raises(ap.ArrowpackError, match="max_length=None"):
        trainer(max_length=32).train()
    assert packed_loss(trainer(max_length=None)) == loss_alone()


def test_padded_packs_on_which_trls_collator_fails_are_refused(tmp_path):
    dataset = packs(PAD, labels=LABELS)
    trainer = enable_packing(sft(tmp_path, llama(), None, dataset, pad_to_multiple_of=None))
    with pytest.raises(ap.ArrowpackError, match=r"collator fails on a pack.*for_model"):
        trainer.train()


class AppliesTheMask(transformers.Trainer):
    def compute_loss(self, model, inputs, **options):
        inputs["labels"] = inputs["labels"].where(inputs.pop("completion_mask") == 1, -100)
        return model(**inputs).loss


class ForgetsTheMask(transformers.Trainer):
    def compute_loss(self, model, inputs, **options):
        return model(**inputs).loss


def test_a_loss_of_the_users_own_may_apply_the_mask_but_not_forget_it(tmp_path):
    dataset = packs(PAD, completion_mask=MASKS).remove_columns("seq_lengths")

    def trainer(kind):
        parts = llama(), with_ids_as_labels, dataset, kind
        return enable_packing(plain(tmp_path, *parts, **ALL_COLUMNS))

    with pytest.raises(ap.ArrowpackError, match="call the model without 'completion_mask'"):
        trainer(ForgetsTheMask).train()
    assert packed_loss(trainer(AppliesTheMask)) == loss_alone()


def test_the_check_leaves_the_random_numbers_of_a_collator_as_they_were(tmp_path):
    def collator(rows):
        batch = transformers.default_data_collator(rows)
        is_kept = torch.rand(batch["labels"].shape) < (random.random() + np.random.rand()) / 2  # noqa: NPY002
        return batch | {"labels": batch["labels"].where(is_kept, -100), "use_cache": False}

    def trainer():
        return plain(tmp_path, llama(), collator, packs(PAD, labels=LABELS))

    expected = trainer().train().training_loss
    assert packed_loss(enable_packing(trainer())) == pytest.approx(expected, abs=1e-5)


def test_a_stream_that_can_be_read_only_once_loses_no_row(tmp_path):
    class Once(torch.utils.data.IterableDataset):
        rows = iter([{"input_ids": IDS[0], "labels": LABELS[0]}])

        def __iter__(self):
            return self.rows

    trainer = enable_packing(plain(tmp_path, llama(), None, Once()))
    assert trainer.train().training_loss == loss_alone(LABELS[:1], IDS[:1])


def test_the_check_leaves_the_rows_of_a_running_stream_as_they_were(tmp_path):
    rows = {"input_ids": [[first, 5, 6] for first in range(120)]}
    table = datasets.Dataset.from_dict(ap.pack(rows, 6, "sequential"))
    stream = table.to_iterable_dataset(num_shards=3).map(lambda batch: batch, batched=True)
    model = llama()
    collator, seen = Collator.for_model(model), []

    def recording(rows):
        seen.extend(row["input_ids"] for row in rows)
        return collator(rows)

    settings = {"max_steps": 3, "per_device_train_batch_size": 20}
    settings["accelerator_config"] = {"dispatch_batches": False}
    trainer = plain(tmp_path, model, recording, stream, **settings)
    trainer.train()
    checked = table["input_ids"][:16]
    assert [ids for ids in seen if ids not in checked] == table["input_ids"][16:]


def test_a_trainer_that_hides_which_columns_it_keeps_is_refused(tmp_path, monkeypatch):
    model = llama()
    trainer = plain(tmp_path, model, Collator.for_model(model), packs(completion_mask=MASKS))
    loader = trainer.get_train_dataloader()
    monkeypatch.setattr(trainer, "get_train_dataloader", lambda: loader)
    monkeypatch.delattr(transformers.Trainer, "_set_signature_columns_if_needed")
    del trainer._signature_columns
    with pytest.raises(ap.ArrowpackError, match=r"has no transformers.Trainer._signature_columns"):
        trainer.train()


# Preference pairs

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
        trainer(ForgetsTheMask).train()
    model, sides = llama(), ap.unpack(pairs()[:])
    sums = []
    for ids, mask in zip(sides["input_ids"], sides["completion_mask"], strict=True):
        labels = torch.tensor(np.where(mask, ids, -100))
        sums.append(-model(torch.tensor([ids]), labels=labels[None]).loss * sum(mask))
    chosen, rejected = torch.stack(sums).reshape(-1, 2).T
    expected = -torch.nn.functional.logsigmoid(chosen - rejected).mean().item()
    assert packed_loss(trainer(Preferences)) == pytest.approx(expected, abs=1e-4)


def test_a_plain_loop_never_trains_rejected_answers():
    model = llama()
    with pytest.raises(ap.ArrowpackError, match=r"rejected answers.*sequence_ids=True"):
        Collator.for_model(model)(pairs()[:])
    batch = copy.deepcopy(Collator.for_model(model, sequence_ids=True)(pairs()[:]))
    del batch["sequence_ids"]
    with pytest.raises(ap.ArrowpackError, match="rejected answers"):
        model(**need("accelerate").utils.send_to_device(batch, "cpu"))
    assert type(batch["labels"][:, 1:]) is torch.Tensor


# Rows that aren't packed


def padded_rows():
    """As a tokenizer pads them on the left."""
    return {
        "input_ids": [[0] * (30 - len(ids)) + ids for ids in IDS],
        "attention_mask": [[0] * (30 - len(ids)) + [1] * len(ids) for ids in IDS],
        "completion_mask": [[1] * (30 - len(mask)) + mask for mask in MASKS],
    }


@pytest.mark.parametrize("rows", [{"input_ids": IDS, "completion_mask": MASKS}, padded_rows()])
@pytest.mark.parametrize(("make", "settings"), [(plain, {}), (sft, AS_THEY_ARE)])
def test_an_evaluation_set_need_not_be_packed(tmp_path, rows, make, settings):
    model = enable_packing(llama())
    parts = model, Collator.for_model(model), packs(completion_mask=MASKS)
    evaluated = datasets.Dataset.from_dict(rows)
    settings = settings | {"eval_on_start": True}
    trainer = make(tmp_path, *parts, evaluated=evaluated, **settings)
    assert packed_loss(trainer) == loss_alone()
    assert trainer.state.log_history[0]["eval_loss"] == loss_alone()


@pytest.mark.parametrize(
    ("rows", "removed"),
    [
        ({"input_ids": IDS, "completion_mask": MASKS}, "completion_mask"),
        ({name: padded_rows()[name] for name in ("input_ids", "attention_mask")}, "attention_mask"),
    ],
)
def test_columns_that_the_trainer_removes_from_single_rows_are_named(tmp_path, rows, removed):
    model = llama()
    parts = model, Collator.for_model(model), packs(), datasets.Dataset.from_dict(rows)
    trainer = sft(tmp_path, *parts, dataset_kwargs={"skip_prepare_dataset": True})
    with pytest.raises(ap.ArrowpackError, match=f"removes {removed!r}"):
        trainer.train()


def test_packs_that_lose_their_only_boundaries_are_not_taken_for_single_rows(tmp_path):
    def trainer(**settings):
        dataset = packs({"position_ids": False}, labels=LABELS)
        model = enable_packing(llama())
        return plain(tmp_path, model, Collator(flatten=True), dataset, **settings)

    with pytest.raises(ap.ArrowpackError, match=r"removes 'seq_lengths'.*unused_columns=False"):
        trainer().train()
    assert packed_loss(trainer(**ALL_COLUMNS)) == loss_alone()
