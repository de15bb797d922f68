"""`enable_packing` computes fewer tokens, and gives the same values and gradients."""

import copy
from contextlib import nullcontext

import pytest

import arrowpack as ap
from tests.helpers import ONLY_OURS, need

torch, transformers = need("torch"), need("transformers")
from arrowpack.torch import (  # noqa: E402
    Collator,
    check_isolation,
    disable_packing,
    enable_packing,
    packing_report,
)
from tests.torch.families import (  # noqa: E402
    SEQ2SEQ,
    VISION,
    assert_same,
    largest_gap,
    listed,
    reloaded,
    tiny_model,
)
from tests.torch.padded import REAL, ROWS, counting, distinct, padded, results, with_labels  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
SIDES = pytest.mark.parametrize("side", ["right", "left"])
CAUSAL = ["llama", "gpt2", "opt", "mistral", "gemma2", "gpt_oss", "mixtral", "deepseek_v3"]
ENCODERS = ["bert", "roberta", "albert", "distilbert", "modernbert"]
FAMILIES = [(one, "Causal") for one in CAUSAL] + [(one, "Encoders") for one in ENCODERS]


def computed(model, batch, share_prefixes=True, **options):
    """The tokens that the packing model computes. Its results must be those of a plain copy."""
    expected = results(copy.deepcopy(model), batch, **options)
    with counting(enable_packing(model, share_prefixes=share_prefixes)) as counts:
        assert_same(results(model, batch, **options), expected)
    return counts[0]


@SIDES
@pytest.mark.parametrize("attention", [None, "eager"])
@pytest.mark.parametrize(("family", "group"), [*FAMILIES, ("llava", VISION), ("qwen2_vl", VISION)])
def test_a_padded_batch_gives_the_same_results(family, group, attention, side):
    model = tiny_model(family, group, attention)
    batch = with_labels(padded(model, side))
    options = {"output_hidden_states": True} | ({} if group == "Encoders" else {"use_cache": False})
    count = computed(model, batch, **options)
    if group == "Encoders":
        assert count == REAL
    else:  # GPT-2 gives the same tokens other positions after other padding
        assert count < REAL if (family, side) == ("gpt2", "left") else count == distinct(ROWS)
    assert listed(family, group)[1] == "Yes"


def test_prefixes_need_not_be_shared():
    model = tiny_model("llama")
    assert computed(model, with_labels(padded(model)), share_prefixes=False) == REAL


@pytest.mark.parametrize(("family", "group"), FAMILIES)
def test_packs_give_the_results_of_sequences_alone_with_no_mask(family, group):
    model = enable_packing(tiny_model(family, group))
    collator = Collator.for_model(model, sequence_ids=True)
    check_isolation(model, collator)
    assert (collator.packed, collator.flatten, collator.mask) == (True, True, False)
    assert largest_gap(model, collator) < 1e-4
    assert largest_gap(model, collator, align=4, pad=True, pad_values={"input_ids": 0}) < 1e-4
    has_router = hasattr(model.config, "output_router_logits")
    with pytest.warns(ap.ArrowpackWarning, match="router's loss") if has_router else nullcontext():
        fixed_width = Collator.for_model(model, sequence_ids=True, seq_length=50)
        assert largest_gap(model, fixed_width) < 1e-4


def test_the_sequences_of_packs_share_prefixes_and_attend_alone(monkeypatch):
    model = enable_packing(tiny_model("llama"))
    batch = Collator.for_model(model)(ap.pack({"input_ids": ROWS}, 64))
    sdpa, widths = torch.nn.functional.scaled_dot_product_attention, []

    def spy(query, key, *args, **kwargs):
        widths.append(key.shape[2])
        return sdpa(query, key, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    with counting(model) as counts:
        loss = model(**batch).loss
    assert (counts, max(widths)) == ([distinct(ROWS)], max(map(len, ROWS)))
    assert_same(loss, disable_packing(model)(**with_labels(padded(model))).loss)


@SIDES
@pytest.mark.parametrize("family", ["llama", "bert", "albert", "roberta"])
def test_a_classifier_gives_the_same_results(family, side):
    config = tiny_model(family, "Causal" if family == "llama" else "Encoders").config
    config.pad_token_id = config.pad_token_id or 0
    model = reloaded(transformers.AutoModelForSequenceClassification.from_config(config))
    batch = padded(model, side) | {"labels": torch.arange(len(ROWS)) % 2}
    if family == "bert":
        batch["token_type_ids"] = batch["input_ids"] % 2
    reads_padding = side == "left" and family != "llama"
    assert (computed(model, batch) > REAL) == reads_padding


@SIDES
def test_the_routers_loss_is_the_same(side):
    model = tiny_model("mixtral", router_aux_loss_coef=1.0).train()
    batch = with_labels(padded(model, side))
    assert computed(model, batch, output_router_logits=True) == distinct(ROWS)


@pytest.mark.parametrize("reentrant", [True, False])
def test_lora_with_gradient_checkpointing_and_two_calls_before_the_backward_pass(reentrant):
    peft, model = need("peft"), tiny_model("mistral", use_cache=False)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, lora).train()
    batches = [with_labels(padded(model, rows=rows)) for rows in (ROWS, ROWS[2:], [ROWS[1]])]

    def gradients():
        model.zero_grad()
        sum(model(**batch).loss for batch in batches).backward()
        return [one.grad.clone() for one in model.parameters() if one.requires_grad]

    expected = gradients()
    with counting(enable_packing(model)) as counts:
        assert_same(gradients(), expected)
    assert counts == [distinct(ROWS), distinct(ROWS[2:]), len(ROWS[1])]


def with_hole(batch):
    batch["attention_mask"][0, 3] = 0
    return {}


@pytest.mark.parametrize(
    "change",
    [
        with_hole,
        lambda batch: {"output_attentions": True},
        lambda batch: {"is_causal": False},
        lambda batch: {"position_ids": 2 * batch["attention_mask"].cumsum(1)},
        lambda batch: {"position_ids": batch["attention_mask"].cumsum(1) % 4},
        lambda batch: {"token_type_ids": batch["input_ids"] % 2},
    ],
)
def test_a_call_that_cannot_be_packed_takes_the_ordinary_path(change):
    model = tiny_model("gpt2", attention="eager")
    batch = with_labels(padded(model))
    assert computed(model, batch, **change(batch)) == batch["input_ids"].numel()


def test_embeddings_take_the_ordinary_path():
    model = enable_packing(tiny_model("llava", VISION))
    batch = padded(model)
    embeddings = model.get_input_embeddings()(batch.pop("input_ids"))
    found = model(inputs_embeds=embeddings, **batch).logits
    assert torch.equal(found, disable_packing(model)(inputs_embeds=embeddings, **batch).logits)


def test_adapters_that_differ_by_row_take_the_ordinary_path():
    peft, model = need("peft"), enable_packing(tiny_model("llama"))
    lora = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    model, batch = peft.get_peft_model(model, lora).eval(), padded(model)
    names = ["default", "__base__"] * (len(ROWS) // 2)
    found = model(**batch, adapter_names=names).logits
    assert torch.equal(found, disable_packing(model)(**batch, adapter_names=names).logits)


@SIDES
@pytest.mark.parametrize("extra", [0, 4])
def test_rotary_frequencies_that_depend_on_the_width_stay_the_same(side, extra):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = tiny_model("llama", rope_parameters=rope, max_position_embeddings=20, use_cache=False)
    batch = {
        name: torch.nn.functional.pad(one, (extra, 0) if side == "left" else (0, extra))
        for name, one in padded(model, side).items()
    }
    assert (computed(model, batch) > REAL) == (side == "right" and extra > 0)


@pytest.mark.parametrize(
    ("family", "group"),
    [
        *[(one, "Causal") for one in ("bloom", "mpt", "rwkv")],
        ("deberta-v2", "Encoders"),
        ("t5", SEQ2SEQ),
    ],
)
@pytest.mark.filterwarnings(*ONLY_OURS)
def test_a_model_that_it_is_not_right_for_is_left_as_it_was(family, group):
    model = tiny_model(family, group)
    with pytest.warns(ap.ArrowpackWarning, match="enable_packing leaves .* as it was, because"):
        assert enable_packing(model) is model
    assert not any(module._forward_pre_hooks for module in model.modules())
    batch = with_labels(padded(model))
    assert torch.equal(model(**batch).logits, tiny_model(family, group)(**batch).logits)
    [reason] = packing_report(model).skipped
    assert reason.startswith("The proof failed")
    assert listed(family, group)[1] == "No"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_proof_is_on_this_model_and_not_on_its_family(dtype):
    model = enable_packing(tiny_model("llama").to(dtype))
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, out: out + 1e-4 * out.roll(1, 1))
    with pytest.warns(ap.ArrowpackWarning, match="as it was"):
        enable_packing(model)


def test_packs_that_need_it_are_refused_without_it():
    model = enable_packing(tiny_model("distilbert", "Encoders", "eager"))
    collator, packs = Collator.for_model(model), ap.pack({"input_ids": ROWS}, 64)
    with pytest.raises(ap.ArrowpackError, match=r"can't be kept apart.*output_attentions=True"):
        model(**collator(packs), output_attentions=True)
    disable_packing(model)
    with pytest.raises(ap.ArrowpackError, match=r"can't be kept apart.*enable_packing"):
        model(**collator(packs))


def test_a_costly_batch_gives_one_warning_unless_the_model_packs():
    model, packs = tiny_model("llama"), ap.pack({"input_ids": [[5] * 50] * 12}, 300)
    collator, other = Collator.for_model(model), enable_packing(copy.deepcopy(model))
    model(**collator(ap.pack({"input_ids": [[5] * 150] * 2}, 300)))
    with pytest.warns(ap.ArrowpackWarning, match=r"costs 6 times.*enable_packing\(model\)"):
        model(**collator(packs))
    model(**collator(packs))
    other(**collator(packs))


def test_what_is_no_transformers_model_is_refused():
    for model in ("gpt2", torch.nn.Linear(2, 2)):
        with pytest.raises(ap.ArrowpackError, match="Expected a transformers model"):
            enable_packing(model)
