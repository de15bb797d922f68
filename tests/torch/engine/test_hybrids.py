"""Models with layers that mix tokens without attention, or that need a token's index."""

import copy
import pickle
from itertools import pairwise

import pytest

import arrowpack as ap
from tests.helpers import need

torch, transformers = need("torch"), need("transformers")
from arrowpack.torch import (  # noqa: E402
    Collator,
    check_isolation,
    disable_packing,
    enable_packing,
    packing_report,
)
from arrowpack.torch.engine.adapters import recurrent  # noqa: E402
from tests.torch.families import SEQUENCES, alone, assert_same, largest_gap, tiny_model  # noqa: E402
from tests.torch.padded import ROWS, distinct, padded, results, with_labels  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
FAMILIES = [
    *["qwen3_5_text", "qwen3_next", "lfm2", "granitemoehybrid", "nemotron_h", "falcon_h1"],
    *["llama4_text", "stablelm", "mamba", "mamba2"],
]


def assert_packs(plain, batch, prepare=enable_packing):
    model = prepare(copy.deepcopy(plain))
    assert_same(results(model, batch, use_cache=False), results(plain, batch, use_cache=False))
    assert packing_report(model).computed == distinct(ROWS)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_prefixes_are_shared_and_packs_stay_packed(family):
    plain = tiny_model(family)
    model = assert_packs(plain, with_labels(padded(plain)))
    left = with_labels(padded(plain, "left"))
    assert_same(results(model, left, use_cache=False), results(plain, left, use_cache=False))
    collator = Collator.for_model(model, sequence_ids=True)
    check_isolation(model, collator)
    assert (collator.packed, collator.flatten, collator.mask) == (True, True, False)
    assert largest_gap(model, collator) < 1e-4


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "olmo_hybrid"])
def test_sequences_stay_apart_after_each_change_of_mode(family):
    plain, model = tiny_model(family), enable_packing(tiny_model(family))
    batch = with_labels(padded(plain))
    for training in (True, False, True):
        found = results(model.train(training), batch, use_cache=False)
        assert_same(found, results(plain.train(training), batch, use_cache=False))
    assert packing_report(model).computed == 3 * distinct(ROWS)


@pytest.mark.parametrize("family", ["qwen3_next", "lfm2", "mamba2", "falcon_h1"])
def test_the_same_layers_are_found_in_bfloat16_and_without_weights(family):
    found = []
    for model in (tiny_model(family), tiny_model(family).bfloat16(), tiny_model(family).to("meta")):
        found.append(enable_packing(model).arrowpack_patch.rules.mixers)
    assert found[0] == found[1] == found[2] != ()


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("family", ["qwen3_next", "llama4_text", "stablelm", "mamba"])
def test_checkpoints_run_again_with_the_layout_of_their_own_call(family, reentrant):
    model = tiny_model(family, use_cache=False).train()
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    batches = [with_labels(padded(model, rows=rows)) for rows in (ROWS, ROWS[::-1], [ROWS[1]])]

    def gradients():
        model.zero_grad()
        sum(model(**batch).loss for batch in batches).backward()
        return [weight.grad.clone() for weight in model.parameters() if weight.grad is not None]

    expected = gradients()
    enable_packing(model)
    assert_same(gradients(), expected)
    assert packing_report(model).computed == 2 * distinct(ROWS) + len(ROWS[1])


def test_packs_stay_apart_if_the_head_drops_their_positions():
    model = enable_packing(tiny_model("mamba"))
    batch = Collator.for_model(model)(ap.pack({"input_ids": SEQUENCES}, 44))
    model.lm_head.register_forward_hook(lambda *_: None)  # so the head gets the caller's shape
    assert_same(model(**batch).loss, alone(model)[1])


def test_packs_are_refused_on_the_ordinary_path():
    model = enable_packing(tiny_model("lfm2"))
    batch = Collator.for_model(model)(ap.pack({"input_ids": SEQUENCES}, 44))
    with pytest.raises(ap.ArrowpackError, match="can't be kept apart"):
        disable_packing(model)(**batch)


def test_generation_and_copies_work():
    plain = tiny_model("qwen3_next")
    model = assert_packs(
        plain,
        with_labels(padded(plain)),
        lambda own: pickle.loads(pickle.dumps(enable_packing(own))),
    )
    options = padded(plain, "left") | {"max_new_tokens": 3, "pad_token_id": 0}
    assert torch.equal(model.generate(**options), plain.generate(**options))


class RunningMean(torch.nn.Module):
    """A kind of layer that no library has. Its kernel may take boundaries, or only claim to."""

    def __init__(self, boundaries):
        super().__init__()
        self.boundaries = boundaries
        self.projection = torch.nn.Linear(64, 64)

    def forward(self, hidden_states, cu_seq_lens_q=None, **_):
        if cu_seq_lens_q is not None and self.boundaries == "refused":
            raise ValueError("The plain function takes no boundaries.")
        edges = [0, hidden_states.shape[1]]
        if cu_seq_lens_q is not None and self.boundaries != "ignored":
            edges = cu_seq_lens_q.tolist()
        hidden = self.projection(hidden_states)
        parts = [hidden[:, start:stop] for start, stop in pairwise(edges)]
        means = [part.cumsum(1) / torch.arange(1, part.shape[1] + 1)[:, None] for part in parts]
        leaks = cu_seq_lens_q is not None and self.boundaries == "leaked"
        return torch.cat(means, 1) + 1e-3 * leaks * hidden.roll(1, 1), None


@pytest.mark.parametrize("boundaries", ["taken", "refused", "ignored", "leaked"])
def test_a_new_kind_of_layer_is_found_and_gets_boundaries_only_if_they_work(
    monkeypatch, boundaries
):
    monkeypatch.setattr(recurrent, "_may_take_boundaries", lambda _: True)
    monkeypatch.setattr(recurrent, "_verdicts", {})
    plain = tiny_model("llama")
    plain.model.layers[1].self_attn = RunningMean(boundaries)
    model = assert_packs(plain, with_labels(padded(plain)))
    way = "with boundaries" if boundaries == "taken" else "in buckets"
    assert f"RunningMean {way}" in packing_report(model).kernels


def test_a_layer_whose_weights_are_sharded_is_called_once_on_every_rank():
    model, calls = enable_packing(tiny_model("lfm2", use_cache=False)), []
    batch = padded(model, rows=[[n] * 3 for n in range(5, 90)] + [[4] * 120])
    projection = model.model.layers[0].conv.in_proj
    projection.register_forward_hook(lambda *_: calls.append(1))
    model(**batch)
    assert len(calls) == 2
    projection.weight.ds_id = 0  # as under ZeRO-3
    model(**batch)
    assert len(calls) == 3
