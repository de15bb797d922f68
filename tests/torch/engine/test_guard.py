"""The forward is the guard: a packed batch is kept apart or refused, whatever wraps it."""

import copy
import gc
import weakref

import pytest

import arrowpack as ap
from tests.helpers import need

torch, transformers = need("torch"), need("transformers")
from arrowpack.torch import Collator, disable_packing, enable_packing, packing_report  # noqa: E402
from tests.torch.families import SEQUENCES, alone, assert_same, largest_gap, tiny_model  # noqa: E402
from tests.torch.padded import ROWS, distinct, is_packing, padded, results, with_labels  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
PACKS = ap.pack({"input_ids": SEQUENCES}, 44, "sequential")


def guarded(model):
    Collator.for_model(model)
    return model


@pytest.mark.parametrize("prepare", [enable_packing, guarded])
def test_packs_with_the_tokenizers_mask_are_refused(prepare):
    model = prepare(tiny_model("llama"))
    columns = {"input_ids": SEQUENCES[:3], "attention_mask": [[1] * len(s) for s in SEQUENCES[:3]]}
    row = {name: values[0] for name, values in ap.pack(columns, 64, "sequential").items()}
    del row["seq_lengths"]
    with pytest.raises(ap.ArrowpackError, match="also an attention_mask"):
        model(**transformers.default_data_collator([row]))


@pytest.mark.parametrize("family", ["mpt", "bloom", "rwkv"])
def test_a_form_that_the_model_cannot_keep_apart_is_refused(family):
    model = tiny_model(family)
    with pytest.warns(ap.ArrowpackWarning, match="as it was"):
        enable_packing(model)
    with pytest.raises(ap.ArrowpackError, match="can't be kept apart"):
        model(**Collator(flatten=True)(PACKS))


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_nothing_depends_on_the_garbage_collector():
    peft, model = need("peft"), tiny_model("llama")
    collator = Collator.for_model(model)
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    wrapper = peft.get_peft_model(model, config)
    gc.freeze()
    try:
        with pytest.raises(ap.ArrowpackError, match="PromptTuning"):
            wrapper(**collator(PACKS))
    finally:
        gc.unfreeze()


def test_a_cache_that_the_config_asks_for_does_not_join_packs():
    model = guarded(tiny_model("llama", use_cache=True))
    batch = transformers.DataCollatorWithFlattening()([{"input_ids": ids} for ids in SEQUENCES])
    assert_same(model(**batch).loss, alone(model)[1])
    with pytest.raises(ap.ArrowpackError, match="use_cache=False"):
        model(**batch, use_cache=True)


@pytest.mark.parametrize("is_first", [True, False])
def test_the_line_and_the_collator_come_in_either_order_with_one_proof(monkeypatch, is_first):
    from arrowpack.torch.engine import state

    proofs, prove = [], state.prove_packing
    monkeypatch.setattr(state, "prove_packing", lambda model: proofs.append(1) or prove(model))
    model = tiny_model("modernbert", "Encoders")
    collator = Collator.for_model(enable_packing(model) if is_first else model, sequence_ids=True)
    assert largest_gap(enable_packing(model), collator) < 1e-4
    assert packing_report(model).kernels
    assert len(proofs) == 1


def test_removing_accelerates_hooks_keeps_packs_apart():
    from accelerate import hooks

    model = tiny_model("modernbert", "Encoders")
    for module in model.modules():
        hooks.add_hook_to_module(module, hooks.AlignDevicesHook("cpu"))
    collator = Collator.for_model(enable_packing(model), sequence_ids=True)
    assert largest_gap(model, collator) < 1e-4
    hooks.remove_hook_from_submodules(model)
    assert largest_gap(model, collator) < 1e-4


def test_a_model_that_drops_its_mask_only_in_training_is_found(monkeypatch):
    model = tiny_model("mpt")
    kind = type(model.transformer)
    forward = kind.forward

    def careless(self, input_ids=None, attention_mask=None, **more):
        return forward(
            self, input_ids, attention_mask=None if self.training else attention_mask, **more
        )

    assert Collator.for_model(copy.deepcopy(model)).packed
    monkeypatch.setattr(kind, "forward", careless)
    with pytest.warns(ap.ArrowpackWarning, match="No packed form"):
        assert not Collator.for_model(model).packed


def test_a_layer_that_mixes_tokens_only_in_training_is_named():
    model = tiny_model("llama")
    layer = model.model.layers[2].mlp
    layer.register_forward_hook(lambda own, _, out: out + own.training * out.mean(1, keepdim=True))
    with pytest.warns(ap.ArrowpackWarning, match=r"in training mode, .*layers\.2\.mlp"):
        enable_packing(model)


def test_layers_that_cannot_run_yet_are_proved_at_the_first_call():
    model, device = tiny_model("llama"), ["cpu"]
    batch = with_labels(padded(model))
    expected = results(model, batch)

    def needs_a_gpu(*_):
        if device != ["gpu"]:
            raise RuntimeError("Triton found no GPU")

    model.model.norm.register_forward_pre_hook(needs_a_gpu)
    collator = Collator.for_model(enable_packing(model), sequence_ids=True)
    device[0] = "gpu"
    assert_same(results(model, batch), expected)
    assert packing_report(model).computed == distinct(ROWS)
    assert largest_gap(model, collator) < 1e-4


def test_a_model_that_never_runs_on_tokens_alone_takes_the_ordinary_path():
    model = tiny_model("llama")
    model.model.register_forward_pre_hook(lambda _, __, given: given["task"], with_kwargs=True)
    enable_packing(model)
    with pytest.warns(ap.ArrowpackWarning, match="as it was.*'task'"):
        assert model(**with_labels(padded(model)), task=None).loss.isfinite()


def test_a_collator_that_was_made_too_early_is_checked_at_the_first_call():
    model = tiny_model("roberta", "Encoders")
    with model.roberta.encoder.register_forward_pre_hook(lambda *_: 1 / 0):
        collator = Collator.for_model(enable_packing(model))
    for _ in range(2):
        with pytest.raises(ap.ArrowpackError, match="before the model could run"):
            model(**collator(PACKS))


@pytest.mark.parametrize(
    ("family", "group", "changes"),
    [
        ("gemma3_text", "Causal", {"use_bidirectional_attention": True}),
        ("bert", "Encoders", {"return_dict": False}),
    ],
)
def test_unusual_configs_pack(family, group, changes):
    model = tiny_model(family, group, **changes).base_model
    batch = padded(model)
    is_real, expected = batch["attention_mask"] == 1, model(**batch)
    found = enable_packing(model)(**batch)
    assert is_packing(model)
    assert not packing_report(model).skipped
    assert type(found) is type(expected)
    assert_same(found[0][is_real], expected[0][is_real])


@pytest.mark.parametrize("prepare", [enable_packing, guarded, disable_packing])
def test_deleting_a_model_frees_its_weights_at_once(prepare):
    gc.collect()
    gc.disable()
    try:
        model = prepare(tiny_model("llama"))
        model(**padded(model))
        weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()
