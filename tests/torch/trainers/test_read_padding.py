"""`enable_packing(trainer)` computes the padding that anything reads, and only that."""

import copy
import json
import os
import sys

import pytest

import arrowpack as ap
from tests.helpers import ONLY_OURS, need, on_ranks

torch, transformers = need("torch"), need("transformers")
from arrowpack.torch import enable_packing, packing_report  # noqa: E402
from tests.torch.families import tiny_model  # noqa: E402
from tests.torch.trainers.read_padding import (  # noqa: E402
    READ,
    Classifier,
    always,
    history,
    mean,
    never,
    report_of_same,
    rows,
    trainer_of,
    with_first_label,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(*ONLY_OURS)]
FROZEN_OR_NOT = pytest.mark.parametrize("is_frozen", [True, False], ids=["frozen", "trained"])


@FROZEN_OR_NOT
def test_a_head_that_reads_padding(tmp_path, is_frozen):
    report = report_of_same(lambda: trainer_of(tmp_path, Classifier(always, is_frozen)))
    assert report.skipped == {READ: 4}


@FROZEN_OR_NOT
def test_a_head_that_masks_padding_is_packed_and_keeps_its_state(tmp_path, is_frozen):
    """Its dropout shows the random state, and its evaluation the statistics of its norm."""
    settings = {"eval_strategy": "steps", "eval_steps": 2}
    models = []

    def make():
        models.append(Classifier(never, is_frozen))
        return trainer_of(tmp_path, models[-1], **settings)

    report = report_of_same(make)
    assert (report.calls, report.computed) == (8, report.tokens)
    assert [model.calls for model in models] == [8, 8]


@pytest.mark.parametrize("unpadded", [4, 40])
@pytest.mark.parametrize("reads", [always, never])
def test_batches_without_padding_decide_nothing(tmp_path, unpadded, reads):
    data = rows(56, unpadded)
    report = report_of_same(
        lambda: trainer_of(tmp_path, Classifier(reads, True), data, max_steps=14)
    )
    assert (READ in report.skipped) == (reads is always)
    assert (report.computed == report.cells) == (reads is always)


def test_one_cell_of_padding_shows_in_a_loss_in_bf16(tmp_path):
    data = rows(16, unpadded=4)
    data[0]["input_ids"][-1] = data[0]["attention_mask"][-1] = 0
    model = Classifier(always, True)
    model.head = torch.nn.Linear(model.encoder.config.hidden_size, 2)
    trainer = enable_packing(trainer_of(tmp_path, model.bfloat16(), data))
    trainer.train()
    report = packing_report(trainer)
    assert (report.skipped[READ], report.computed) == (3, report.cells)


class MasksAfterExp(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        mask = inputs["attention_mask"]
        logits = model(inputs["input_ids"], attention_mask=mask).logits
        return mean(logits.exp(), mask, reads_padding=False).log().mean()


def test_an_overflow_in_masked_padding_is_no_read(tmp_path):
    report = report_of_same(lambda: trainer_of(tmp_path, tiny_model("llama"), base=MasksAfterExp))
    assert (report.calls, report.skipped) == (4, {})


def test_a_frozen_encoder_under_a_head_that_starts_at_zero(tmp_path):
    def make():
        model = Classifier(always, True)
        torch.nn.init.zeros_(model.head[-1].weight)
        return trainer_of(tmp_path, model)

    assert report_of_same(make).skipped == {READ: 4}


@FROZEN_OR_NOT
def test_a_loss_that_reads_padding_only_in_evaluation(tmp_path, is_frozen):
    def make():
        model = Classifier(lambda model: not model.training, is_frozen)
        return trainer_of(tmp_path, model, eval_strategy="steps", eval_steps=2)

    report = report_of_same(make)
    assert report.calls == 8
    assert report.skipped == {READ.replace("reads", "reads in evaluation"): 4}


def test_a_frozen_model_whose_padding_is_read_after_some_calls(tmp_path):
    def make():
        return trainer_of(tmp_path, Classifier(lambda model: model.calls > 2, True))

    assert report_of_same(make).skipped == {READ: 4}


class Distiller(transformers.Trainer):
    """The student is read on real tokens, and the teacher on the whole row, with a weight."""

    def __init__(self, *args):
        super().__init__(*args)
        self.teacher = copy.deepcopy(self.model).eval()
        self.weight = 0.0

    def compute_loss(self, model, inputs, **_):
        inputs.pop("labels")
        mask = inputs["attention_mask"]
        with torch.no_grad():
            target = mean(self.teacher(**inputs).logits, mask, reads_padding=True)
        student = mean(model(**inputs).logits, mask, reads_padding=False)
        self.log({"student": student.mean().item()})
        return student.square().mean() + self.weight * (student - target).square().mean()


class WarmsUp(Distiller):
    def compute_loss(self, *args, **kwargs):
        self.weight = self.state.global_step / 4
        return super().compute_loss(*args, **kwargs)


def test_a_teacher_whose_padding_has_no_weight_in_the_first_step(tmp_path):
    report = report_of_same(lambda: trainer_of(tmp_path, tiny_model("llama"), base=WarmsUp))
    assert report.skipped == {READ: 8}


class TurnsOn(transformers.TrainerCallback):
    def __init__(self, trainer):
        self.trainer = trainer

    def on_step_end(self, *_, **__):
        self.trainer.weight = 1.0


def test_a_teacher_whose_weight_a_callback_turns_on(tmp_path):
    trainers = []

    def make():
        trainers.append(trainer_of(tmp_path, tiny_model("llama"), base=Distiller))
        trainers[-1].add_callback(TurnsOn(trainers[-1]))
        return trainers[-1]

    report = report_of_same(make)
    assert report.skipped[READ] == 4
    assert report.computed < report.cells
    assert len({len(trainer.state.log_history) for trainer in trainers}) == 1


@pytest.mark.parametrize("micro_batches", [1, 3])
def test_a_later_batch_whose_padding_is_read_is_trained_again(tmp_path, micro_batches):
    settings = {"label_smoothing_factor": 0.1, "gradient_accumulation_steps": micro_batches}
    data = with_first_label(4 * micro_batches)
    report = report_of_same(lambda: trainer_of(tmp_path, tiny_model("llama"), data, **settings))
    assert report.skipped == {READ: 3 * micro_batches}
    assert report.calls == 5 * micro_batches


class StepsByItself(transformers.Trainer):
    def training_step(self, *args):
        loss = super().training_step(*args)
        self.optimizer.step()
        return loss


def test_a_step_that_has_changed_the_weights_raises_instead(tmp_path):
    data = with_first_label(4)
    model = tiny_model("llama")
    trainer = trainer_of(tmp_path, model, data, StepsByItself, label_smoothing_factor=0.1)
    with pytest.raises(ap.ArrowpackError, match="already changed the weights"):
        enable_packing(trainer).train()


@pytest.mark.parametrize(("steps", "found_in"), [(70, 64), (30, 29)])
def test_a_read_that_nothing_announced_is_found_by_a_later_trial(tmp_path, steps, found_in):
    seen = []

    def after_a_while(_):
        seen.append(None)
        return len(seen) > 20

    trainer = trainer_of(tmp_path, Classifier(after_a_while, True), max_steps=steps)
    with pytest.raises(ap.ArrowpackError, match="earlier steps may be wrong"):
        enable_packing(trainer).train()
    assert trainer.state.global_step == found_in


def test_predictions_are_those_of_the_unchanged_model(tmp_path):
    data = with_first_label(None)[:8]
    expected = trainer_of(tmp_path, tiny_model("llama")).predict(data).predictions
    trainer = enable_packing(trainer_of(tmp_path, tiny_model("llama")))
    assert trainer.predict(data).predictions == pytest.approx(expected, abs=1e-5)
    reason = "The call has padding that is part of the trainer's predictions."
    assert packing_report(trainer).skipped == {reason: 2}
    trainer.evaluate(data)
    report = packing_report(trainer)
    assert (report.calls, report.skipped) == (4, {reason: 2})


def test_predictions_for_whole_rows_are_packed(tmp_path):
    trainer = enable_packing(trainer_of(tmp_path, Classifier(never, True)))
    trainer.predict(rows(8))
    report = packing_report(trainer)
    assert (report.calls, report.computed) == (2, report.tokens)


def test_a_call_outside_the_trainer_computes_its_padding_until_the_model_is_enabled(tmp_path):
    batch = transformers.default_data_collator(with_first_label(None)[:4])
    model = tiny_model("llama")
    expected = model(**batch).logits
    enable_packing(trainer_of(tmp_path, model))
    torch.testing.assert_close(model(**batch).logits, expected)
    assert "outside the trainer" in str(packing_report(model))
    enable_packing(model)(**batch)
    assert (packing_report(model).calls, packing_report(model).skipped) == (1, {})


def test_a_copy_of_a_trainers_model_computes_its_padding_too(tmp_path):
    batch = transformers.default_data_collator(with_first_label(None)[:4])
    model = tiny_model("llama")
    expected = model(**batch).logits
    enable_packing(trainer_of(tmp_path, model))
    torch.testing.assert_close(copy.deepcopy(model)(**batch).logits, expected)


@pytest.mark.parametrize("reads", [always, never])
def test_a_copy_of_a_trainer_has_its_own_trial(tmp_path, reads):
    expected = history(trainer_of(tmp_path, Classifier(reads, True)))
    original = enable_packing(trainer_of(tmp_path, Classifier(reads, True)))
    trainer = copy.deepcopy(original)
    assert history(trainer) == pytest.approx(expected, rel=1e-3)
    assert packing_report(trainer).skipped == ({READ: 4} if reads is always else {})
    assert (packing_report(trainer).calls, packing_report(original).calls) == (4, 0)


def test_a_routers_loss_does_not_count_as_a_read(tmp_path):
    def make():
        model = tiny_model("mixtral", output_router_logits=True)
        return trainer_of(tmp_path, model, with_first_label(None))

    report = report_of_same(make)
    assert (report.calls, report.skipped) == (4, {})


def test_two_ranks_decide_together(tmp_path):
    ranks = on_ranks(2, "-m", __name__, tmp_path)
    assert [rank.returncode for rank in ranks] == [0, 0], ranks[0].stderr + ranks[1].stderr
    for rank in ranks:
        first, later, masked = json.loads(rank.stdout.splitlines()[-1])
        assert first[READ] >= 3
        assert later == {READ: 6}
        assert READ not in masked


def one_rank(folder):
    """Only the second rank has padding in its first batch. Only the first has the odd label."""
    ddp = {"ddp_backend": "gloo"}
    smooth = {"label_smoothing_factor": 0.1, "gradient_accumulation_steps": 2}
    trainers = []
    # Once the ranks are connected, only the first would save these.
    Classifier(never, True)
    tiny_model("llama")

    def skipped(model, data, **settings):
        def make():
            trainers.append(trainer_of(folder, model(), data, **ddp, **settings))
            return trainers[-1]

        report = report_of_same(make)
        assert READ in report.skipped or report.computed < report.cells
        return report.skipped

    found = [
        skipped(lambda: Classifier(always, True), rows(32, 4)),
        skipped(lambda: tiny_model("llama"), with_first_label(16), **smooth),
        skipped(lambda: Classifier(never, True), rows(32, 4)),
    ]
    torch.distributed.barrier()
    print(json.dumps(found), flush=True)
    os._exit(0)  # freeing DDP right after a collective can deadlock in gloo


if __name__ == "__main__":
    one_rank(sys.argv[1])
