"""A model that changes after the proof gives the unchanged model's result, or our error."""

import copy
import random
import warnings
from collections import OrderedDict
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import arrowpack as ap
from tests.helpers import need

torch, transformers, peft = need("torch"), need("transformers"), need("peft")
from arrowpack.torch import Collator, enable_packing, packing_report  # noqa: E402
from arrowpack.torch.engine import state  # noqa: E402
from tests.torch.families import SEQUENCES, alone, assert_same, tiny_model  # noqa: E402
from tests.torch.padded import ROWS, distinct, padded, results, with_labels  # noqa: E402

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:enable_packing leaves"),
]


def steer(hidden, strength=1.0):
    """Moves the last cell of each row, which is another token on a packed row."""
    is_last = torch.arange(hidden.shape[1]) == hidden.shape[1] - 1
    return hidden + strength * is_last[:, None].to(hidden.dtype)


def look_back(hidden):
    """Mixes tokens, and is causal."""
    return hidden + torch.nn.functional.pad(hidden, (0, 0, 1, -1))


class Around(torch.nn.Module):
    def __init__(self, inner, change, is_on=True):
        super().__init__()
        self.inner, self.change, self.is_on = inner, change, is_on

    def forward(self, hidden):
        return self.change(self.inner(hidden)) if self.is_on else self.inner(hidden)


class Hooked:
    """A hook that is there from the start, with a strength of 0."""

    def __init__(self, model):
        self.strength = 0.0
        model.model.layers[0].mlp.register_forward_hook(self)

    def __call__(self, _module, _args, output):
        return steer(output, self.strength)


class Subject:
    """A model, and the changes that can be made to it."""

    def __init__(self, family, stack):
        self.model = tiny_model(family, use_cache=False)
        self.layers = self.model.model.layers
        self.stack = stack
        self.layers[3].mlp = self.switch = Around(self.layers[3].mlp, steer, is_on=False)

    def wrap_a_layer(self):
        self.layers[1].mlp = Around(self.layers[1].mlp, steer)

    def add_a_mixer(self):
        self.layers[2].mlp = Around(self.layers[2].mlp, look_back)

    def wrap_the_head(self):
        self.model.lm_head = Around(self.model.lm_head, steer)

    def switch_a_layer_on(self):
        self.switch.is_on = True

    def replace_a_forward(self):
        norm = self.layers[1].input_layernorm
        forward = norm.forward
        norm.forward = lambda hidden: steer(forward(hidden))

    def replace_the_forward_of_a_class(self):
        norm = self.model.model.norm
        norm.__class__ = kind = type("Norm", (type(norm),), {})
        self.model(**padded(self.model))
        forward = kind.forward
        kind.forward = lambda module, hidden: steer(forward(module, hidden))

    def remove_every_forward(self):
        for module in self.model.model.modules():
            vars(module).pop("forward", None)

    def remove_every_hook(self):
        for module in self.model.modules():
            module._forward_pre_hooks = OrderedDict()

    def add_a_hook(self):
        self.layers[0].mlp.register_forward_hook(lambda _, __, output: steer(output))

    def add_a_hook_that_writes(self):
        def write(_module, _args, output):
            output[:, -1] += 1

        self.layers[0].mlp.register_forward_hook(write)

    def add_a_backward_hook(self):
        self.layers[2].mlp.register_full_backward_hook(lambda _, grads, __: (steer(grads[0]),))

    def add_a_global_hook(self):
        target = self.layers[2].post_attention_layernorm
        self.stack.enter_context(
            torch.nn.modules.module.register_module_forward_hook(
                lambda module, _, output: steer(output) if module is target else None
            )
        )

    def make_a_layer_anew(self):
        torch.manual_seed(1)
        old = self.layers[0]
        self.layers[0] = type(old)(self.model.config, 0).to(self.model.dtype).train(old.training)

    def add_lora(self):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False)
        peft.inject_adapter_in_model(config, self.model, f"lora{len([*self.model.modules()])}")

    def train(self):
        self.model.train()

    def evaluate(self):
        self.model.eval()

    def use_float64(self):
        self.model.double()

    def use_bfloat16(self):
        self.model.bfloat16()


CHANGES = [name for name in vars(Subject) if not name.startswith("_")]
KEEP_PACKING = {"add_a_mixer", "wrap_the_head", "make_a_layer_anew", "add_lora", "train"}
KEEP_PACKING |= {"remove_every_hook"}


def assert_alike(subject, plain):
    """Row 1 fills its width, so its last cell is a real token."""
    batch = with_labels(padded(plain.model))
    found, expected = (results(one.model, batch) for one in (subject, plain))
    if plain.model.dtype != torch.bfloat16:
        assert_same(found, expected)
        return
    logits, right = found["logits", 0].float(), expected["logits", 0].float()
    assert ((logits - right).norm(dim=-1) < 0.15 * right.norm(dim=-1)).all()


@pytest.mark.parametrize("change", CHANGES)
def test_each_change_is_noticed(change):
    with ExitStack() as stack:
        subject, plain = Subject("llama", stack), Subject("llama", stack)
        enable_packing(subject.model)
        assert_alike(subject, plain)
        assert packing_report(subject.model).computed == distinct(ROWS)
        for one in (subject, plain):
            getattr(one, change)()
        assert_alike(subject, plain)
        assert change not in KEEP_PACKING or not packing_report(subject.model).skipped


@pytest.mark.parametrize("seed", range(12))
def test_random_changes(seed):
    draw = random.Random(seed)
    family = draw.choice(["llama", "qwen3_5_text", "gemma2"])
    changes = [name for name in CHANGES if name != "use_float64" or family == "llama"]
    with ExitStack() as stack:
        subject, plain = Subject(family, stack), Subject(family, stack)
        enable_packing(subject.model)
        assert_alike(subject, plain)
        assert packing_report(subject.model).computed == distinct(ROWS)
        for change in draw.sample(changes, 3):
            for one in (subject, plain):
                getattr(one, change)()
            assert_alike(subject, plain)


def test_a_hook_that_did_nothing_in_the_proof_is_not_proved():
    model, plain = tiny_model("llama"), tiny_model("llama")
    hooks = Hooked(model), Hooked(plain)
    enable_packing(model)
    for hook in hooks:
        hook.strength = 1.0
    batch = with_labels(padded(model))
    assert_same(results(model, batch), results(plain, batch))
    [reason] = packing_report(model).skipped
    assert "a hook on layers.0.mlp that edits" in reason


def test_a_small_change_is_found_in_bfloat16():
    model = enable_packing(tiny_model("llama", dtype=torch.bfloat16))
    model.model.layers[1].mlp = Around(model.model.layers[1].mlp, lambda row: steer(row, 0.05))
    model(**padded(model))
    [reason] = packing_report(model).skipped
    assert "layers.1.mlp" in reason


@pytest.mark.parametrize("change", ["wrap_a_layer", "remove_every_forward"])
def test_packs_stay_apart_after_a_change_or_are_refused(change):
    subject = Subject("qwen3_5_text", None)
    collator = Collator.for_model(enable_packing(subject.model))
    getattr(subject, change)()
    with pytest.raises(ap.ArrowpackError, match="can't be kept apart"):
        subject.model(**collator(ap.pack({"input_ids": SEQUENCES}, 44)))


def test_a_collators_guard_notices_a_change_too():
    subject = Subject("llama", None)
    batch = Collator.for_model(subject.model)(ap.pack({"input_ids": SEQUENCES}, 44))
    assert_same(subject.model(**batch).loss, alone(subject.model)[1])
    subject.add_a_mixer()
    with pytest.raises(ap.ArrowpackError, match="can't be kept apart"):
        subject.model(**batch)


def test_a_model_that_goes_back_and_forth_is_not_proved_again(proofs):
    subject = Subject("qwen3_5_text", None)
    model = enable_packing(subject.model)
    for is_on in (False, True, False, True, False):
        subject.switch.is_on = is_on
        model.train(not model.training)(**padded(model))
    assert len(proofs) == 2
    assert sum(packing_report(model).skipped.values()) == 2


@pytest.fixture
def proofs(monkeypatch):
    """It gets an item for each proof of packing."""
    found, prove = [], state.prove_packing
    monkeypatch.setattr(state, "prove_packing", lambda model: found.append(1) or prove(model))
    return found


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_copy_keeps_the_proof(family, proofs):
    plain = tiny_model(family, use_cache=False)
    twin = copy.deepcopy(copy.deepcopy(enable_packing(copy.deepcopy(plain))))
    batch = with_labels(padded(plain))
    twin.model(**padded(plain))  # as TRL calls it
    assert_same(results(twin, batch), results(plain, batch))
    assert (len(proofs), packing_report(twin).computed) == (1, 2 * distinct(ROWS))


@pytest.mark.parametrize("is_before", [True, False])
@pytest.mark.parametrize("change", ["wrap_a_layer", "make_a_layer_anew", "use_float64"])
def test_a_copy_with_a_change_is_proved_again(change, is_before, proofs):
    def changed(model):
        getattr(Subject, change)(SimpleNamespace(model=model, layers=model.model.layers))
        return model

    model = enable_packing(tiny_model("llama", use_cache=False))
    twin = copy.deepcopy(changed(model)) if is_before else changed(copy.deepcopy(model))
    plain = changed(tiny_model("llama", use_cache=False))
    batch = with_labels(padded(plain))
    assert_same(results(twin, batch), results(plain, batch))
    assert len(proofs) == 2


def test_a_copy_of_a_part_or_of_the_users_code_is_proved_again(proofs):
    stock, hooked = tiny_model("llama"), tiny_model("llama")
    Hooked(hooked)
    for model in (stock, hooked, custom := Subject("llama", None).model):
        enable_packing(model)
    for original in (stock.model, hooked, custom):
        copy.deepcopy(original)(**padded(stock))
    assert len(proofs) == 6


def test_a_librarys_new_hook_does_not_make_a_call_walk_the_model(monkeypatch):
    model, walks, update = enable_packing(tiny_model("llama")), [], state.ModelState._update
    monkeypatch.setattr(state.ModelState, "_update", lambda *args: walks.append(update(*args)))
    for _ in range(3):
        model.enable_input_require_grads()  # as when TRL switches checkpointing on again
        model(**padded(model))
    assert (len(walks), packing_report(model).computed) == (1, 3 * distinct(ROWS))


def test_a_new_proof_gives_an_observing_hook_no_made_up_rows():
    subject, calls = Subject("llama", None), []
    model = enable_packing(subject.model)
    subject.layers[0].register_forward_hook(lambda *_: calls.append(1))
    subject.add_lora()
    model(**padded(model))
    assert (len(calls), packing_report(model).computed) == (1, distinct(ROWS))


def test_a_mixing_layer_that_gets_no_layout_sends_the_call_to_the_ordinary_path():
    model, plain = enable_packing(tiny_model("lfm2", use_cache=False)), tiny_model("lfm2")
    conv = model.model.layers[0].conv

    def drop_arguments(_module, args, kwargs):
        return args, {name: kwargs[name] for name in kwargs.keys() & {"hidden_states"}}

    conv.register_forward_pre_hook(drop_arguments, with_kwargs=True)  # it makes no new value
    batch = with_labels(padded(model))
    assert_same(results(model, batch), results(plain, batch, use_cache=False))
    [reason] = packing_report(model).skipped
    assert "isn't told of the sequences" in reason


def test_a_change_of_mode_before_a_checkpoints_second_pass_is_refused():
    model = enable_packing(tiny_model("qwen3_5_text", use_cache=False)).train()
    model.activation_checkpointing_enable({"use_reentrant": True})
    loss = model(**with_labels(padded(model))).loss
    model.eval()
    with pytest.raises(ap.ArrowpackError, match="Call backward before"):
        loss.backward()


def test_the_users_layers_are_not_packed_where_only_a_twin_can_be_tried(monkeypatch):
    subject = Subject("llama", None)
    monkeypatch.setattr(next(subject.model.parameters()), "ds_id", 0, raising=False)  # ZeRO-3's
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        enable_packing(subject.model)
    assert "layers.3.mlp (Around) has code of its own" in str(caught[-1].message)
