"""With default arguments, rows share their prompt however they are padded."""

import copy

import pytest

from tests.helpers import need

torch, transformers = need("torch"), need("transformers")
from arrowpack.torch import enable_packing, packing_report  # noqa: E402
from tests.torch.families import assert_same, reloaded, tiny_model  # noqa: E402
from tests.torch.padded import REAL, ROWS, distinct, padded, results, with_labels  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
POSITIONS = {
    "none": lambda mask: {},
    "from each first token": lambda mask: {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)},
    "by cell": lambda mask: {"position_ids": torch.arange(mask.shape[1])[None] + 3},
}


def batch_of(model, side, positions="none"):
    batch = padded(model, side)
    return batch | POSITIONS[positions](batch["attention_mask"])


def report_of_same(plain, batch, **options):
    model = enable_packing(copy.deepcopy(plain))
    assert_same(results(model, batch, **options), results(plain, batch, **options))
    return packing_report(model)


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "qwen3_5_text", "nemotron_h", "mamba"])
def test_a_language_model_computes_its_distinct_tokens(family):
    plain = tiny_model(family, use_cache=True)
    model = enable_packing(copy.deepcopy(plain))
    for side in ("left", "right"):
        for positions in POSITIONS:
            batch = with_labels(batch_of(plain, side, positions))
            assert_same(results(model, batch), results(plain, batch))
    report = packing_report(model)
    assert (report.calls, report.computed, report.notes) == (6, 6 * distinct(ROWS), ())


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("head", ["AutoModel", "AutoModelForSequenceClassification"])
def test_other_heads(head, side):
    config = tiny_model("qwen3", pad_token_id=0).config
    plain = reloaded(getattr(transformers, head).from_config(config))
    assert report_of_same(plain, batch_of(plain, side)).computed == distinct(ROWS)


@pytest.mark.parametrize("kept", [1, torch.tensor([-1])])
def test_logits_to_keep(kept):
    plain = tiny_model("qwen3")
    report = report_of_same(plain, batch_of(plain, "left"), logits_to_keep=kept)
    assert report.computed == distinct(ROWS)


@pytest.mark.parametrize(
    "head", ["AutoModel", "AutoModelForCausalLM", "AutoModelForTokenClassification"]
)
def test_a_tuple_has_the_same_fields(head):
    plain = reloaded(getattr(transformers, head).from_config(tiny_model("qwen3").config))
    model = enable_packing(copy.deepcopy(plain))
    batch = batch_of(plain, "left") | {"output_hidden_states": True, "return_dict": False}
    for found, expected in zip(model(**batch), plain(**batch), strict=True):
        assert isinstance(found, type(expected))
    assert packing_report(model).computed == distinct(ROWS)


def test_absolute_positions_are_not_moved_and_the_report_says_how_to_share():
    plain = tiny_model("gpt2")
    report = report_of_same(plain, batch_of(plain, "left"))
    assert distinct(ROWS) < report.computed <= REAL
    assert "absolute positions. Pad on the right, or pass position_ids" in str(report)
    for batch in (batch_of(plain, "right"), batch_of(plain, "left", "from each first token")):
        report = report_of_same(plain, batch)
        assert (report.computed, report.notes) == (distinct(ROWS), ())


def test_a_table_of_positions_that_is_still_zero_counts_as_absolute():
    plain = tiny_model("gpt2")
    torch.nn.init.zeros_(plain.transformer.wpe.weight)
    assert "absolute positions" in str(report_of_same(plain, with_labels(batch_of(plain, "left"))))


def test_positions_beyond_the_relative_range_are_not_moved():
    scaling = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    plain = tiny_model("llama", rope_parameters=scaling)
    batch = batch_of(plain, "left", "by cell")
    batch["position_ids"] += 200
    assert "positions above 128" in str(report_of_same(plain, batch))


def test_a_requested_cache_is_named_as_the_reason():
    plain = tiny_model("qwen3")
    report = report_of_same(plain, batch_of(plain, "left"), use_cache=True)
    assert distinct(ROWS) < report.computed <= REAL
    assert "were not shared. The call has use_cache=True. Leave that out" in str(report)


def test_a_hybrid_packs_a_row_of_packs_and_returns_no_cache():
    plain = tiny_model("lfm2")
    model = enable_packing(copy.deepcopy(plain))
    ids = torch.tensor([ROWS[0] + ROWS[1]])
    positions = torch.tensor([[*range(len(ROWS[0])), *range(len(ROWS[1]))]])
    output = model(ids, position_ids=positions)
    assert_same(output.logits[:, len(ROWS[0]) :], plain(torch.tensor([ROWS[1]])).logits)
    assert (output.cache, packing_report(model).skipped) == (None, {})
