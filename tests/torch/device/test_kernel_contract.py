"""What every kernel must do. On the simulated device, stand-ins play flash and flex attention."""

from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
import torch

from arrowpack.torch import internals
from arrowpack.torch.engine.kernels import BUCKETS, FLASH, FLEX, KERNELS, VARLEN
from arrowpack.torch.engine.kernels.base import Layer
from arrowpack.torch.engine.layout import Layout, separate_places, shared_places
from arrowpack.torch.engine.sequences import packed_sequences
from tests.torch import stand_ins
from tests.torch.device.chosen import DEVICE, HALF, IS_SIMULATED, require
from tests.torch.device.rounding import assert_within_rounding

WAYS = {
    "flash": (FLASH, "flash_attention_2"),
    "varlen": (VARLEN, "sdpa"),
    "flex": (FLEX, "flex_attention"),
    "sdpa in buckets": (BUCKETS, "sdpa"),
    "eager in buckets": (BUCKETS, "eager"),
}
CASES = {
    "causal": {},
    "encoder": {"causal": False},
    "window": {"reach": 20},
    "encoder with a window": {"causal": False, "reach": 20},
    "grouped keys": {"key_heads": 2},
    "narrower values": {"value_width": 32},
    "softcap": {"softcap": 1.5},
    "sinks": {"has_sinks": True},
}
LACKING = {
    "softcap": {"varlen", "sdpa in buckets"},
    "sinks": {"flash", "varlen", "sdpa in buckets"},
    "dropout": {"flex"},
}
"""Under these back ends, transformers has no such layer either."""
SEQUENCES = [
    np.r_[0:shared, 1000 * (number + 1) + np.arange(own)]
    for number, (shared, own) in enumerate(
        [(200, 60), (190, 3), (0, 1), (2, 150), (100, 9), (0, 17)]
    )
]


def test_every_kernel_is_here():
    assert {kernel for kernel, _ in WAYS.values()} == {*KERNELS}


def prepared(way, monkeypatch, causal=True, reach=None, softcap=None, **shapes):
    kernel, backend = WAYS[way]
    require(way)
    if IS_SIMULATED:
        stand_ins.install_flash(monkeypatch)
        stand_ins.use_flex(monkeypatch)
        monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    ids = np.concatenate(SEQUENCES)[None]
    found = packed_sequences(np.concatenate([np.arange(len(own)) for own in SEQUENCES])[None])
    places = shared_places(ids, found) if causal else separate_places(ids.size, found)
    layout = Layout(ids.shape, found, places)

    key_heads, generator = shapes.get("key_heads", 4), torch.Generator().manual_seed(0)
    sizes = [(4, 64), (key_heads, 64), (key_heads, shapes.get("value_width", 64))]
    sizes = [(layout.size, *size) for size in sizes] + ([(4,)] if "has_sinks" in shapes else [])
    tensors = [torch.randn(size, generator=generator).to(DEVICE, HALF) for size in sizes]
    query, key, value, *sinks = (tensor.requires_grad_() for tensor in tensors)
    options = {"scaling": 0.2, "dropout": 0.0, "softcap": softcap, "s_aux": next(iter(sinks), None)}
    family = "gpt_oss" if sinks else "gemma2"
    home = import_module(f"transformers.models.{family}.modeling_{family}").__name__
    module = internals.attention_stand_in(backend, causal, query, key, options["s_aux"])
    layer = Layer(module, home, backend, causal, reach, options)
    assert kernel.supports(layer, query, value)
    return kernel, layer, layout, tensors


def by_definition(layer, layout, dtype, query, key, value, sinks=None):
    """Each sequence alone, in this precision. The result has a row for each cell."""
    lengths = [len(own) for own in SEQUENCES]
    rows = (layout.unpack(row.float())[0].to(dtype).split(lengths) for row in (query, key, value))
    results = []
    for q, k, v in zip(*rows, strict=True):
        k, v = (row.repeat_interleave(4 // k.shape[1], 1) for row in (k, v))
        scores = 0.2 * torch.einsum("qhd,khd->hqk", q, k)
        if cap := layer.options["softcap"]:
            scores = cap * (scores / cap).tanh()
        steps = torch.arange(len(q), device=DEVICE)
        back = steps[:, None] - steps
        is_seen = (back.abs() <= (layer.reach or len(q))) & ((back >= 0) | (not layer.causal))
        weights = scores.exp() * is_seen
        total = weights.sum(-1, True) + (
            0 if sinks is None else sinks.to(dtype).exp()[:, None, None]
        )
        results.append(torch.einsum("hqk,khd->qhd", weights / total, v))
    return torch.cat(results)


@pytest.mark.parametrize(
    ("way", "case"),
    [(way, case) for way in WAYS for case in CASES if way not in LACKING.get(case, ())],
)
def test_kernels_give_the_results_of_each_sequence_alone(way, case, monkeypatch):
    kernel, layer, layout, tensors = prepared(way, monkeypatch, **CASES[case])
    found = layout.unpack(kernel.call(layer, layout, *tensors[:3]).float())[0]
    weights = torch.randn(found.shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)

    def with_gradients(output):
        gradients = torch.autograd.grad(output.float(), tensors, weights)
        names = "output", "queries", "keys", "values", "sinks"
        return dict(zip(names, [output, *gradients], strict=False))

    unchanged, exact = (
        by_definition(layer, layout, dtype, *tensors) for dtype in (HALF, torch.float32)
    )
    assert_within_rounding(*map(with_gradients, (found, unchanged, exact)))


@pytest.mark.parametrize("way", sorted(WAYS.keys() - LACKING["dropout"]))
def test_dropout_in_kernels_is_new_each_time_and_keeps_the_mean(way, monkeypatch):
    kernel, layer, layout, (query, key, value) = prepared(way, monkeypatch)
    layer = replace(layer, options=layer.options | {"dropout": 0.3})
    torch.manual_seed(0)
    first, second = (kernel.call(layer, layout, query, key, 1 + 0 * value) for _ in range(2))
    assert not torch.equal(first, second)
    assert first.float().mean().item() == pytest.approx(1, abs=0.03)
