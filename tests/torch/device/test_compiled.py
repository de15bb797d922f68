"""A compiled model on the device."""

import pytest
import torch

from arrowpack.torch import enable_packing, packing_report
from tests.torch.device.chosen import DEVICE, HALF, moved, require
from tests.torch.device.rounding import assert_within_rounding
from tests.torch.device.steps import load, padded_batch, step
from tests.torch.families import tiny_model
from tests.torch.trees import ROWS


@pytest.fixture(autouse=True)
def new_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", ["attention", "attention_backward"])
def test_our_operators_are_kept_out_of_cuda_graphs(name):
    assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.arrowpack, name).default.tags


def test_cuda_graphs_do_not_replay_the_boundaries_of_another_batch():
    """The two batches have equal shapes, so one graph serves both. It is recorded in step 2."""
    require("graphs")
    model, unchanged, exact = (load("llama", num_hidden_layers=2) for _ in range(3))
    enable_packing(model.to(DEVICE), share_prefixes=False)
    model.compile(mode="reduce-overhead")
    for rows in (ROWS, ROWS, ROWS, ROWS[::-1], ROWS):
        batch = padded_batch(model, rows=rows)
        torch.compiler.cudagraph_mark_step_begin()
        assert_within_rounding(
            step(model, moved(batch)),
            step(unchanged.to(DEVICE), moved(batch)),
            step(exact.float(), batch),
        )
    report = packing_report(model)
    assert report.computed == report.tokens < report.cells


def test_a_compiled_model_shares_prefixes():
    """With the default compiler, which also gets the sums for the head's repeated rows."""
    require("graphs")
    model, unchanged, exact = (load("llama", num_hidden_layers=2) for _ in range(3))
    enable_packing(model.to(DEVICE)).compile()
    batch = padded_batch(model)
    assert_within_rounding(
        step(model, moved(batch)),
        step(unchanged.to(DEVICE), moved(batch)),
        step(exact.float(), batch),
    )
    report = packing_report(model)
    assert 0 < report.computed < report.tokens


def test_a_compiled_backward_pass_has_the_dropout_of_its_forward_pass():
    """Like MPS, the simulated device has no `default_generators`."""
    model = tiny_model("llama", dtype=HALF, attention_dropout=0.5, num_hidden_layers=1)
    enable_packing(model.to(DEVICE).train())
    batch = moved(padded_batch(model))
    torch.manual_seed(0)
    expected = step(model, batch)
    model.compile(backend="aot_eager")
    torch.manual_seed(0)
    assert_within_rounding(step(model, batch), expected, expected)
    assert not packing_report(model).skipped
