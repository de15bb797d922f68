"""A twin stands in for every model that is on a GPU, quantised or sharded, at any size."""

import pytest

from tests.helpers import need

torch, transformers = need("torch"), need("transformers")
from transformers.integrations import moe  # noqa: E402
from transformers.models.lfm2 import modeling_lfm2  # noqa: E402

from arrowpack.torch import Collator, enable_packing, internals  # noqa: E402
from arrowpack.torch.engine.patch import patch_of  # noqa: E402
from arrowpack.torch.proof.inputs import Head, head_of  # noqa: E402
from arrowpack.torch.proof.twin import outline_of_twin, twin_of  # noqa: E402
from tests.torch.families import VISION, decisions, form_of, quantised_model, tiny_model  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
GEMMA_4_31B = {"hidden_size": 5376, "num_hidden_layers": 60, "num_attention_heads": 32}


@pytest.mark.filterwarnings("ignore:No packed form is right")
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "lfm2"])
def test_a_twin_decides_as_the_model_does_with_a_vocabulary_that_it_cuts(family):
    """Every model on a GPU needs a twin, as a quantised one does."""
    sizes = {"vocab_size": 5000, "pad_token_id": 4999}
    expected = decisions(tiny_model(family, **sizes))
    assert expected[1].packs_head
    assert decisions(quantised_model(family, **sizes)) == expected


@pytest.mark.parametrize(
    ("family", "group"), [("llama", "Causal"), ("bart", "Causal"), ("bert", "Encoders")]
)
def test_a_twin_shows_whether_the_loss_shifts_its_labels(family, group):
    """BART's decoder is causal, but doesn't shift them."""
    model = tiny_model(family, group, vocab_size=5000)
    expected = head_of(model)
    assert expected == Head(shifts_labels=family == "llama", predicts_tokens=True)
    assert head_of(model.to("meta")) == expected


@pytest.mark.filterwarnings("ignore:enable_packing leaves")
@pytest.mark.parametrize("when", ["sharded", "after the proof"])
def test_attention_that_the_user_has_made_bidirectional_stays_so(monkeypatch, when):
    plain, model = tiny_model("llama"), tiny_model("llama")
    if when == "after the proof":
        enable_packing(model)(torch.tensor([[5, 6]]))  # later calls only compare a snapshot
    for layer in (*plain.model.layers, *model.model.layers):
        layer.self_attn.is_causal = False
    if when == "sharded":
        monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
        monkeypatch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "true")
        enable_packing(model)
    ids = torch.randint(5, 90, (16, 60))
    ids[:, :40] = 7
    torch.testing.assert_close(*(one(ids, use_cache=False).logits for one in (model, plain)))


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("llama", {}),
        ("falcon", {"num_hidden_layers": 8}),
        ("gemma3n_text", {}),
        ("gemma4_text", GEMMA_4_31B),
    ],
)
def test_the_twin_of_a_large_model_is_small(family, sizes):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(family, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert outline_of_twin(model).num_parameters() < model.num_parameters() / 10


def test_rounding_does_not_grow_in_the_twin_of_gemma_4():
    sizes = {"num_hidden_layers": 25, "num_kv_shared_layers": 10, "head_dim": 256}
    kinds = (["sliding_attention"] * 4 + ["full_attention"]) * 5
    twin = twin_of(tiny_model("gemma4_text", layer_types=kinds, initializer_range=0.02, **sizes))
    ids = torch.randint(5, 90, (1, 17))
    whole, start = (twin.eval().model(part)[0][0, :9] for part in (ids, ids[:, :9]))
    assert (whole - start).norm() < 5e-6 * start.norm()


def test_a_twin_does_not_get_experts_that_need_a_gpu(monkeypatch):
    """Here and below, bfloat16 stands for the GPU."""

    def experts(module, hidden, *more):
        assert hidden.dtype == torch.bfloat16
        return moe.batched_mm_experts_forward(module, hidden, *more)

    model = quantised_model("qwen3_moe")
    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "on_gpu", experts)
    model.set_experts_implementation("on_gpu")
    assert patch_of(enable_packing(model)).rules is not None


@pytest.mark.parametrize("family", ["distilbert", "modernbert"])
def test_a_twin_takes_the_mask_of_a_model_in_bfloat16(monkeypatch, family):
    """ModernBERT's mask has windows."""
    model = tiny_model(family, "Encoders", dtype=torch.bfloat16)
    monkeypatch.setattr(internals, "is_quantised", lambda asked: asked is model)
    assert form_of(Collator.for_model(model)) == "A mask"


def test_a_twin_does_not_refuse_boundaries_that_only_a_gpu_kernel_takes(monkeypatch):
    on_cpu = modeling_lfm2.causal_conv1d_fn

    def convolution(hidden, *weights, seq_idx=None, **more):
        if seq_idx is None or hidden.dtype != torch.bfloat16:
            return on_cpu(hidden, *weights, seq_idx=seq_idx, **more)
        rows = []
        for row, numbers in zip(hidden, seq_idx, strict=True):
            lengths = numbers.unique_consecutive(return_counts=True)[1].tolist()
            parts = [on_cpu(part, *weights, **more) for part in row[None].split(lengths, -1)]
            rows.append(torch.cat(parts, -1))
        return torch.cat(rows)

    model = quantised_model("lfm2")
    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_fn", convolution)
    assert form_of(Collator.for_model(model)) == "Boundaries"


def test_a_twin_is_not_sharded_under_zero_3(monkeypatch):
    model = tiny_model("qwen3_vl", VISION)
    expected = twin_of(model).state_dict()
    monkeypatch.setattr("transformers.modeling_utils.is_deepspeed_zero3_enabled", lambda: True)
    torch.testing.assert_close(twin_of(model).state_dict(), expected)
