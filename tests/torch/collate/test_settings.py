"""Whichever settings of a recipe are forgotten, the labels are right or a message names one."""

import copy
from contextlib import suppress
from itertools import combinations

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from tests.helpers import ONLY_OURS, examples, need
from tests.text.chats import GPT2, load

torch, transformers, trl = need("torch"), need("transformers"), need("trl")
datasets = need("datasets")
from arrowpack.torch import Collator  # noqa: E402
from tests.torch.families import tiny_model  # noqa: E402

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(*ONLY_OURS),
]
QUIET = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
RECIPES = {
    "Trainer": {"remove_unused_columns": False},
    "SFTTrainer": {
        "remove_unused_columns": False,
        "dataset_kwargs": {"skip_prepare_dataset": True},
    },
}
SUBSETS = [
    (name, kept)
    for name, recipe in RECIPES.items()
    for count in range(len(recipe) + 1)
    for kept in combinations(recipe, count)
]


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama", num_hidden_layers=2)


@pytest.fixture(scope="module")
def collator(model):
    return Collator.for_model(model)


def rows(mask, length):
    """Prompts are 5, and answers 6."""
    ids = np.tile(np.repeat([5, 6], length // 2), (6, 1))
    values = np.where(ids == 6, ids, -100) if mask == "labels" else ids - 5
    return pa.table({"input_ids": ids.tolist(), mask: values.tolist()})


def trainer_of(name, model, collator, dataset, folder, **settings):
    if name == "Trainer":
        arguments = transformers.TrainingArguments(folder, **QUIET, **settings)
        return transformers.Trainer(model, arguments, collator, dataset)
    arguments, tokenizer = trl.SFTConfig(folder, **QUIET, **settings), copy.deepcopy(load(GPT2))
    return trl.SFTTrainer(model, arguments, collator, dataset, processing_class=tokenizer)


class Stop(Exception):
    pass


def first_labels(trainer):
    """Those of the first batch that `train` gives to the model."""
    labels = []

    def stop(_model, batch, *_):
        labels.append(batch["labels"])
        raise Stop

    trainer.training_step = stop
    try:
        with suppress(Stop):
            trainer.train()
    finally:
        trainer.accelerator.gradient_state.active_dataloader.end()
    return labels


@pytest.mark.parametrize(("name", "kept"), SUBSETS)
@pytest.mark.parametrize("mask", ["completion_mask", "assistant_masks", "labels"])
@pytest.mark.parametrize("length", [20, 600])  # two of the latter pass SFTConfig's max_length
@pytest.mark.parametrize("padding", [{}, {"pad": True, "pad_values": {"input_ids": 0}}])
def test_a_forgotten_setting_is_never_silent(
    model, collator, tmp_path, name, kept, mask, length, padding
):
    packs = datasets.Dataset(ap.pack(rows(mask, length), 2 * length + 8, **padding))
    labels = []
    settings = {key: RECIPES[name][key] for key in kept}
    trainer = trainer_of(name, copy.deepcopy(model), collator, packs, tmp_path, **settings)
    try:
        labels = first_labels(trainer)
    except ap.ArrowpackError as error:
        told = str(error)
    if labels or name == "Trainer":
        assert labels[0][labels[0] != -100].tolist() == [6] * 3 * length
    else:
        names = {"remove_unused_columns": "remove_unused_columns", "dataset_kwargs": "max_length"}
        assert any(names[key] in told for key in RECIPES[name].keys() - kept), told


@pytest.fixture
def folder(tmp_path):
    pq.write_table(rows("completion_mask", 20), tmp_path / "rows.parquet")
    ap.pack_files(tmp_path / "rows.parquet", tmp_path / "packed", 40)
    return tmp_path / "packed"


@pytest.mark.parametrize("start", [None, "fork", "spawn"])
def test_default_arguments_train_only_the_answers_in_any_worker(model, folder, tmp_path, start):
    workers = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": start}
    collator, packs = Collator.for_model(model), ap.PackedDataset(folder)
    trainer = trainer_of("Trainer", model, collator, packs, tmp_path, **workers if start else {})
    [labels] = first_labels(trainer)
    assert labels[labels != -100].tolist() == [6] * 60


@pytest.mark.parametrize("start", [None, "fork", "spawn"])
def test_without_for_model_a_removed_mask_is_refused_in_any_worker(folder, tmp_path, start):
    workers = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": start}
    parts = tiny_model("llama"), Collator(flatten=True), ap.PackedDataset(folder)
    trainer = trainer_of("Trainer", *parts, tmp_path, **workers if start else {})
    with pytest.raises(ap.ArrowpackError, match="remove_unused_columns=False"):
        first_labels(trainer)


def test_the_recipe_for_sft_on_a_packed_dataset(model, collator, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dataset = ap.PackedDataset(folder, seed=0)
    scope = {"model": copy.deepcopy(model), "collator": collator, "dataset": dataset}
    scope |= {"tokenizer": copy.deepcopy(load(GPT2)), "settings": QUIET | {"max_steps": 1}}
    exec(next(one for one in examples("docs/reference/loading.md") if "SFTTrainer(" in one), scope)
    expected = model(**collator(list(dataset))).loss.item()
    assert scope["trainer"].state.log_history[-1]["train_loss"] == pytest.approx(expected, abs=1e-5)


def test_prefix_tuning_that_the_trainer_adds_is_refused(tmp_path):
    model, peft = tiny_model("llama"), need("peft")
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(tmp_path, activation_checkpointing=False, **QUIET, **RECIPES["SFTTrainer"]),
        Collator.for_model(model),
        datasets.Dataset(ap.pack(rows("labels", 20), 40)),
        processing_class=copy.deepcopy(load(GPT2)),
        peft_config=peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    )
    with pytest.raises(ap.ArrowpackError, match="PrefixTuningConfig"):
        trainer.train()
    trainer.accelerator.gradient_state.active_dataloader.end()


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_removed_mask_is_refused_though_the_first_labels_apply_it(is_stream, tmp_path):
    ids = [5, 6, 7, 8]
    masks = [[1, 1, 1, 1], [0, 0, 1, 1]]
    rows = {"input_ids": [ids, ids], "completion_mask": masks, "labels": [ids, ids]}
    packs = datasets.Dataset.from_dict(ap.pack(rows, 4, strategy="sequential"))
    assert packs[0]["completion_mask"] == masks[0]
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=True, max_steps=1, accelerator_config={"dispatch_batches": False}
    )
    data = packs.to_iterable_dataset() if is_stream else packs
    trainer = transformers.Trainer(tiny_model("llama"), arguments, Collator(flatten=True), data)
    with pytest.raises(ap.ArrowpackError, match="removes 'completion_mask'"):
        trainer.train()
