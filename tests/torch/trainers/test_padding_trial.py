"""A trial of a trainer's loss runs each model once, and leaves no trace."""

import collections
import io
import itertools
import os
import sys

import pytest

from tests.helpers import ONLY_OURS, need, on_ranks

torch, transformers = need("torch"), need("transformers")
from arrowpack.torch import enable_packing, packing_report  # noqa: E402
from tests.torch.families import tiny_model  # noqa: E402
from tests.torch.trainers.read_padding import (  # noqa: E402
    READ,
    Classifier,
    history,
    mean,
    never,
    report_of_same,
    trainer_of,
    with_first_label,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(*ONLY_OURS)]


def runs_in_training(trainer, model):
    """How often the layers of the model run, in the trainer's four steps."""
    runs = io.StringIO()  # a trial would put a list back
    model.get_input_embeddings().register_forward_hook(lambda *_: print(file=runs))
    enable_packing(trainer)
    of_proof = runs.tell()
    trainer.train()
    report = packing_report(trainer)
    assert (report.calls, report.skipped) == (4, {})
    return runs.tell() - of_proof


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_the_trial_of_a_librarys_loss_runs_no_layer(tmp_path, dropout):
    model = tiny_model("llama", attention_dropout=dropout)
    assert runs_in_training(trainer_of(tmp_path, model, with_first_label(None)), model) == 4


def test_the_trial_of_another_loss_runs_the_layers_once(tmp_path):
    """The loss counts its calls, so it has six passes. Both the layers and the head draw noise."""
    model = Classifier(never, is_frozen=False)
    model.encoder.embeddings.dropout.p = 0.5
    assert runs_in_training(trainer_of(tmp_path, model), model.encoder) == 5


def test_a_real_call_that_has_read_padding_is_taken_back(tmp_path):
    def make():
        data = with_first_label(0)
        return trainer_of(tmp_path, tiny_model("llama"), data, label_smoothing_factor=0.1)

    report = report_of_same(make)
    assert (report.calls, report.skipped) == (4, {READ: 4})


class RunningScale(torch.nn.Module):
    """It writes to a buffer that the backward pass then needs."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))

    def forward(self, states):
        return states * self.scale.mul_(0.9) if self.training else states


def test_a_replay_leaves_the_buffers_as_the_real_call_left_them(tmp_path):
    def make():
        model = tiny_model("llama")
        model.lm_head = torch.nn.Sequential(model.lm_head, RunningScale())
        return trainer_of(tmp_path, model, with_first_label(None))

    report = report_of_same(make)
    assert (report.calls, report.skipped) == (4, {})


class ReadsAHook(transformers.Trainer):
    def __init__(self, *args):
        super().__init__(*args)
        self.seen = []
        self.model.model.norm.register_forward_hook(self.note)

    def note(self, norm, *_):
        self.seen.append(norm.weight.sum())

    def compute_loss(self, model, inputs, **_):
        self.seen.clear()
        return model(**inputs).loss + 0.01 * self.seen[0]


def test_a_loss_that_needs_a_hook_of_a_layer_is_tried_without_a_replay(tmp_path):
    data = with_first_label(None)
    report = report_of_same(lambda: trainer_of(tmp_path, tiny_model("llama"), data, ReadsAHook))
    assert (report.calls, report.skipped) == (4, {})


class FeedsBack(transformers.Trainer):
    """Padding reaches the loss only through the ids of a second call."""

    def compute_loss(self, model, inputs, **_):
        mask = inputs["attention_mask"]
        with torch.no_grad():
            guesses = model(inputs["input_ids"], attention_mask=mask).logits.argmax(-1)
        logits = model(guesses.flip(1) * mask, attention_mask=mask).logits
        return mean(logits, mask, reads_padding=False).square().mean()


def test_a_call_with_other_arguments_is_not_replayed(tmp_path):
    report = report_of_same(lambda: trainer_of(tmp_path, tiny_model("llama"), base=FeedsBack))
    assert report.skipped == {READ: 8}


class Remembers(transformers.Trainer):
    """Its loss depends on all that it has seen."""

    def __init__(self, *args):
        super().__init__(*args)
        self.queue = collections.deque([0.0], maxlen=3)
        self.total = torch.zeros(())
        self.generator = torch.Generator().manual_seed(0)

    def compute_loss(self, model, inputs, **_):
        loss = model(**inputs)["loss"]
        self.queue.append(loss.item())
        self.total += loss.detach()
        return loss * (sum(self.queue) + self.total + torch.rand((), generator=self.generator))


def test_a_trial_leaves_no_trace_in_a_loss_with_a_state(tmp_path):
    report = report_of_same(lambda: trainer_of(tmp_path, Classifier(never, False), base=Remembers))
    assert (report.calls, report.computed) == (4, report.tokens)


class Draws(transformers.Trainer):
    def __init__(self, *args):
        super().__init__(*args)
        self.weights = itertools.count(1)

    def compute_loss(self, model, inputs, **_):
        return model(**inputs)["loss"] * next(self.weights)


class Penalises(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        loss = model(**inputs)["loss"]
        [gradient] = torch.autograd.grad(loss, model.head[-1].weight, create_graph=True)
        return loss + gradient.square().sum()


@pytest.mark.parametrize("base", [Draws, Penalises])
def test_a_loss_that_cannot_be_tried_gets_its_padding(tmp_path, base):
    report = report_of_same(lambda: trainer_of(tmp_path, Classifier(never, True), base=base))
    [(reason, calls)] = report.skipped.items()
    assert "can't be tried" in reason
    assert calls == 4


def test_two_ranks_keep_or_take_back_their_real_calls_together(tmp_path):
    ranks = on_ranks(2, "-m", __name__, tmp_path)
    assert [rank.returncode for rank in ranks] == [0, 0], ranks[0].stderr + ranks[1].stderr


def one_rank(folder):
    """With the odd label, only the first rank reads padding."""
    settings = {"ddp_backend": "gloo", "label_smoothing_factor": 0.1}
    tiny_model("llama")  # once the ranks are connected, only the first would save it

    def trainer(odd_row):
        return trainer_of(folder, tiny_model("llama"), with_first_label(odd_row), **settings)

    kept = []  # freeing DDP right after a collective can deadlock in gloo
    for odd_row, skipped in [(None, {}), (0, {READ: 4})]:
        kept.append(trainer(odd_row))
        expected = history(kept[-1])
        kept.append(enable_packing(trainer(odd_row)))
        assert history(kept[-1]) == pytest.approx(expected, rel=1e-3)
        assert packing_report(kept[-1]).skipped == skipped
    torch.distributed.barrier()
    os._exit(0)


if __name__ == "__main__":
    one_rank(sys.argv[1])
