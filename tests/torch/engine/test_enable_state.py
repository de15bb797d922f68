"""What `enable_packing` must leave as it was: generation, copies, files, other models."""

import copy
import inspect
import pickle
import pickletools
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers import ROOT, need, python

torch, transformers = need("torch"), need("transformers")
from arrowpack.torch import Collator, disable_packing, enable_packing, packing_report  # noqa: E402
from tests.torch.families import assert_same, tiny_model  # noqa: E402
from tests.torch.padded import REAL, ROWS, counting, distinct, padded, results, with_labels  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


def count(model):
    with counting(model) as counts:
        model(**padded(model))
    return counts[0]


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"num_beams": 2}])
def test_generate_gives_the_same_tokens(options):
    model = tiny_model("mistral")
    options = padded(model, "left") | options | {"max_new_tokens": 4, "pad_token_id": 0}
    expected = model.generate(**options)
    assert torch.equal(enable_packing(model).generate(**options), expected)


def test_positional_arguments_and_tuples_work():
    model = tiny_model("bert", "Encoders").base_model
    ids, mask = padded(model).values()
    expected, signature = model(ids, mask, return_dict=False), inspect.signature(model.forward)
    with counting(enable_packing(model)) as counts:
        found = model.forward(ids, mask, return_dict=False)
    assert (counts, type(found), inspect.signature(model.forward)) == ([REAL], tuple, signature)
    assert_same(found[0][mask == 1], expected[0][mask == 1])


def test_a_subclass_that_passes_its_arguments_on_works():
    class Own(transformers.LlamaForCausalLM):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    model = enable_packing(Own(tiny_model("llama").config))
    model(*padded(model).values())
    assert packing_report(model).computed == distinct(ROWS)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_packs_with_its_own_weights(duplicate):
    model = tiny_model("llama")
    batch = with_labels(padded(model))
    expected, twin = results(copy.deepcopy(model), batch), duplicate(enable_packing(model))
    torch.nn.init.zeros_(disable_packing(model).model.norm.weight)
    assert_same(results(twin, batch), expected)
    assert count(twin) == distinct(ROWS)
    assert count(disable_packing(twin)) > REAL
    assert not any(one._forward_pre_hooks for one in twin.modules())


def test_a_pickled_model_packs_in_a_new_process(tmp_path):
    torch.save(enable_packing(tiny_model("llama")), tmp_path / "model.pt")
    code = (
        "import sys, torch; model = torch.load(sys.argv[1], weights_only=False);"
        "output = model(torch.full((1, 99), 5), torch.arange(99)[None] < 2);"
        "from arrowpack.torch import packing_report; print(packing_report(model).computed)"
    )
    assert python("-c", code, tmp_path / "model.pt", cwd=ROOT).stdout == "2\n"


def test_a_pickle_refers_to_one_name_of_ours():
    model = enable_packing(tiny_model("llama"))
    Collator.for_model(model)
    model(**padded(model))
    steps = pickletools.genops(pickle.dumps(model, protocol=2))
    names = {name for step, name, _ in steps if step.name == "GLOBAL" and "arrowpack" in name}
    assert names == {"arrowpack.torch.pickles restore"}


@pytest.mark.parametrize("name", ["0.3/model.pt", "0.4/model.pt", "0.4/hybrid.pt"])
def test_a_model_that_a_release_pickled_loads_and_packs(name):
    code = """
import sys, torch
model = torch.load(sys.argv[1], weights_only=False)
from tests.torch.engine.test_enable_state import *
from arrowpack.torch.engine import costs
costs.is_worth_packing = lambda *_: True  # the model is too narrow to gain
plain = type(model)(model.config).eval()
plain.load_state_dict(model.state_dict())
batch = with_labels(padded(model))
for model in (copy.deepcopy(model), model, pickle.loads(pickle.dumps(model))):
    assert_same(results(model, batch), results(plain, batch))
    assert count(model) == distinct(ROWS)
    assert count(disable_packing(model)) > REAL
"""
    done = python("-c", code, ROOT / "tests" / "storage" / f"release-{name}", cwd=ROOT)
    assert done.returncode == 0, done.stderr


def test_the_saved_files_are_the_same(tmp_path):
    (model := tiny_model("mistral", sliding_window=64)).save_pretrained(tmp_path / "plain")
    enable_packing(model).save_pretrained(tmp_path / "packing")
    plain, packing = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}
        for name in ("plain", "packing")
    )
    assert plain == packing


def test_disable_packing_undoes_it_and_other_models_never_change():
    model = tiny_model("llama")
    other = type(model)(model.config)

    def state():
        return [({*vars(one)}, id(vars(one).get("config"))) for one in model.modules()]

    model(**padded(model), output_hidden_states=True)  # transformers adds its hooks at first use
    before = state()
    assert count(enable_packing(enable_packing(model))) == distinct(ROWS)
    assert count(other) > REAL
    assert count(disable_packing(disable_packing(model))) > REAL
    assert state() == before


def test_the_back_end_can_be_changed_afterwards():
    model = enable_packing(tiny_model("llama"))
    batch = with_labels(padded(model))
    expected = results(model, batch)
    model.set_attn_implementation("eager")
    assert_same(results(model, batch), expected)
    assert len(model(**batch, output_attentions=True).attentions) == model.config.num_hidden_layers


def test_threads_can_make_packed_and_ordinary_calls_at_once():
    model = tiny_model("llama")
    batches = [padded(model), padded(model, rows=[ROWS[1]])] * 20
    expected = [results(model, batch) for batch in batches[:2]] * 20
    enable_packing(model)
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(lambda batch: results(model, batch), batches)), expected)


def test_a_replica_of_data_parallel_runs_its_own_modules():
    backbone = enable_packing(tiny_model("llama")).model
    replica = backbone._replicate_for_data_parallel()
    replica._modules["norm"] = torch.nn.Threshold(torch.inf, 7)
    batch = padded(backbone)
    assert (replica(**batch)[0] == 7).all()
    assert packing_report(backbone).computed == distinct(ROWS)


def test_accelerates_mixed_precision_wraps_and_unwraps_a_bare_backbone():
    code = """
import accelerate
from tests.torch.engine.test_enable_state import *
accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
model = accelerator.prepare(enable_packing(tiny_model("llama").model))
assert "attention_mask" in inspect.signature(model.forward).parameters
assert count(model) == distinct(ROWS)
assert count(accelerator.unwrap_model(model, keep_fp32_wrapper=False)) == distinct(ROWS)
assert count(disable_packing(model)) > REAL
"""
    done = python("-c", code, cwd=ROOT)
    assert done.returncode == 0, done.stderr


def test_neftunes_noise_keeps_its_size():
    from transformers.integrations.neftune import activate_neftune

    def noise(model):
        sizes, embedding = [], model.get_input_embeddings()
        with embedding.register_forward_hook(
            lambda _, ids, out: sizes.append((out - embedding.weight[ids[0]]).std())
        ):
            model(**padded(model))
        return sizes[0].item()

    activate_neftune(model := tiny_model("llama").train(), 5.0)
    expected = noise(model)
    assert noise(enable_packing(model)) == pytest.approx(expected, rel=0.05)
