"""`check_isolation` and `for_model`, on a fixed sample of the sweep in `families.py`."""

import copy
import random

import numpy as np
import pytest

import arrowpack as ap
from tests.helpers import ONLY_OURS, PADS_ROWS, need

torch, transformers = need("torch"), need("transformers")
from arrowpack.torch import Collator, check_isolation  # noqa: E402
from tests.torch.families import SEQUENCES, VISION, form_of, largest_gap, listed, tiny_model  # noqa: E402

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(*ONLY_OURS),
]
PADDED = "One padded row per sequence"
SAMPLE = [
    *[(name, "Causal") for name in ("llama", "gpt2", "mistral", "gemma3_text", "gpt_oss", "mpt")],
    *[(name, "Causal") for name in ("qwen3_moe", "deepseek_v32", "llama4_text", "bloom", "rwkv")],
    *[(name, "Causal") for name in ("qwen3_5_text", "qwen3_next", "granitemoehybrid", "lfm2")],
    *[(name, "Encoders") for name in ("bert", "roberta", "modernbert", "mpnet", "deberta-v2")],
    ("qwen2_5_vl", VISION),
]


@pytest.mark.parametrize(("family", "group"), SAMPLE)
@pytest.mark.parametrize("attention", [None, "eager"])
@PADS_ROWS
def test_for_model_gives_the_loss_and_logits_of_sequences_alone(family, group, attention):
    model = tiny_model(family, group, attention)
    collator = Collator.for_model(model, sequence_ids=True)
    check_isolation(model, collator)
    assert largest_gap(model, collator) < 1e-4
    assert largest_gap(model, collator, align=4, pad=True, pad_values={"input_ids": 0}) < 1e-4
    assert attention or form_of(collator) == listed(family, group)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("family", "group", "settings", "message"),
    [
        ("qwen3_next", "Causal", {}, "sees the others"),
        ("mpt", "Causal", {}, "sees the others"),
        ("mistral", "Causal", {"flatten": False}, "differs by"),
        ("roberta", "Encoders", {"flatten": False, "causal": False}, "differs by"),
        ("mamba2", "Causal", {"seq_idx": True}, "fails"),
    ],
)
@PADS_ROWS
def test_a_wrong_collator_is_found_in_any_precision(family, group, settings, message, dtype):
    model = tiny_model(family, group).to(dtype)
    with pytest.raises(ap.ArrowpackError, match=message):
        check_isolation(model, Collator(mask_dtype=dtype, packed=True, **settings))
    chosen = Collator.for_model(model)
    assert form_of(chosen) == form_of(Collator.for_model(model.float()))


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt_oss"])
def test_a_right_collator_passes_in_bfloat16_with_peft(family):
    peft = need("peft")
    lora = peft.LoraConfig(
        target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    model = peft.get_peft_model(tiny_model(family).bfloat16(), lora)
    check_isolation(model, Collator(flatten=True))
    collator = Collator.for_model(model)
    assert form_of(collator) == "Positions"
    assert model(**collator(ap.pack({"input_ids": SEQUENCES}, 44))).loss.requires_grad


def test_a_leak_below_rounding_is_found():
    model = tiny_model("llama").bfloat16()
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, out: out + 1e-4 * out.roll(1, 1))
    with pytest.raises(ap.ArrowpackError, match="sees the others"):
        check_isolation(model, Collator(flatten=True))


@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
def test_a_window_longer_than_the_probe_is_honoured(family):
    model = tiny_model(family, sliding_window=100)
    with pytest.raises(ap.ArrowpackError, match="differs by"):
        check_isolation(model, Collator(flatten=False))
    check_isolation(model, Collator(flatten=False, seq_length=100))

    collator = Collator.for_model(model, mask=True)
    ids = torch.randint(5, 90, (1, 120), generator=torch.manual_seed(0))
    batch = collator(ap.pack({"input_ids": [ids[0].tolist(), [7, 8]]}, 128))
    assert collator.packed
    torch.testing.assert_close(model(**batch).logits[:, :120], model(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {}),
        ("mistral", {"sliding_window": 64}),
        ("rwkv", {"rescale_every": 2}),
        ("big_bird", {}),
    ],
)
@PADS_ROWS
def test_the_model_and_the_random_state_are_left_as_they_were(family, changes):
    model = tiny_model(family, **changes).train()
    next(model.children()).eval() if family == "gpt2" else None
    next(model.parameters()).grad = torch.ones_like(next(model.parameters()))

    def state():
        return (
            [
                (type(module), module.training, len(module._forward_hooks))
                for module in model.modules()
            ],
            [one.tolist() for one in model.state_dict().values()],
            [one.grad is None or one.grad.tolist() for one in model.parameters()],
            copy.deepcopy(model.config.to_dict()),
            (torch.get_rng_state().tolist(), random.getstate(), str(np.random.get_state())),  # noqa: NPY002
        )

    before = state()
    with torch.inference_mode():
        check_isolation(model, Collator.for_model(model))
    assert state() == before


def test_the_fallback_says_what_it_costs_and_what_would_help():
    with pytest.warns(ap.ArrowpackWarning, match="padded row.*longest.*call enable_packing"):
        assert form_of(Collator.for_model(tiny_model("qwen3_next"))) == PADDED
    with pytest.warns(ap.ArrowpackWarning, match="No collator gives"):
        Collator.for_model(tiny_model("cpmant"))


def test_any_function_can_be_checked():
    model, flattening = tiny_model("llama"), transformers.DataCollatorWithFlattening()
    with pytest.raises(ap.ArrowpackError, match="sees the others"):
        check_isolation(model, flattening)  # it takes each pack for one sequence
    check_isolation(model, lambda rows: Collator(flatten=True)(rows))


@PADS_ROWS
def test_the_hook_of_context_parallelism_is_found():
    from accelerate.big_modeling import _attach_context_parallel_hooks

    _attach_context_parallel_hooks(model := tiny_model("llama"))
    with pytest.raises(ap.ArrowpackError, match="sees the others"):
        check_isolation(model, Collator(flatten=True))
    assert largest_gap(model, Collator.for_model(model, sequence_ids=True)) < 1e-4


def test_what_cannot_be_checked_is_refused():
    config = tiny_model("llama").config
    for model, options, message in [
        (transformers.LlamaForSequenceClassification(config), {}, "no output per token"),
        ("gpt2", {}, "torch model"),
        (tiny_model("llama"), {"sequence_id": True}, "Did you mean 'sequence_ids'"),
    ]:
        with pytest.raises(ap.ArrowpackError, match=message):
            Collator.for_model(model, **options)
