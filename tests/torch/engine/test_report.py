"""`packing_report` says what was computed, and why not less."""

import copy

import pytest

import arrowpack as ap
from tests.helpers import need
from tests.text.chats import GPT2, load

torch, transformers = need("torch"), need("transformers")
from arrowpack.torch import enable_packing, packing_report  # noqa: E402
from tests.torch.families import assert_same, tiny_model  # noqa: E402
from tests.torch.padded import REAL, ROWS, distinct, padded, with_labels  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
CELLS = len(ROWS) * max(map(len, ROWS))


def test_the_totals():
    model = enable_packing(tiny_model("llama", attention="eager"))
    assert packing_report(model).calls == 0
    model(**padded(model))
    model(**padded(model), output_attentions=True)
    report = packing_report(model)
    assert (report.calls, report.cells, report.tokens) == (2, 2 * CELLS, 2 * REAL)
    assert report.computed == distinct(ROWS) + CELLS
    assert list(report.kernels.values()) == [1]
    assert report.skipped == {"The call has output_attentions=True.": 1}
    assert f"Computed {report.computed} of {report.cells} tokens" in str(report)
    assert "output_attentions" in str(report)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoints_and_generation_are_not_counted(reentrant):
    model = enable_packing(tiny_model("llama", use_cache=False))
    model.generate(**padded(model, "left"), max_new_tokens=3, pad_token_id=0)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    model.train()(**with_labels(padded(model))).loss.backward()
    assert packing_report(model).calls == 1


def test_one_warning_comes_if_most_calls_fall_back():
    model = enable_packing(tiny_model("llama", attention="eager"))
    with pytest.warns(ap.ArrowpackWarning, match="saved nothing.*output_attentions") as caught:
        [model(**padded(model), output_attentions=True) for _ in range(20)]
    assert len(caught) == 1


def test_batches_with_nothing_to_save_give_no_warning():
    model = enable_packing(tiny_model("llama"))
    for _ in range(20):
        model(**padded(model, rows=ROWS[:1]))
    assert sum(packing_report(model).skipped.values()) == 20


def test_what_has_no_report_is_refused():
    with pytest.raises(ap.ArrowpackError, match=r"Call enable_packing\(model\) first"):
        packing_report(tiny_model("llama"))
    with pytest.raises(ap.ArrowpackError, match="Expected a model or a trainer"):
        packing_report("gpt2")


@pytest.mark.parametrize("boundaries", [False, True])
def test_the_flattening_collator_of_transformers_shares_prefixes(boundaries):
    model = tiny_model("llama")
    expected = model(**with_labels(padded(model))).loss
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=boundaries)
    assert_same(
        enable_packing(model)(**collator([{"input_ids": row} for row in ROWS])).loss, expected
    )
    assert packing_report(model).computed == distinct(ROWS)


@pytest.mark.parametrize("setting", ["packing", "padding_free"])
def test_the_packs_of_trl_share_prefixes(setting, tmp_path):
    trl, tokenizer = need("trl"), copy.deepcopy(load(GPT2))
    model = tiny_model("llama", vocab_size=len(tokenizer), num_hidden_layers=2)
    expected = model(**with_labels(padded(model))).loss.item()
    settings = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    settings |= {setting: True, "max_length": 64 if setting == "packing" else None}
    trainer = trl.SFTTrainer(
        enable_packing(model),
        trl.SFTConfig(tmp_path, max_steps=1, dataloader_pin_memory=False, **settings),
        train_dataset=need("datasets").Dataset.from_dict({"input_ids": ROWS}),
        processing_class=tokenizer,
    )
    assert trainer.train().training_loss == pytest.approx(expected, abs=1e-4)
    report = packing_report(trainer)
    assert not report.skipped
    assert report.tokens - report.computed == REAL - distinct(ROWS)
