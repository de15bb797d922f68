"""Trainers on tree packs take the steps that they take on the separate sequences."""

import copy

import pytest

from arrowpack.errors import ArrowpackError
from tests.helpers import ONLY_OURS, need

torch, transformers, trl = need("torch"), need("transformers"), need("trl")
datasets = need("datasets")
from arrowpack.torch import Collator, enable_packing, packing_report  # noqa: E402
from tests.torch.families import assert_same, gradients, tiny_model, with_lora  # noqa: E402
from tests.torch.trainers.on_packs import AS_THEY_ARE, llama, plain, sft  # noqa: E402
from tests.torch.trees import random_rows, separately, tree_packs  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(*ONLY_OURS)]
ROWS = random_rows(1, 16)
ONE_STEP = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
ONE_STEP |= {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0}
"""On all four packs. It subtracts the gradient from the weights."""


def packs():
    return datasets.Dataset.from_list(tree_packs(ROWS, 4))


def with_sft(*arguments, **settings):
    return sft(*arguments, **AS_THEY_ARE | settings)


def assert_steps_as_on_sequences(trainer, before):
    loss = separately(before, ROWS)[2]
    assert trainer.evaluate(packs())["eval_loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert trainer.train().training_loss == pytest.approx(loss.item(), abs=1e-4)
    for name, gradient in gradients(before, loss).items():
        assert_same(before.get_parameter(name) - trainer.model.get_parameter(name), gradient)


@pytest.mark.parametrize("line", ["none", "model", "trainer"])
@pytest.mark.parametrize("make", [plain, with_sft])
def test_a_step_and_an_evaluation(tmp_path, make, line):
    model = enable_packing(llama()) if line == "model" else llama()
    trainer = make(tmp_path, model, Collator.for_model(model), packs(), **ONE_STEP)
    if line == "trainer":  # as `arrowpack run` does it
        enable_packing(trainer)
    assert_steps_as_on_sequences(trainer, llama())
    if line != "none":
        assert not packing_report(trainer).skipped


@pytest.mark.parametrize("make", [plain, with_sft])
def test_a_hybrid_with_lora_and_checkpoints(tmp_path, make):
    before = with_lora(tiny_model("qwen3_5_text", vocab_size=llama().config.vocab_size))
    model = copy.deepcopy(before)
    settings = ONE_STEP | {"gradient_checkpointing": True}
    with pytest.warns(UserWarning, match="No packed form is right"):
        collator = Collator.for_model(model)  # as under `arrowpack run`, which enables it later
    trainer = make(tmp_path, model, collator, packs(), **settings)
    assert_steps_as_on_sequences(enable_packing(trainer), before)


@pytest.mark.parametrize("make", [plain, with_sft])
def test_mixed_precision(tmp_path, make):
    model = enable_packing(llama())
    trainer = make(tmp_path, model, Collator.for_model(model), packs(), **ONE_STEP, bf16=True)
    trainer.train()
    assert not torch.is_autocast_enabled("cpu")  # the first call has run a trial inside autocast
    before = llama()
    for name, gradient in gradients(before, separately(before, ROWS)[2]).items():
        step = before.get_parameter(name) - model.get_parameter(name)
        assert (step - gradient).norm() < 0.05 * gradient.norm(), name


def test_the_trainer_counts_the_stored_tokens(tmp_path):
    model = enable_packing(llama())
    settings = ONE_STEP | {"include_num_input_tokens_seen": "all"}
    trainer = plain(tmp_path, model, Collator.for_model(model), packs(), **settings)
    trainer.train()
    assert trainer.state.num_input_tokens_seen == sum(map(sum, packs()["seq_lengths"]))


def test_a_mixture_of_experts_needs_its_router_loss_off(tmp_path):
    def trainer(**settings):
        model = enable_packing(copy.deepcopy(before))
        return with_sft(tmp_path, model, Collator.for_model(model), packs(), **ONE_STEP, **settings)

    before = tiny_model("qwen3_moe", vocab_size=llama().config.vocab_size)
    with pytest.raises(ArrowpackError, match="router_aux_loss_coef=0"):
        trainer().train()
    assert_steps_as_on_sequences(trainer(router_aux_loss_coef=0), before)


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (plain, {"neftune_noise_alpha": 5}, "Leave out neftune_noise_alpha"),
        (with_sft, {"remove_unused_columns": True}, "remove_unused_columns=False"),
    ],
)
def test_settings_that_are_refused(tmp_path, make, settings, message):
    model = enable_packing(llama())
    with pytest.raises(ArrowpackError, match=message):
        make(tmp_path, model, Collator.for_model(model), packs(), **settings).train()


@pytest.mark.parametrize("make", [plain, with_sft, sft])
@pytest.mark.parametrize("keeps_columns", [True, False])
def test_without_arrowpack_a_trainer_stops(tmp_path, make, keeps_columns):
    model = llama()
    dataset = packs().add_column("labels", list(packs()["tree_input_ids"]))
    settings = {"per_device_train_batch_size": 1, "remove_unused_columns": not keeps_columns}
    with pytest.raises((KeyError, ValueError), match=r"input_ids|'text'"):
        make(tmp_path, model, None, dataset, **settings).train()


def test_another_collator_is_refused_and_ours_may_be_wrapped(tmp_path):
    def renaming(rows):
        [row] = rows
        ids = torch.tensor([row["tree_input_ids"]])
        return {
            "input_ids": ids,
            "labels": ids,
            "position_ids": torch.tensor([row["position_ids"]]),
        }

    settings = {"per_device_train_batch_size": 1, "remove_unused_columns": False}
    with pytest.raises(ArrowpackError, match="don't give each piece its prefix"):
        enable_packing(plain(tmp_path, llama(), renaming, packs(), **settings)).train()

    model = llama()
    collator = Collator.for_model(model)
    trainer = plain(tmp_path, model, lambda rows: dict(collator(rows)), packs(), **ONE_STEP)
    assert_steps_as_on_sequences(enable_packing(trainer), llama())
