"""Whatever reads a model's outputs gets those of the unchanged model."""

import copy
import warnings

import pytest

from tests.helpers import need

torch, transformers = need("torch"), need("transformers")
from arrowpack.torch import enable_packing, packing_report  # noqa: E402
from tests.torch.families import assert_same, tiny_model  # noqa: E402
from tests.torch.padded import REAL, ROWS, distinct, padded, results, with_labels  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


def reason_of_same(model, batch, read):
    """Why the call took the ordinary path, if it did. What is read must be as without the line."""
    expected = read(model(**batch))
    assert_same(read(enable_packing(model)(**batch)), expected)
    return "".join(packing_report(model).skipped)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("filler", [0, 63])
def test_a_classifier_whose_rows_are_padded_with_another_id(side, filler):
    config = tiny_model("llama", pad_token_id=0).config
    model = transformers.LlamaForSequenceClassification(config).eval()
    batch = padded(model, side)
    batch["input_ids"][batch["attention_mask"] == 0] = filler
    reason = reason_of_same(model, batch, lambda output: output.logits)
    assert ("config.pad_token_id" in reason) == (filler == 63 and side == "right")


def test_masked_cells_that_hold_a_token_and_are_scored():
    model = tiny_model("bert", "Encoders").base_model
    batch = padded(model)
    batch["input_ids"][batch["attention_mask"] == 0] = 4
    assert "masked cells" in reason_of_same(model, batch, lambda output: output.last_hidden_state)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_label_after_left_padding(family):
    model = tiny_model(family)
    batch = padded(model, "left")
    batch["labels"] = batch["input_ids"].where(batch["attention_mask"] == 1, -100)
    assert "predicted from padding" in reason_of_same(model, batch, lambda output: output.loss)


def test_labels_on_right_padding():
    model = tiny_model("llama")
    batch = padded(model)
    batch["labels"] = batch["input_ids"]
    assert "predicted from padding" in reason_of_same(model, batch, lambda output: output.loss)


def own_loss(model, batch, labels):
    logits = model(**batch).logits.div_(2)
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("reads_padding", [False, True])
def test_a_loss_outside_the_model_is_right_or_refused(side, reads_padding):
    model = tiny_model("llama")
    enabled = enable_packing(copy.deepcopy(model))
    batch = padded(model, side)
    is_real = batch["attention_mask"] == 1
    labels = batch["input_ids"].where(is_real & is_real.roll(1, 1), -100)
    if reads_padding:
        labels = batch["input_ids"].where(is_real | (side == "right"), -100)
        with pytest.raises(RuntimeError, match="reads outputs on padding"):
            own_loss(enabled, batch, labels).backward()
        return
    for own in (model, enabled):
        own_loss(own, batch, labels).backward()
    assert_same(enabled.lm_head.weight.grad, model.lm_head.weight.grad)
    assert packing_report(enabled).computed < is_real.numel()


def test_a_mean_over_the_whole_row_is_refused_and_a_masked_one_is_not():
    model = enable_packing(tiny_model("bert", "Encoders").base_model)
    batch = padded(model)
    states = model(**batch).last_hidden_state
    overflow = torch.tensor(torch.inf)
    (states * batch["attention_mask"][..., None]).mean().backward(overflow, retain_graph=True)
    with pytest.raises(RuntimeError, match="reads outputs on padding"):
        states.mean().backward()


def test_label_smoothing_after_left_padding_is_refused(tmp_path):
    model = enable_packing(tiny_model("llama"))
    batch = padded(model, "left")
    batch["labels"] = batch["input_ids"].where(batch["attention_mask"] == 1, -100)
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=True, max_steps=1, label_smoothing_factor=0.1
    )
    trainer = transformers.Trainer(model, arguments, lambda _: dict(batch), [{}] * 8)
    with pytest.raises(RuntimeError, match="reads outputs on padding"):
        trainer.train()
    trainer.accelerator.gradient_state.active_dataloader.end()


def test_the_softmax_over_positions_of_question_answering():
    model = transformers.BertForQuestionAnswering(tiny_model("bert", "Encoders").config).eval()
    first = torch.zeros(len(ROWS), dtype=torch.long)
    batch = padded(model) | {"start_positions": first, "end_positions": first}
    assert "softmax" in reason_of_same(model, batch, lambda output: output.loss)


def test_code_that_normalises_before_it_masks_gets_no_nan():
    model = enable_packing(tiny_model("bert", "Encoders").base_model)
    batch = padded(model)
    hidden = model(**batch).last_hidden_state
    (
        hidden / hidden.norm(dim=-1, keepdim=True) * batch["attention_mask"][..., None]
    ).sum().backward()
    assert packing_report(model).computed == REAL
    assert model.get_input_embeddings().weight.grad.isfinite().all()


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_the_same_sequence_twice_gets_noise_of_its_own(dropout):
    model = enable_packing(tiny_model("llama", attention_dropout=dropout)).train()
    first, second = model(**padded(model, rows=[ROWS[0], *ROWS])).logits[:2]
    assert torch.equal(first, second) == (dropout == 0)
    assert not packing_report(model).skipped


def edit_first_tokens(_module, _inputs, output):
    return torch.cat([output[:, :1] + 1, output[:, 1:]], 1)


def edit_first_tokens_in_place(_module, _inputs, output):
    output[:, 0] += 1


@pytest.mark.parametrize("hook", [edit_first_tokens, edit_first_tokens_in_place])
def test_a_later_hook_that_edits_rows(hook):
    plain = tiny_model("llama")
    model, batch = enable_packing(copy.deepcopy(plain)), with_labels(padded(plain))
    for own in (plain, model):
        own.model.layers[1].mlp.register_forward_hook(hook)
    for _ in range(2):
        assert_same(results(model, batch), results(plain, batch))
    [(reason, calls)] = packing_report(model).skipped.items()
    assert "a hook on layers.1.mlp" in reason
    assert calls == 2


def test_a_later_hook_that_treats_each_token_alone_can_be_proved():
    model = enable_packing(tiny_model("llama"))
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: 2 * output)
    enable_packing(model)(**padded(model))
    assert packing_report(model).computed == distinct(ROWS)


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask).logits


@pytest.mark.parametrize(
    "record",
    [
        lambda model, example: torch.jit.trace(model, example, check_trace=False),
        lambda model, example: torch.export.export(model, example).module(),
    ],
)
def test_a_recorded_graph_is_right_for_another_batch(record):
    plain = tiny_model("bert", "Encoders", "eager")
    first, second = (tuple(padded(plain, rows=rows).values()) for rows in (ROWS, ROWS[::-1]))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        warnings.simplefilter("ignore", FutureWarning)  # tracing reads every deprecated attribute
        graph = record(Logits(enable_packing(copy.deepcopy(plain))), first)
    assert_same(graph(*second), Logits(plain)(*second))


def test_longrope_gives_the_result_of_a_padded_batch():
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 20}
    model = tiny_model("phi3", rope_parameters=rope | factors, original_max_position_embeddings=20)
    batch = with_labels(padded(model))
    assert not reason_of_same(model, batch, lambda output: output.loss)
