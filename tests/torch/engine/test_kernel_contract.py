"""What every kernel must do: on CUDA in bfloat16 if there is a GPU, and else through stand-ins."""

from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

from tests.helpers import need

torch, _ = need("torch"), need("transformers")
from arrowpack.torch import internals  # noqa: E402
from arrowpack.torch.engine.kernels import BUCKETS, FLASH, FLEX, KERNELS, VARLEN  # noqa: E402
from arrowpack.torch.engine.kernels.base import Layer  # noqa: E402
from arrowpack.torch.engine.layout import Layout, separate_places, shared_places  # noqa: E402
from arrowpack.torch.engine.sequences import packed_sequences  # noqa: E402
from tests.torch import stand_ins  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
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
    if DEVICE.type == "cpu":
        stand_ins.install_flash(monkeypatch)
        stand_ins.use_varlen(monkeypatch)
        stand_ins.use_flex(monkeypatch)
    elif kernel is FLASH and not find_spec("flash_attn"):
        pytest.skip("flash-attn is not installed")
    ids = np.concatenate(SEQUENCES)[None]
    found = packed_sequences(np.concatenate([np.arange(len(own)) for own in SEQUENCES])[None])
    places = shared_places(ids, found) if causal else separate_places(ids.size, found)
    layout = Layout(ids.shape, found, places)

    key_heads, generator = shapes.get("key_heads", 4), torch.Generator().manual_seed(0)
    sizes = [(4, 64), (key_heads, 64), (key_heads, shapes.get("value_width", 64))]
    sizes = [(layout.size, *size) for size in sizes] + ([(4,)] if "has_sinks" in shapes else [])
    tensors = [torch.randn(size, generator=generator).to(DEVICE, torch.bfloat16) for size in sizes]
    query, key, value, *sinks = (tensor.requires_grad_() for tensor in tensors)
    options = {"scaling": 0.2, "dropout": 0.0, "softcap": softcap, "s_aux": next(iter(sinks), None)}
    family = "gpt_oss" if sinks else "gemma2"
    home = need(f"transformers.models.{family}.modeling_{family}").__name__
    module = internals.attention_stand_in(backend, causal, query, key, options["s_aux"])
    layer = Layer(module, home, backend, causal, reach, options)
    assert kernel.supports(layer, query, value)
    return kernel, layer, layout, tensors


def by_definition(layer, layout, query, key, value, sinks=None):
    """Each sequence alone, in float32. The result has a row for each cell."""
    lengths = [len(own) for own in SEQUENCES]
    rows = (layout.unpack(row.float())[0].split(lengths) for row in (query, key, value))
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
        total = weights.sum(-1, True) + (0 if sinks is None else sinks.float().exp()[:, None, None])
        results.append(torch.einsum("hqk,khd->qhd", weights / total, v))
    return torch.cat(results)


@pytest.mark.parametrize(
    ("way", "case"),
    [(way, case) for way in WAYS for case in CASES if way not in LACKING.get(case, ())],
)
def test_outputs_and_gradients_are_those_of_each_sequence_alone(way, case, monkeypatch):
    kernel, layer, layout, tensors = prepared(way, monkeypatch, **CASES[case])
    found = layout.unpack(kernel.call(layer, layout, *tensors[:3]).float())[0]
    expected = by_definition(layer, layout, *tensors)
    weights = torch.randn(found.shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)
    ours, right = ([own, *torch.autograd.grad(own, tensors, weights)] for own in (found, expected))
    for first, second in zip(ours, right, strict=True):
        assert (first - second).norm() < 0.03 * second.norm()


@pytest.mark.parametrize("way", sorted(WAYS.keys() - LACKING["dropout"]))
def test_dropout_is_new_each_time_and_keeps_the_mean(way, monkeypatch):
    kernel, layer, layout, (query, key, value) = prepared(way, monkeypatch)
    layer = replace(layer, options=layer.options | {"dropout": 0.3})
    torch.manual_seed(0)
    first, second = (kernel.call(layer, layout, query, key, 1 + 0 * value) for _ in range(2))
    assert not torch.equal(first, second)
    assert first.float().mean().item() == pytest.approx(1, abs=0.03)
