"""Calls that the proof doesn't make: they give the unchanged model's result, or our error."""

import pytest

import arrowpack as ap
from tests.helpers import need

torch, transformers = need("torch"), need("transformers")
from arrowpack.torch import Collator, enable_packing, packing_report  # noqa: E402
from arrowpack.torch.engine.kernels.base import Layer  # noqa: E402
from arrowpack.torch.engine.kernels.varlen import VARLEN  # noqa: E402
from tests.torch.families import SEQUENCES, assert_same, tiny_model  # noqa: E402
from tests.torch.padded import ROWS, distinct, padded, results, with_labels  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "olmo_hybrid"])
def test_a_hybrid_trains_on_a_pack_of_one_sequence(family):
    model, ids = enable_packing(tiny_model(family)).train(), torch.tensor(SEQUENCES[2:3])
    batch = Collator.for_model(model)(ap.pack({"input_ids": ids.tolist()}, 44))
    assert_same(model(**batch).loss, tiny_model(family)(ids, labels=ids).loss)


NUMBERED = {
    "input_ids": torch.tensor([[5, 6, 7, 8, 9, 0]]),
    "attention_mask": torch.tensor([[1, 1, 2, 2, 3, 0]]),
}


@pytest.mark.parametrize("more", [{}, {"position_ids": torch.tensor([[0, 1, 0, 1, 0, 0]])}])
def test_a_mask_that_numbers_the_sequences_is_refused(more):
    with pytest.raises(ap.ArrowpackError, match="numbers the sequences"):
        enable_packing(tiny_model("llama"))(**NUMBERED, **more)


def test_such_a_mask_passes_if_a_trainer_has_patched_transformers_to_read_it(monkeypatch):
    from transformers.models.llama import modeling_llama

    usual = modeling_llama.create_causal_mask

    def numbered(**given):
        mask = given["attention_mask"]
        if mask is None or mask.ndim != 2 or mask.max() < 2:
            return usual(**given)
        return (mask[:, None, :, None] == mask[:, None, None]).tril()

    monkeypatch.setattr(modeling_llama, "create_causal_mask", numbered)
    expected = tiny_model("llama")(**NUMBERED).logits
    assert_same(enable_packing(tiny_model("llama"))(**NUMBERED).logits, expected)


@pytest.mark.parametrize("is_enabled", [True, False])
def test_packs_with_is_causal_false_are_refused_and_the_advice_works(is_enabled):
    model = enable_packing(tiny_model("llama")) if is_enabled else tiny_model("llama")
    packs = ap.pack({"input_ids": SEQUENCES}, 44, "sequential")
    with pytest.raises(ap.ArrowpackError, match="Set is_causal=False in the model's config"):
        model(**Collator.for_model(model)(packs), is_causal=False)
    model.config.is_causal = False
    first = torch.tensor(SEQUENCES[:1])
    logits = model(**Collator.for_model(model)(packs)).logits
    assert_same(logits[0, : first.shape[1]], tiny_model("llama")(first, is_causal=False).logits[0])


def test_another_ignore_index():
    model, plain = enable_packing(tiny_model("llama")), tiny_model("llama")
    batch = with_labels(padded(model))
    batch["labels"] = batch["labels"].where(batch["labels"] >= 0, 5)
    assert_same(results(model, batch, ignore_index=5), results(plain, batch, ignore_index=5))
    assert packing_report(model).computed == distinct(ROWS)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_gradient_for_each_sample_with_vmap():
    def gradients(model):
        def loss(weights, ids):
            call = {"input_ids": ids[None], "labels": ids[None], "use_cache": False}
            return torch.func.functional_call(model, weights, (), call).loss

        weights = {"model.norm.weight": model.model.norm.weight.detach()}
        return torch.func.vmap(torch.func.grad(loss), (None, 0))(
            weights, padded(model)["input_ids"]
        )

    model, plain = (tiny_model("llama", attention="eager") for _ in range(2))
    assert_same(gradients(enable_packing(model)), gradients(plain))


def test_a_report_with_no_calls_says_so():
    assert "hasn't run" in str(packing_report(enable_packing(tiny_model("llama"))))


@pytest.mark.parametrize(
    ("capability", "width", "dropout", "is_supported"),
    [
        ((8, 0), 256, 0.1, True),
        ((9, 0), 224, 0.0, True),
        ((8, 6), 256, 0.1, False),
        ((8, 9), 256, 0.0, True),
        ((8, 9), 224, 0.0, False),
        ((12, 0), 256, 0.1, False),
        ((12, 0), 192, 0.1, True),
    ],
)
def test_the_flash_kernel_is_not_used_where_it_has_no_backward_pass(
    monkeypatch, capability, width, dropout, is_supported
):
    """The queries are fake tensors, which need no GPU."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr("arrowpack.torch.internals.attention._is_ampere", lambda _: True)
    with FakeTensorMode():
        query = torch.empty(9, 2, width, dtype=torch.bfloat16, device="cuda").requires_grad_()
    layer = Layer(None, "", "sdpa", True, None, {"dropout": dropout})
    assert VARLEN.supports(layer, query, query) == is_supported
