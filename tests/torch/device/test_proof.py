"""The proof on a model that is on the device."""

import pytest
import torch
from transformers.models.llama import modeling_llama

from arrowpack.errors import ArrowpackError
from arrowpack.torch import Collator, check_isolation, enable_packing, internals
from arrowpack.torch.engine.patch import patch_of
from tests.torch.device.chosen import DEVICE, HALF, MODULE
from tests.torch.device.steps import load
from tests.torch.families import decisions, form_of, tiny_model


def state_of(model):
    tensors = dict([*model.named_parameters(), *model.named_buffers()])
    facts = [
        [(name, id(tensor), tensor.data_ptr(), tensor.grad) for name, tensor in tensors.items()],
        [(tensor.requires_grad, tensor.dtype, tensor.device) for tensor in tensors.values()],
        [module.training for module in model.modules()],
        model.config.to_dict(),
    ]
    values = [tensor.detach().to("cpu", copy=True) for tensor in tensors.values()]
    return facts, [*values, torch.get_rng_state(), MODULE.get_rng_state(DEVICE)]


@pytest.mark.parametrize("prove", [enable_packing, Collator.for_model])
def test_the_proof_leaves_the_model_and_the_random_state_as_they_were(prove):
    model = tiny_model("mistral", dtype=HALF, attention_dropout=0.1)
    model.to(DEVICE).train().model.layers[0].eval()
    facts, values = state_of(model)
    prove(model)
    later_facts, later_values = state_of(model)
    assert later_facts == facts
    torch.testing.assert_close(later_values, values, atol=0, rtol=0)


@pytest.mark.parametrize("family", ["mistral", "lfm2", "bert"])
def test_the_proof_decides_as_on_the_cpu_in_float32(family):
    """The vocabulary is larger than a twin's, as that of a real model is."""
    expected = decisions(enable_packing(load(family, torch.float32, vocab_size=5000)))
    assert expected[1].packs_head
    assert decisions(enable_packing(load(family, vocab_size=5000).to(DEVICE))) == expected


@pytest.mark.parametrize("family", ["mistral", "bert", "modernbert"])
def test_the_collator_alone_has_the_form_that_it_has_on_the_cpu(family):
    expected = form_of(Collator.for_model(load(family, torch.float32)))
    assert form_of(Collator.for_model(load(family).to(DEVICE))) == expected


def test_a_quantised_model_is_proved_although_its_class_has_kernels_for_the_device(monkeypatch):
    """Liger replaces this function for every Llama, so the twin can't run on the CPU."""
    rotate = modeling_llama.apply_rotary_pos_emb

    def on_device_only(query, *more):
        assert query.device == DEVICE
        return rotate(query, *more)

    model = load("llama").to(DEVICE)
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", on_device_only)
    monkeypatch.setattr(internals, "is_quantised", lambda asked: asked is model)
    assert patch_of(enable_packing(model)).rules is not None


def test_the_proof_finds_a_leak():
    def without_positions(rows):
        return {"input_ids": Collator(flatten=True)(rows)["input_ids"]}

    with pytest.raises(ArrowpackError, match=r"see|depend"):
        check_isolation(load("mistral").to(DEVICE), without_positions)
