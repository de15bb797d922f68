"""Tree packs give the results of their separate sequences, in a packed call or under a mask."""

import copy
import pickle

import numpy as np
import pytest

from arrowpack.errors import ArrowpackError
from tests.helpers import need

torch, transformers = need("torch"), need("transformers")
from arrowpack.torch import Collator, disable_packing, enable_packing, packing_report  # noqa: E402
from arrowpack.torch.engine import kernels  # noqa: E402
from arrowpack.torch.engine.kernels.base import Layer  # noqa: E402
from arrowpack.torch.engine.layout import Layout, separate_places  # noqa: E402
from arrowpack.torch.engine.sequences import tree_sequences  # noqa: E402
from tests.torch import stand_ins  # noqa: E402
from tests.torch.families import VISION, assert_same, gradients, tiny_model, with_lora  # noqa: E402
from tests.torch.padded import counting  # noqa: E402
from tests.torch.trees import PACKS, ROWS, assert_right_on_trees, random_rows, separately, tree_pack  # noqa: E402

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:No packed form is right"),
]
STORED = sum(len(pack["tree_input_ids"]) for pack in PACKS)


def llama(**options):
    return tiny_model("llama", num_hidden_layers=2, num_key_value_heads=2, **options)


def enabled(plain, **options):
    return enable_packing(copy.deepcopy(plain), **options)


@pytest.mark.parametrize("prepare", [enabled, copy.deepcopy])
def test_random_trees(prepare):
    layer_types = ["sliding_attention", "full_attention"]
    plain = tiny_model("gemma3_text", num_hidden_layers=2, layer_types=layer_types)
    model = prepare(plain)
    collator = Collator.for_model(model, sequence_ids=True)
    for seed in range(12):
        assert_right_on_trees(model, plain, random_rows(seed), collator)


MASKED = ["mistral", "gemma2", "gpt2", "gpt_oss", "qwen3_moe", "deepseek_v3"]
UNMASKED = ["qwen3_5_text", "lfm2", "granitemoehybrid", "mamba2", "llama4_text", "gpt_neo"]


@pytest.mark.parametrize("family", [*MASKED, *UNMASKED])
def test_a_packed_call_computes_only_stored_tokens(family):
    plain = tiny_model(family)
    model = enabled(plain)
    assert_right_on_trees(model, plain)
    report = packing_report(model)
    assert (report.calls, report.skipped) == (1, {})
    assert report.computed <= report.tokens == STORED
    assert "Tree packs had already left out their shared prefixes" in str(report)


@pytest.mark.parametrize("family", MASKED)
def test_without_enable_packing_the_model_gets_a_mask(family):
    plain = tiny_model(family)
    assert_right_on_trees(copy.deepcopy(plain), plain)


@pytest.mark.parametrize("family", UNMASKED)
def test_a_model_that_is_wrong_under_the_mask_raises_until_it_is_enabled(family):
    plain = tiny_model(family)
    model = copy.deepcopy(plain)
    collator = Collator.for_model(model, sequence_ids=True)
    with pytest.raises(ArrowpackError, match=r"under a mask: .* Call enable_packing\(model\)"):
        assert_right_on_trees(model, plain, collator=collator)
    assert_right_on_trees(enable_packing(model), plain, collator=collator)


@pytest.mark.parametrize("prepare", [enabled, copy.deepcopy])
def test_text_in_a_vision_model(prepare):
    plain = tiny_model("qwen2_5_vl", VISION)
    assert_right_on_trees(prepare(plain), plain)


def test_the_packs_of_a_batch_share_their_prefixes_unless_that_is_off():
    plain = llama()
    for shares in (True, False):
        model = enabled(plain, share_prefixes=shares)
        assert_right_on_trees(model, plain, ROWS * 2, packs=PACKS * 2)
        computed = packing_report(model).computed
        assert computed <= STORED if shares else computed == 2 * STORED


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_5_text"])
def test_with_checkpoints_and_lora(family, reentrant):
    plain = with_lora(tiny_model(family)).train()
    model = enabled(plain)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    assert_right_on_trees(model, plain)


@pytest.mark.parametrize(
    ("attention", "prepare"), [("sdpa", enabled), ("eager", enabled), ("sdpa", copy.deepcopy)]
)
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch's own, at a break in the graph
def test_a_compiled_model(attention, prepare):
    torch.compiler.reset()
    plain = llama(attention=attention)
    model = prepare(plain)
    collator = Collator.for_model(model, sequence_ids=True)
    model.compile(backend="aot_eager")
    for seed in (0, 1):
        assert_right_on_trees(model, plain, random_rows(seed), collator)


@pytest.mark.parametrize("kernel", ["varlen", "flash", "flex"])
def test_the_kernels_of_a_gpu(kernel, monkeypatch):
    plain = tiny_model("mistral", num_hidden_layers=2)
    model = copy.deepcopy(plain).bfloat16()
    if kernel == "varlen":
        stand_ins.use_varlen(monkeypatch)
    elif kernel == "flash":
        stand_ins.use_flash(model, monkeypatch)
    else:
        stand_ins.use_flex(monkeypatch)
        model.config._attn_implementation = "flex_attention"
    batch = Collator.for_model(enable_packing(model))(PACKS)
    found = gradients(model, model(**batch).loss)
    assert "attention in buckets" not in packing_report(model).kernels
    assert_near(found, gradients(plain, separately(plain, ROWS)[2]), 0.05)


def assert_near(found, expected, tolerance):
    for name, gradient in expected.items():
        assert (found[name].float() - gradient).norm() < tolerance * gradient.norm(), name


def fan(count, prefix=40):
    """Rows that differ only in their last two tokens."""
    start = list(range(5, 5 + prefix))
    mask = [0] * (prefix + 1) + [1]
    return [{"input_ids": [*start, 60 + n % 30, 7], "completion_mask": mask} for n in range(count)]


def test_a_hybrid_in_bfloat16():
    plain = tiny_model("lfm2").bfloat16().float()
    model = enabled(plain).bfloat16()
    found = gradients(model, model(**Collator.for_model(model)(PACKS)).loss)
    assert_near(found, gradients(plain, separately(plain, ROWS)[2]), 0.1)


def test_the_gradients_of_a_shared_token_are_summed_in_float32():
    """In bfloat16, a sum stops growing after 256 equal terms. Here each path is one bucket."""
    prefix, paths = 1023, 600
    runs = tree_sequences(np.r_[:prefix, [prefix] * paths][None])
    layout = Layout((1, prefix + paths), runs, separate_places(prefix + paths, runs))
    zeros = torch.zeros(layout.size, 1, 8, dtype=torch.bfloat16)
    values = zeros.clone().requires_grad_()
    layer = Layer(None, "", "sdpa", causal=True, reach=None, options={})
    kernels.attention(layer, layout, zeros, zeros, values)[prefix:].sum().backward()
    assert values.grad[0, 0, 0].item() == pytest.approx(paths / (prefix + 1), rel=0.02)


@pytest.mark.parametrize(
    ("family", "attention"), [("llama", "sdpa"), ("llama", "eager"), ("lfm2", "sdpa")]
)
def test_the_backward_pass_keeps_nothing_for_each_path(family, attention):
    model = enable_packing(tiny_model(family, attention=attention), share_prefixes=False)
    collator = Collator.for_model(model)
    tree = tree_pack(fan(30))
    ids = tree["tree_input_ids"]

    def kept_bytes(batch):
        model(**batch)  # the proof
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(**batch)
        return sum(storage.nbytes() for storage in storages.values())

    ordinary = collator([{"input_ids": ids, "seq_lengths": [len(ids) // 2] * 2}])
    assert kept_bytes(collator([tree])) < 1.05 * kept_bytes(ordinary)


def test_in_inference_mode():
    plain = tiny_model("lfm2")
    model = enabled(plain)
    collator = Collator.for_model(model)
    with torch.inference_mode():
        assert_same(model(**collator(PACKS)).loss, separately(plain, ROWS)[2])


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_the_backward_pass_has_the_dropout_of_the_forward_pass(family):
    """Then the gradient is the slope of the loss under one seed."""
    dropout = {"attention_dropout": 0.3} if family == "llama" else {}
    model = enable_packing(with_lora(tiny_model(family, **dropout), lora_dropout=0.3)).train()
    batch = Collator.for_model(model)(PACKS)

    def loss():
        torch.manual_seed(0)
        return model(**batch).loss

    name, gradient = next(iter(gradients(model, loss()).items()))
    step = 0.01 * gradient / gradient.norm()
    model.get_parameter(name).data += step
    above = loss().item()
    model.get_parameter(name).data -= 2 * step
    assert (above - loss().item()) / 0.02 == pytest.approx(gradient.norm().item(), rel=0.02)


def test_a_second_backward_pass_gives_the_same_gradients():
    model = enable_packing(tiny_model("lfm2"))
    loss = model(**Collator.for_model(model)(PACKS)).loss
    weights = list(model.parameters())
    first = torch.autograd.grad(loss, weights, retain_graph=True)
    assert_same(torch.autograd.grad(loss, weights), first)


class TestCallsThatAreNotPacked:
    def test_after_disable_packing(self):
        plain = llama()
        model = enabled(plain)
        collator = Collator.for_model(model, sequence_ids=True)
        assert_right_on_trees(disable_packing(model), plain, collator=collator)

    def test_a_call_that_cant_be_packed_gets_the_mask(self):
        plain = llama(attention="eager")
        model = enabled(plain)
        assert_right_on_trees(model, plain, output_attentions=True)
        assert list(packing_report(model).skipped) == ["The call has output_attentions=True."]

    def test_a_hybrid_raises_with_the_reason(self):
        model = enable_packing(tiny_model("lfm2", attention="eager"))
        batch = Collator.for_model(model)(PACKS)
        with pytest.raises(ArrowpackError, match=r"can't be packed either.*output_attentions"):
            model(**batch, output_attentions=True)

    def test_a_new_hook_that_edits_values(self):
        plain = llama()
        model = enabled(plain)
        collator = Collator.for_model(model, sequence_ids=True)
        for changed in (plain, model):
            changed.model.layers[0].mlp.register_forward_hook(lambda _, __, output: 2 * output)
        assert_right_on_trees(model, plain, collator=collator)
        assert packing_report(model).skipped

    def test_a_new_layer_that_mixes_tokens(self):
        class Shifting(torch.nn.Module):
            def forward(self, hidden):
                return hidden + torch.nn.functional.pad(hidden[:, :-1], (0, 0, 1, 0))

        plain = llama()
        model = copy.deepcopy(plain)
        collator = Collator.for_model(model, sequence_ids=True)
        assert_right_on_trees(model, plain, collator=collator)
        model.model.norm = Shifting()
        with pytest.raises(ArrowpackError, match="sees tokens that are not in its prefix"):
            assert_right_on_trees(model, plain, collator=collator)

    def test_flash_attention_takes_no_mask(self, monkeypatch):
        model = stand_ins.use_flash(llama(dtype=torch.bfloat16), monkeypatch)
        batch = Collator.for_model(model)(PACKS)
        with pytest.raises(ArrowpackError, match=r"takes no mask\. Call enable_packing"):
            model(**batch)


class TestBatchesThatLoseTheirTree:
    @pytest.fixture(scope="class")
    def model(self):
        return enable_packing(llama())

    @pytest.fixture
    def batch(self, model):
        return Collator.for_model(model)(PACKS)

    def test_a_model_without_a_guard_raises(self, batch):
        moved = pickle.loads(pickle.dumps(copy.deepcopy(batch)))
        for ids in (batch["input_ids"], moved["input_ids"].to("cpu").clone().int()[:, :-1]):
            with pytest.raises(ArrowpackError, match="such as a reference model"):
                llama()(ids)

    def test_either_mark_is_enough(self, model, batch):
        expected = separately(llama(), ROWS)[2]
        plain_ids = torch.from_numpy(batch["input_ids"].numpy())
        assert_same(model(**batch | {"input_ids": plain_ids}).loss, expected)
        del batch["is_tree"]
        assert_same(model(**batch).loss, expected)

    def test_the_smallest_tree_is_packed(self, model):
        rows = [{"input_ids": [5, 6, last], "completion_mask": [0, 0, 1]} for last in (7, 8)]
        with counting(model) as counts:
            assert_right_on_trees(model, llama(), rows)
        assert counts[-1] <= 5

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda _: {"position_ids": None}, "no position_ids"),
            (lambda batch: {"position_ids": 2 * batch["position_ids"]}, "skip a position"),
            (lambda batch: {"position_ids": batch["position_ids"][:, 1:]}, "aren't shaped like"),
            (lambda batch: {"attention_mask": batch["position_ids"] >= 0}, "an attention_mask"),
            (lambda _: {"input_ids": None, "inputs_embeds": torch.ones(1, 1, 64)}, "no input_ids"),
            (lambda _: {"use_cache": True}, "a cache"),
            (lambda _: {"is_causal": False}, "is_causal=False"),
            (lambda _: {"output_router_logits": True}, "router's loss"),
        ],
    )
    def test_a_changed_batch_raises(self, model, batch, change, message):
        with pytest.raises(ArrowpackError, match=message):
            model(**batch | change(batch))

    def test_embeddings_cant_be_made_outside_the_model(self, model, batch):
        with pytest.raises(ArrowpackError, match="pass the whole batch"):
            model.get_input_embeddings()(batch["input_ids"])
