"""A proof stays true when the model is later placed, cast, wrapped or given another back end."""

import copy
import pickle

import pytest

import arrowpack as ap
from tests.helpers import ONLY_OURS, PADS_ROWS, need

torch, transformers = need("torch"), need("transformers")
from arrowpack.torch import Collator, check_isolation, enable_packing, packing_report  # noqa: E402
from arrowpack.torch.proof.twin import twin_of  # noqa: E402
from tests.torch.families import (  # noqa: E402
    SEQ2SEQ,
    SEQUENCES,
    VISION,
    assert_same,
    form_of,
    largest_gap,
    listed,
    tiny_model,
)
from tests.torch.padded import ROWS, counting, distinct, is_packing, padded, results, with_labels  # noqa: E402
from tests.torch.stand_ins import use_flash  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
PACKS = ap.pack({"input_ids": SEQUENCES}, 44, "sequential")


def zeroed(model, part=""):
    for name, weight in model.named_parameters():
        weight.data *= part not in name
    return model


def assert_packed_if_enabled(model, line):
    if line is enable_packing:
        assert sum(packing_report(model).kernels.values()) == 1  # the others are single sequences


def test_the_probe_compiles_nothing_and_leaves_no_hook():
    model, graphs = tiny_model("mixtral"), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)

    guard = {"forward", "arrowpack_patch", "_replicate_for_data_parallel"}

    def state():
        return [
            ({*vars(module)} - guard, [*map(id, module.parameters())], len(module._forward_hooks))
            for module in model.modules()
        ]

    before = state()
    check_isolation(compiled, Collator.for_model(compiled))
    assert (state(), graphs) == (before, [])


@PADS_ROWS
@pytest.mark.parametrize(
    ("family", "group"),
    [
        *[
            (name, "Causal")
            for name in ("llama", "bloom", "mpt", "gemma3_text", "qwen3_next", "opt")
        ],
        ("roberta", "Encoders"),
        ("t5", SEQ2SEQ),
        ("qwen2_vl", VISION),
    ],
)
@pytest.mark.parametrize("lose", [zeroed, lambda model: model.to("meta")])
def test_a_model_without_weights_gets_the_form_that_its_weights_will_need(family, group, lose):
    model = tiny_model(family, group, vocab_size=5000)
    empty = lose(copy.deepcopy(model))
    with pytest.raises(ap.ArrowpackError, match="nothing can be proved"):
        check_isolation(empty, Collator(flatten=True))
    collator = Collator.for_model(empty, sequence_ids=True)
    assert form_of(collator) == listed(family, group)[0]
    assert largest_gap(model, collator) < 1e-4


def test_a_model_that_ignores_earlier_tokens_proves_nothing():
    with pytest.raises(ap.ArrowpackError, match="nothing can be proved"):
        check_isolation(zeroed(tiny_model("llama"), "o_proj"), transformers.default_data_collator)


def test_enable_packing_comes_before_the_weights():
    plain = tiny_model("mistral")
    model = enable_packing(zeroed(copy.deepcopy(plain)))
    collator = Collator.for_model(model, sequence_ids=True)
    model.load_state_dict(plain.state_dict())
    batch = with_labels(padded(model, "left"))
    with counting(model) as counts:
        assert_same(results(model, batch, use_cache=False), results(plain, batch, use_cache=False))
    assert counts == [distinct(ROWS)]
    assert largest_gap(model, collator) < 1e-4
    with pytest.warns(ap.ArrowpackWarning, match="as it was"):
        assert not is_packing(enable_packing(zeroed(tiny_model("bloom"))))


def test_the_twin_of_a_large_model_is_small_and_has_each_kind_of_layer():
    with torch.device("meta"):
        model = transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(hidden_size=512))
    random = torch.get_rng_state()
    twin = twin_of(model)
    assert [layer.self_attn.is_sliding for layer in twin.model.layers] == [True] * 5 + [False]
    assert twin.num_parameters() < model.num_parameters() / 20
    assert torch.equal(torch.get_rng_state(), random)


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
@pytest.mark.parametrize("line", [lambda model: model, enable_packing])
def test_a_collator_from_sdpa_is_right_under_flash_attention(monkeypatch, family, line):
    collator = Collator.for_model(model := line(tiny_model(family)), sequence_ids=True)
    assert largest_gap(use_flash(model.half(), monkeypatch), collator) < 0.02
    assert_packed_if_enabled(model, line)


@pytest.mark.parametrize("options", [{}, {"seq_length": 48}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])  # the kernel refuses float32
@pytest.mark.parametrize("line", [lambda model: model, enable_packing])
def test_under_flash_attention_packs_stay_packed(monkeypatch, line, dtype, options):
    model = line(use_flash(tiny_model("mistral").to(dtype), monkeypatch))
    collator = Collator.for_model(model, sequence_ids=True, **options)
    assert collator(PACKS)["input_ids"].shape == ((2, 48) if options else (1, 74))
    assert model.config._attn_implementation == "flash_attention_2"
    assert largest_gap(model.half(), collator) < 0.02
    assert_packed_if_enabled(model, line)
    model.config._attn_implementation = "sdpa"
    assert largest_gap(model.float(), collator) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_rows_without_boundaries_fail_the_check_under_flash_attention(monkeypatch, dtype):
    model = use_flash(tiny_model("llama").to(dtype), monkeypatch)
    with pytest.raises(ap.ArrowpackError, match="sees the others"):
        check_isolation(model, Collator(flatten=False, mask=False))


@pytest.mark.parametrize(
    ("family", "options", "backend"),
    [
        ("llama", {"mask": True}, "flash_attention_2"),
        ("stablelm", {}, "flash_attention_2"),  # its layers don't pass the boundaries on
        ("llama", {}, "paged|sdpa"),
    ],
)
def test_a_back_end_that_is_not_proved_is_refused(family, options, backend):
    collator = Collator.for_model(model := tiny_model(family), **options)
    model.config._attn_implementation = "eager"
    model(**collator(PACKS))
    model.config._attn_implementation = backend
    with pytest.raises(ap.ArrowpackError, match="can't be kept apart with attn_implementation"):
        model(**collator(PACKS))


def test_a_replaced_attention_function_is_refused(monkeypatch):
    collator = Collator.for_model(model := tiny_model("llama"))
    functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    monkeypatch.setattr(functions, "_local_mapping", {model.config._attn_implementation: zeroed})
    with pytest.raises(ap.ArrowpackError, match=r"sdpa from tests\.torch"):
        model(**collator(PACKS))


def test_a_mask_follows_the_models_precision():
    model = tiny_model("llama").bfloat16()
    collator = Collator.for_model(model, mask=True, sequence_ids=True)
    assert largest_gap(model.half(), collator) < 0.02


@pytest.mark.parametrize("line", [lambda model: model, enable_packing])
@pytest.mark.parametrize("uses_flash", [False, True])
def test_a_slice_of_a_batch_is_right_although_its_boundaries_are_cut(monkeypatch, line, uses_flash):
    """`DataParallel` and `dispatch_batches` slice each tensor by its first axis."""
    model = line(tiny_model("llama"))
    batch = Collator.for_model(model, seq_length=48, flash_attention=True)(PACKS)
    expected = model(**batch).logits[1:]
    if uses_flash:
        use_flash(model.half(), monkeypatch)
    sliced = {
        name: value[1:2] if torch.is_tensor(value) else value for name, value in batch.items()
    }
    torch.testing.assert_close(model(**sliced).logits.float(), expected, atol=0.02, rtol=0)
    if line is enable_packing:  # the whole batch is packed, and the slice passes the guard
        assert (packing_report(model).calls, sum(packing_report(model).skipped.values())) == (2, 1)


@pytest.mark.filterwarnings(*ONLY_OURS)
@pytest.mark.parametrize("name", ["PrefixTuningConfig", "PromptTuningConfig"])
def test_prompt_learning_is_refused_on_packed_rows(name):
    peft, model = need("peft"), tiny_model("llama")
    collator, unpacked = Collator.for_model(model), Collator.for_model(model, packed=False)
    config = getattr(peft, name)(task_type="CAUSAL_LM", num_virtual_tokens=3)
    wrapper = peft.get_peft_model(model, config)
    with pytest.raises(ap.ArrowpackError, match=f"{name}.*packed=False"):
        wrapper(**(lambda rows: collator(rows))(PACKS))
    batch = with_labels(padded(model, rows=SEQUENCES))
    assert_same(wrapper.eval()(**unpacked(PACKS)).loss, wrapper(**batch).loss)


@pytest.mark.parametrize("padding", [{}, {"pad": True, "pad_values": {"input_ids": 0}}])
def test_the_routers_loss_is_that_of_the_real_tokens(padding):
    model = tiny_model("mixtral", output_router_logits=True)
    packs = ap.pack({"input_ids": SEQUENCES}, 44, "sequential", **padding)
    expected = model(**padded(model, rows=SEQUENCES)).aux_loss
    assert_same(model(**Collator.for_model(model)(packs)).aux_loss, expected)
    with pytest.warns(ap.ArrowpackWarning, match=r"counts the padding.*neither seq_length"):
        Collator.for_model(model, seq_length=48)(packs)


def test_a_batch_with_no_target_is_told():
    collator = Collator.for_model(tiny_model("llama"))
    with pytest.warns(ap.ArrowpackWarning, match="no token to train on"):
        collator(ap.pack({"input_ids": [[5, 6]], "completion_mask": [[1, 0]]}, 4))


def test_a_collator_pickles_without_its_model():
    collator = Collator.for_model(model := tiny_model("llama"), sequence_ids=True)
    assert len(data := pickle.dumps(collator)) < 5000
    assert largest_gap(model, pickle.loads(data)) < 1e-4
