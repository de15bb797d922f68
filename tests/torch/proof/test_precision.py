"""Models in low precision: the proof decides in float32, and the numbers stay the same."""

import copy

import numpy as np
import pytest

from tests.helpers import need

torch, transformers, peft = need("torch"), need("transformers"), need("peft")
from arrowpack.torch import Collator, enable_packing, packing_report  # noqa: E402
from arrowpack.torch.engine.patch import patch_of  # noqa: E402
from arrowpack.torch.proof.runnable import open_trial  # noqa: E402
from tests.torch.families import VISION, form_of, quantised_model, tiny_model, with_lora  # noqa: E402
from tests.torch.padded import ROWS, distinct, padded, results, with_labels  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
LOW = {
    "bfloat16": lambda family, **changes: tiny_model(family, dtype=torch.bfloat16, **changes),
    "float16": lambda family, **changes: tiny_model(family, dtype=torch.float16, **changes),
    "nf4": quantised_model,
}


def gap(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


@pytest.mark.filterwarnings("ignore:No packed form is right")
@pytest.mark.parametrize("precision", LOW)
def test_llama_4s_scaling_by_the_index_in_the_row_is_found(precision):
    real = {"floor_scale": 8192, "attention_chunk_size": 8192, "initializer_range": 0.02}
    exact, model = tiny_model("llama4_text", **real), LOW[precision]("llama4_text", **real)
    assert form_of(Collator.for_model(model)) == form_of(Collator.for_model(exact))
    mixers = [patch_of(enable_packing(one)).rules.mixers for one in (model, exact)]
    assert mixers[0] == mixers[1] != ()


@pytest.mark.parametrize("family", ["phimoe", "flex_olmo", "exaone_moe"])
def test_the_near_ties_of_a_router_do_not_fail_the_proof(family):
    model = enable_packing(tiny_model(family, dtype=torch.bfloat16))
    model(**padded(model), use_cache=False)
    assert packing_report(model).computed == distinct(ROWS)


def test_a_model_is_proved_in_float32_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        model = enable_packing(tiny_model("llama4_text", floor_scale=8192, initializer_range=0.02))
    assert patch_of(model).rules.mixers


def everything_of(model):
    """Each weight with its quantisation, and each module's mode."""
    found = {name: value.clone() for name, value in model.state_dict().items()}
    for name, module in model.named_modules():
        found[name, "training"] = torch.tensor(module.training)
        state = getattr(getattr(module, "weight", None), "quant_state", None)
        found[name, "repacked"] = torch.tensor(getattr(state, "packing_format_for_cpu", False))
    return found


@pytest.mark.parametrize("is_prepared", [False, True])
def test_qlora_is_left_as_it_was_and_has_the_same_gradients(is_prepared):
    def load():
        model = quantised_model("llama", use_cache=False)
        for module in model.modules():
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = True  # it then repacks in evaluation mode
        if is_prepared:
            model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
        return with_lora(model).train()

    model, plain = load(), load()
    before = everything_of(model)
    Collator.for_model(enable_packing(model))
    torch.testing.assert_close(everything_of(model), before, atol=0, rtol=0)

    batch = with_labels(padded(model))
    found, expected = results(model, batch), results(plain, batch)
    names = [name for name in expected if "lora" in name]
    gradients = [torch.cat([one[name].flatten() for name in names]) for one in (found, expected)]
    assert gap(*gradients) < 0.05
    assert packing_report(model).computed == distinct(ROWS)


def test_the_proof_calls_neither_train_nor_eval():
    model, calls = tiny_model("llama").train(), []
    layer = model.model.layers[0]
    layer.train = calls.append
    Collator.for_model(enable_packing(model))
    assert not calls
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("family", ["llama", "lfm2"])
@pytest.mark.parametrize("packs_head", [True, False])
def test_the_gradient_of_a_prefix_that_256_rows_train_has_the_usual_error(family, packs_head):
    random = np.random.default_rng(0)
    prefix = random.integers(5, 90, 24).tolist()
    plain = tiny_model(family, dtype=torch.bfloat16, use_cache=False)
    rows = [prefix + random.integers(5, 90, 2).tolist() for _ in range(256)]
    batch = with_labels(padded(plain, rows=rows))
    model = enable_packing(copy.deepcopy(plain))
    if not packs_head:
        model.lm_head.register_forward_hook(lambda *_: None)

    def gradient(one):
        found = results(one, batch)
        return torch.cat(
            [found[name].flatten() for name, _ in one.model.layers.named_parameters("model.layers")]
        )

    exact = gradient(copy.deepcopy(plain).float())
    assert gap(gradient(model), exact) < 1.5 * gap(gradient(plain), exact)
    assert packing_report(model).computed == distinct(rows)


@pytest.mark.parametrize("kind", ["a new LoRA", "Monte Carlo dropout"])
def test_equal_rows_have_their_own_noise_if_only_some_modules_train(kind):
    if kind == "a new LoRA":
        model = with_lora(tiny_model("llama"), lora_dropout=0.5)
    else:
        model = tiny_model("gpt2")
        model.transformer.drop.train()
    enable_packing(model)
    logits = model(**padded(model, rows=[ROWS[1]] * 2 + ROWS[4:]), use_cache=False).logits
    assert not torch.equal(logits[0], logits[1])
    assert not packing_report(model).skipped


def test_equal_rows_are_computed_once_if_the_noisy_modules_do_not_train():
    model = enable_packing(with_lora(tiny_model("llama"), lora_dropout=0.5)).eval()
    model.get_input_embeddings().train()
    model(**padded(model, rows=[ROWS[1]] * 8), use_cache=False)
    assert packing_report(model).computed == len(ROWS[1])


def test_a_convolution_with_a_bias_runs_in_float32_and_keeps_its_bias():
    model = tiny_model("mamba2", dtype=torch.bfloat16, num_hidden_layers=2)
    weights = list(map(id, model.parameters()))
    with open_trial(model) as trial:
        assert trial.probe.is_float32
    assert list(map(id, model.parameters())) == weights


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
def test_a_tower_that_starts_with_such_a_convolution_takes_images_in_bfloat16(family):
    model = tiny_model(family, VISION, dtype=torch.bfloat16)
    assert Collator.for_model(model)._inputs.vision is not None
