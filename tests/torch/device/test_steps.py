"""A packed step on the device gives the logits and the gradients of the unchanged model."""

from dataclasses import replace

import pytest
import torch

from arrowpack.torch import enable_packing, packing_report
from arrowpack.torch.engine import kernels
from arrowpack.torch.engine.adapters import attention
from tests.torch.device.chosen import DEVICE, IS_SIMULATED, lacking, moved
from tests.torch.device.rounding import assert_within_rounding
from tests.torch.device.steps import (
    batch_of,
    enabled,
    load,
    packed_step,
    references,
    references_of,
    step,
)
from tests.torch.engine.test_images import batch_of as batch_with_images
from tests.torch.families import with_lora

CAUSAL = ["mistral", "gemma2", "lfm2", "qwen3_5_text"]
ENCODERS = ["bert"]
if not IS_SIMULATED:  # they add kernels, but no code of ours
    CAUSAL += ["llama", "gpt2", "gpt_oss", "qwen3_moe", "deepseek_v3", "qwen3_next", "mamba2"]
    CAUSAL += ["qwen2_vl"]
    ENCODERS += ["modernbert"]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("family", CAUSAL)
def test_padded_batches(family, side):
    model = enabled(family)
    assert_within_rounding(packed_step(model, side), *references_of(family, side))
    report = packing_report(model)
    assert report.computed <= report.tokens < report.cells


@pytest.mark.parametrize("form", ["right", "packs"])
@pytest.mark.parametrize("family", ENCODERS)
def test_encoders(family, form):
    assert_within_rounding(packed_step(enabled(family), form), *references_of(family))


@pytest.mark.parametrize("family", CAUSAL)
def test_packs(family):
    assert_within_rounding(packed_step(enabled(family), "packs"), *references_of(family))


@pytest.mark.parametrize("family", CAUSAL)
def test_tree_packs(family):
    assert_within_rounding(packed_step(enabled(family), "trees"), *references_of(family))


@pytest.mark.parametrize("form", ["packs", "trees"])
def test_the_collator_without_enable_packing(form):
    model = load("mistral").to(DEVICE)
    batch = moved(batch_of(model, form))
    assert "position_ids" in batch
    assert_within_rounding(step(model, batch), *references_of("mistral"))


def test_attention_takes_the_fastest_kernel_of_the_card():
    model = enabled("mistral")
    packed_step(model, "right")
    expected = kernels.BUCKETS if lacking("varlen") else kernels.VARLEN
    assert packing_report(model).kernels == {expected.name: 1}


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("family", ["mistral", "lfm2"])
def test_checkpointing_under_autocast(family, reentrant):
    """The weights are in float32, as in mixed-precision training."""
    model = enabled(family, torch.float32)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    expected = references(load(family, torch.float32), autocasts=True)
    for form in ("right", "trees"):
        assert_within_rounding(packed_step(model, form, autocasts=True), *expected)


def test_lora():
    model = with_lora(load("mistral")).to(DEVICE)
    assert_within_rounding(packed_step(model, "trees"), *references(with_lora(load("mistral"))))


@pytest.mark.parametrize("family", ["qwen3_vl"] if IS_SIMULATED else ["qwen3_vl", "gemma3"])
def test_images(family):
    model, unchanged, exact = (load(family) for _ in range(3))
    batch, tokens = batch_with_images(model)
    assert_within_rounding(
        step(enable_packing(model.to(DEVICE)), moved(batch)),
        step(unchanged.to(DEVICE), moved(batch)),
        step(exact.float(), batch),
    )
    assert packing_report(model).computed == tokens


def wider_window(layer, layout, *rows):
    return kernels.attention(replace(layer, reach=layer.reach + 1), layout, *rows)


def no_gradient_of_keys(layer, layout, query, key, value):
    return kernels.attention(layer, layout, query, key.detach() + 0 * key, value)


@pytest.mark.parametrize("fault", [wider_window, no_gradient_of_keys])
def test_a_planted_fault_is_caught(fault, monkeypatch):
    model = enabled("mistral")  # before the fault, which the proof would find
    monkeypatch.setattr(attention, "_uncompiled_attention", fault)
    with pytest.raises(AssertionError, match="off by"):
        assert_within_rounding(packed_step(model, "right"), *references_of("mistral"))
