"""Models that use the GPU kernels, here through stand-ins."""

import pytest

import arrowpack as ap
from tests.helpers import need

torch, _ = need("torch"), need("transformers")
from arrowpack.torch import enable_packing, packing_report  # noqa: E402
from tests.torch import stand_ins  # noqa: E402
from tests.torch.families import LAYERS, tiny_model  # noqa: E402
from tests.torch.padded import REAL, ROWS, distinct, padded, results, with_labels  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
MODELS = {
    "grouped": lambda: tiny_model("granite", num_key_value_heads=2, attention_multiplier=0.1),
    "window": lambda: tiny_model("mistral"),
    "softcap": lambda: tiny_model("gemma2", attention="eager", attn_logit_softcapping=0.5),
    "narrow values": lambda: tiny_model("deepseek_v3", v_head_dim=8, n_routed_experts=2),
    "encoder": lambda: tiny_model("modernbert", "Encoders"),
}


@pytest.fixture
def gpu(monkeypatch):
    """Gives the CPU a variable-length kernel."""
    monkeypatch.setattr("arrowpack.torch.engine.kernels.check._verdicts", {})
    return lambda kernel=stand_ins.varlen: stand_ins.use_varlen(monkeypatch, kernel)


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


@pytest.mark.parametrize("name", MODELS)
def test_the_variable_length_kernel_takes_the_layers_that_it_can(gpu, name):
    gpu()
    layers = 0 if name == "softcap" else LAYERS
    assert kernel_calls(MODELS[name]()) == [REAL if name == "encoder" else distinct(ROWS)] * layers


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_a_model_with_flex_attention_keeps_its_kernel(gpu, monkeypatch, family):
    def prepare(model):
        stand_ins.use_flex(monkeypatch)
        model.config._attn_implementation = "flex_attention"
        return enable_packing(model)

    model = tiny_model(family, attention="eager")
    assert kernel_calls(model, prepare) == [distinct(ROWS)] * LAYERS
    assert packing_report(model).kernels == {"flex attention": 2}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_with_flash_attention_keeps_its_kernel(gpu, monkeypatch, name):
    def prepare(model):
        gpu()  # a flash model on the CPU is proved without its kernel
        enable_packing(stand_ins.use_flash(model, monkeypatch))
        gpu(failing)
        return model

    found = kernel_calls(MODELS[name](), prepare)
    assert found == [REAL if name == "encoder" else distinct(ROWS)] * LAYERS


def top_left(*args, scale, window_size_left, **_):
    return stand_ins.attention(*args[:7], scale, (window_size_left, 0), top_left=True)


def no_window(*args, scale, **_):
    return stand_ins.attention(*args[:7], scale, (-1, 0))


def no_gradient(q, k, *args, **options):
    return stand_ins.varlen(q, k.detach() + 0 * k, *args, **options)


def wrong_above_128(*args, **options):
    return stand_ins.varlen(*args, **options) * (1 if args[5] <= 128 else 0.9)


def failing(*args, **options):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize("kernel", [top_left, no_window, no_gradient, wrong_above_128, failing])
def test_a_wrong_kernel_gives_one_warning_and_right_results(gpu, kernel):
    gpu(kernel)
    with pytest.warns(
        ap.ArrowpackWarning, match="variable-length attention (differs|fails)"
    ) as caught:
        assert kernel_calls(MODELS["window"]()) == []
    assert len(caught) == 1


def test_the_first_use_may_be_in_a_checkpoint_under_autocast(gpu):
    gpu()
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


def test_the_variable_length_kernel_takes_dropout(gpu):
    gpu()
    model = enable_packing(tiny_model("llama", attention_dropout=0.5).half()).train()
    assert not torch.equal(model(**padded(model)).logits, model(**padded(model)).logits)
    assert packing_report(model).kernels == {"torch's variable-length attention": 2}
