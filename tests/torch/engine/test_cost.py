"""What a packed call costs, in counts: operators, rows of the head, copies and graphs."""

import copy
import pickle
import warnings
from collections import Counter

import numpy as np
import pytest

import arrowpack as ap
from tests.helpers import need

torch, transformers = need("torch"), need("transformers")
from torch.overrides import TorchFunctionMode  # noqa: E402

from arrowpack.torch import Collator, enable_packing, packing_report  # noqa: E402
from arrowpack.torch.engine import layout  # noqa: E402
from arrowpack.torch.engine.host import in_one_copy  # noqa: E402
from tests.torch.families import LAYERS, assert_same, tiny_model  # noqa: E402
from tests.torch.padded import REAL, ROWS, distinct, padded, results, with_labels  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
WAITS = {"cpu", "item", "tolist", "nonzero", "__bool__", "__int__", "__index__", "equal"}


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names[function.__name__] += 1
        return function(*args, **kwargs or {})


def random_rows(count, longest, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(5, 90, n).tolist() for n in random.integers(2, longest, count)]


@pytest.mark.parametrize(("family", "group"), [("llama", "Causal"), ("bert", "Encoders")])
def test_the_calls_of_attention_do_not_grow_with_the_sequences(family, group):
    model = enable_packing(tiny_model(family, group)).train()
    batch = padded(model, rows=random_rows(256, 100))
    with Calls() as calls, torch.no_grad():
        model(**batch)
    assert LAYERS <= calls.names["scaled_dot_product_attention"] <= 10 * LAYERS


def test_a_batch_with_little_to_save_takes_the_ordinary_path():
    model = enable_packing(tiny_model("llama"))
    model(**padded(model, rows=[[number] * (100 - number % 2) for number in range(5, 25)]))
    [reason] = packing_report(model).skipped
    assert "too little" in reason


def test_a_shared_first_token_does_not_change_the_size_of_packs():
    model = enable_packing(tiny_model("llama"))
    packs = ap.pack({"input_ids": [[1] + [number] * 49 for number in range(5, 9)]}, 100)
    model(**Collator.for_model(model)(packs))
    assert packing_report(model).computed == 200


def head_rows(model, batch):
    plain, rows = copy.deepcopy(model), []
    expected, head = results(plain, batch), enable_packing(model).get_output_embeddings()
    head.forward = lambda hidden: (
        rows.append(hidden.shape[:2].numel()) or type(head).forward(head, hidden)
    )
    assert_same(results(model, batch), expected)
    return rows[-1]  # the new forward is proved first


@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral"])
def test_the_head_gets_each_distinct_token_and_a_shared_one_for_each_target(family):
    model = tiny_model(family)
    assert head_rows(copy.deepcopy(model), padded(model)) == distinct(ROWS)
    rollouts = with_labels(padded(model, rows=[ROWS[1] + [90 + n, 7, 8] for n in range(4)]))
    rollouts["labels"][:, : len(ROWS[1])] = -100
    assert head_rows(copy.deepcopy(model), rollouts) == len(ROWS[1]) + 4 * 3 + 3
    assert head_rows(model, with_labels(padded(model))) <= REAL


def test_an_encoders_head_gets_the_real_tokens():
    model = tiny_model("bert", "Encoders")
    assert head_rows(model, with_labels(padded(model))) == REAL


@pytest.mark.parametrize(
    "more",
    [
        lambda batch: {"num_items_in_batch": torch.tensor(500)},
        lambda batch: {"shift_labels": batch["labels"]},
        lambda batch: {"logits_to_keep": torch.tensor([0]), "labels": None},
    ],
)
def test_the_arguments_of_the_head_keep_their_meaning(more):
    model = tiny_model("llama")
    batch = with_labels(padded(model))
    head_rows(model, batch | more(batch))
    assert packing_report(model).computed == distinct(ROWS)


@pytest.mark.parametrize("name", ["model", "lm_head"])
def test_a_hook_on_the_backbone_or_the_head_sees_the_callers_shape(name):
    model, shapes = enable_packing(tiny_model("llama")), []
    model.get_submodule(name).register_forward_hook(
        lambda _, __, out: shapes.append(getattr(out, "last_hidden_state", out).shape[:2])
    )
    model(**(batch := with_labels(padded(model))))
    assert shapes == [batch["input_ids"].shape]
    assert packing_report(model).computed == distinct(ROWS)


def copies(model, batch, monkeypatch):
    """The waits of the host for the device, and the copies to the device."""
    uploads, expected = [], model(**batch).loss
    monkeypatch.setattr(layout, "to_device", lambda *args: uploads.append(1) or in_one_copy(*args))
    with Calls() as calls:
        found = model(**batch).loss
    assert found == expected
    return sum(calls.names[name] for name in WAITS), len(uploads)


@pytest.mark.parametrize(("family", "group"), [("gemma2", "Causal"), ("bert", "Encoders")])
def test_a_call_makes_one_copy_each_way(family, group, monkeypatch):
    model = enable_packing(tiny_model(family, group))
    assert copies(model, with_labels(padded(model)), monkeypatch) == (1, 1)


def test_a_batch_from_the_collator_needs_no_copy_to_the_host(monkeypatch):
    model = enable_packing(tiny_model("llama"))
    batch = Collator.for_model(model)(ap.pack({"input_ids": random_rows(9, 40)}, 64))
    batch = pickle.loads(pickle.dumps(batch))  # as from a loader's worker
    assert copies(model, batch, monkeypatch) == (0, 1)

    batch["input_ids"] = batch["input_ids"] % 2
    plain = batch | {"max_length_q": int(batch["max_length_q"])}
    assert_same(model(**batch).loss, model(**plain).loss)


def test_rows_that_are_moved_after_the_collator_are_refused():
    model = enable_packing(tiny_model("llama"))
    batch = Collator.for_model(model, seq_length=64)(ap.pack({"input_ids": random_rows(9, 40)}, 64))
    batch |= {name: batch[name].flip(0) for name in ("input_ids", "position_ids", "labels")}
    with pytest.raises(RuntimeError, match="other boundaries than the collator"):
        model(**batch)


class Graphs:
    """A back end that counts the graphs that it gets, and their calls."""

    def __init__(self):
        torch.compiler.reset()
        self.made = self.calls = 0

    def __call__(self, graph, inputs):
        self.made += 1
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def run(*args):
            self.calls += 1
            return compiled(*args)

        return run


@pytest.fixture
def compiling():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The .grad attribute")  # dynamo's, after a graph break
        yield Graphs()


@pytest.mark.parametrize(
    ("family", "checkpoints"),
    [("llama", False), ("llama", True), ("gemma2", False), ("gpt_oss", False)],
)
def test_a_compiled_model_has_few_graphs_for_any_size(compiling, family, checkpoints):
    model = tiny_model(family, use_cache=False).train()
    if checkpoints:
        model.activation_checkpointing_enable({"use_reentrant": False})
    batches = [with_labels(padded(model, rows=ROWS[first:])) for first in range(4)]
    expected = [list(results(model, batch).values()) for batch in batches]
    compiled, made = torch.compile(enable_packing(model), backend=compiling), []
    for batch, right in zip(batches, expected, strict=True):
        compiling.calls = 0
        assert_same(list(results(compiled, batch).values()), right)
        made.append(compiling.made)
    assert made[1] == made[-1]
    assert 0 < compiling.calls <= (5 if checkpoints else 1)  # transformers' own breaks
    assert not packing_report(model).skipped


def test_a_compiled_backward_pass_has_the_dropout_of_its_forward_pass(compiling):
    model = enable_packing(tiny_model("llama", attention_dropout=0.5, num_hidden_layers=2)).train()
    found = []
    for own in (model, torch.compile(model, backend=compiling)):
        torch.manual_seed(0)
        found.append(list(results(own, with_labels(padded(model))).values()))
    assert_same(*found)
