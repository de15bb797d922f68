"""Under any collator, a trainer trains what the columns of its packs say, or is stopped."""

import random

import numpy as np
import pytest

import arrowpack as ap
from tests.helpers import ONLY_OURS, need

torch, transformers, trl, datasets = map(need, ("torch", "transformers", "trl", "datasets"))
from arrowpack.torch import Collator, enable_packing  # noqa: E402
from tests.torch.trainers.on_packs import (  # noqa: E402
    ALL_COLUMNS,
    AS_THEY_ARE,
    BOTH_LINES,
    IDS,
    LABELS,
    MASKS,
    PAD,
    SHIFTED,
    ModelsOwnLoss,
    llama,
    loss_alone,
    packed_loss,
    packs,
    plain,
    sft,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(*ONLY_OURS)]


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


@pytest.mark.parametrize("form", [lambda table: table, list, datasets.Dataset.to_iterable_dataset])
def test_lost_boundaries_are_found_if_only_a_late_pack_has_any(tmp_path, form):
    sequences = [[5, 6, 7, 8]] * 100 + [[5, 6], [7, 8]] + [[5, 6, 7, 8]] * 20
    packed = ap.pack({"input_ids": sequences}, 4, "sequential")
    dataset = form(datasets.Dataset.from_dict(packed))

    def trainer(collator):
        settings = ALL_COLUMNS | {"accelerator_config": {"dispatch_batches": False}}
        return enable_packing(plain(tmp_path, llama(), collator, dataset, **settings))

    with pytest.raises(ap.ArrowpackError, match="don't show where the sequences of a pack start"):
        trainer(transformers.DataCollatorWithFlattening()).train()
    marking = trl.trainer.sft_trainer.DataCollatorForLanguageModeling(0, padding_free=True)
    assert trainer(marking).train().global_step == 1


def test_packs_that_trl_has_joined_are_refused_under_our_collator(tmp_path):
    model = llama()
    settings = {"packing": True, "packing_strategy": "wrapped"}
    trainer = sft(tmp_path, model, Collator.for_model(model), packs(labels=LABELS), **settings)
    with pytest.raises(ap.ArrowpackError, match="Set packing=False"):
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


def test_a_loss_of_the_users_own_may_apply_the_mask_but_not_forget_it(tmp_path):
    dataset = packs(PAD, completion_mask=MASKS).remove_columns("seq_lengths")

    def trainer(kind):
        parts = llama(), with_ids_as_labels, dataset, kind
        return enable_packing(plain(tmp_path, *parts, **ALL_COLUMNS))

    with pytest.raises(ap.ArrowpackError, match="call the model without 'completion_mask'"):
        trainer(ModelsOwnLoss).train()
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


@pytest.mark.parametrize(
    "columns",
    [
        {"seq_lengths": [len(ids) for ids in IDS]},
        {"chosen": [False] * len(IDS)},
        {"position_ids": [list(range(len(ids))) for ids in IDS], "loss_mask": [[0]] * len(IDS)},
    ],
    ids=min,
)
def test_single_rows_with_the_names_of_our_columns_train_as_before(tmp_path, columns):
    dataset = datasets.Dataset.from_dict({"input_ids": IDS, "labels": LABELS, **columns})
    collator = transformers.DataCollatorWithFlattening()
    assert packed_loss(enable_packing(plain(tmp_path, llama(), collator, dataset))) == loss_alone()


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
