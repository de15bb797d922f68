"""The calls of GPU kernels, against stand-ins."""

import inspect
from functools import partial

import pytest

import arrowpack as ap
from tests.helpers import need

torch, _ = need("torch"), need("transformers")
from torch.nn.attention import varlen  # noqa: E402

from arrowpack.torch import enable_packing  # noqa: E402
from arrowpack.torch.model import kernels  # noqa: E402
from tests.torch import stand_ins  # noqa: E402
from tests.torch.families import LAYERS, tiny_model  # noqa: E402
from tests.torch.padded import REAL, ROWS, distinct, padded, results, with_labels  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
MODELS = {
    "grouped": lambda: tiny_model("granite", num_key_value_heads=2, attention_multiplier=0.1),
    "window": lambda: tiny_model("mistral"),
    "softcap": lambda: tiny_model("gemma2", attention="eager", attn_logit_softcapping=0.5),
    "encoder": lambda: tiny_model("modernbert", "Encoders"),
}


@pytest.fixture
def gpu(monkeypatch):
    """Gives the CPU a `varlen_attn`."""
    monkeypatch.setattr(kernels, "_verdicts", {})
    monkeypatch.setattr(kernels, "has_varlen", lambda _: True)
    return partial(monkeypatch.setattr, varlen, "varlen_attn")


def kernel_calls(model, prepare=enable_packing):
    """Those of a step in float16, whose results must be near the plain model's in float32."""
    batch = with_labels(padded(model))
    expected = results(model, batch)
    results(prepare(model.half()), batch)
    stand_ins.calls.clear()
    for name, found in results(model, batch).items():
        assert (found - expected[name]).float().norm() <= 0.02 * expected[
            name
        ].float().norm() + 1e-4
    return stand_ins.calls


def test_the_stand_in_has_the_signature_of_the_installed_torch():
    real, ours = (inspect.signature(one) for one in (varlen.varlen_attn, stand_ins.varlen_2_13))
    assert [(one.name, one.kind, one.default) for one in real.parameters.values()] == [
        (one.name, one.kind, one.default) for one in ours.parameters.values()
    ]


@pytest.mark.parametrize("version", ["2_10", "2_11", "2_13"])
@pytest.mark.parametrize("name", MODELS)
def test_varlen_attn_takes_the_layers_that_it_can(gpu, name, version):
    gpu(getattr(stand_ins, f"varlen_{version}"))
    with_window = {"window": LAYERS, "encoder": LAYERS // 2}.get(name, 0)
    layers = 0 if name == "softcap" else LAYERS - with_window * (version == "2_10")
    assert kernel_calls(MODELS[name]()) == [REAL if name == "encoder" else distinct(ROWS)] * layers


@pytest.mark.parametrize("name", MODELS)
def test_a_model_with_flash_attention_keeps_its_kernel(gpu, monkeypatch, name):
    def prepare(model):
        gpu(stand_ins.varlen_2_13)  # a flash model on the CPU is proved without its kernel
        enable_packing(stand_ins.use_flash(model, monkeypatch))
        gpu(failing)
        return model

    found = kernel_calls(MODELS[name](), prepare)
    assert found == [REAL if name == "encoder" else distinct(ROWS)] * LAYERS


def top_left(*args, scale, window_size, enable_gqa):
    return stand_ins.attention(*args, scale, window_size, top_left=True)


def no_window(*args, scale, window_size, enable_gqa):
    return stand_ins.attention(*args, scale, (-1, 0))


def no_gradient(q, k, *args, scale, window_size, enable_gqa):
    return stand_ins.attention(q, k.detach() + 0 * k, *args, scale, window_size)


def failing(*args, window_size):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize("kernel", [top_left, no_window, no_gradient, failing])
def test_a_wrong_kernel_gives_one_warning_and_right_results(gpu, kernel):
    gpu(kernel)
    with pytest.warns(ap.ArrowpackWarning, match="varlen_attn (differs|fails)") as caught:
        assert kernel_calls(MODELS["window"]()) == []
    assert len(caught) == 1


def test_the_first_use_may_be_in_a_checkpoint_under_autocast(gpu):
    gpu(stand_ins.varlen_2_13)
    model = enable_packing(tiny_model("llama", use_cache=False)).train()
    model.activation_checkpointing_enable({"use_reentrant": False})
    batch = with_labels(padded(model))
    expected, random = model(**batch).loss, torch.get_rng_state()
    stand_ins.calls.clear()
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(**batch).loss
    loss.backward()
    assert stand_ins.calls[1:] == [distinct(ROWS)] * 2 * LAYERS
    assert loss.item() == pytest.approx(expected.item(), rel=0.01)
    assert torch.equal(torch.get_rng_state(), random)


def test_dropout_rules_out_varlen_attn(gpu):
    gpu(stand_ins.varlen_2_13)
    model = enable_packing(tiny_model("llama", attention_dropout=0.5).half()).train()
    stand_ins.calls.clear()
    assert not torch.equal(model(**padded(model)).logits, model(**padded(model)).logits)
    assert not stand_ins.calls
