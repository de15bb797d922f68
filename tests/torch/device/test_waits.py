"""How often a step makes the host wait for the device. Each wait leaves the device idle."""

from pathlib import Path

import pytest
import torch

import arrowpack
from arrowpack.torch import enable_packing, packing_report
from tests.torch.device.chosen import DEVICE, counting_waits, moved
from tests.torch.device.steps import batch_of, enabled, load, padded_batch
from tests.torch.trees import ROWS

UNLIKE_ROWS = [
    row | {"input_ids": [number + 5, *row["input_ids"][1:]]} for number, row in enumerate(ROWS)
]
"""No two start alike."""
CALLS = {
    "padded on the right": ("right", ROWS, 1),
    "padded on the left": ("left", ROWS, 1),
    "packs with shared prefixes": ("packs", ROWS, 1),
    "packs": ("packs", UNLIKE_ROWS, 0),
    "tree packs": ("trees", ROWS, 1),
}
"""The one wait is for the ids. A collator that finds nothing to share spares it."""


def waits_of_step(model, batch):
    """Those that arrowpack causes, and those of other libraries. The first step runs the checks."""
    batch = moved(batch)
    model(**batch).loss.backward()
    with counting_waits() as lines:
        model(**batch).loss.backward()
    ours = [line for line in lines if Path(line).is_relative_to(Path(arrowpack.__file__).parent)]
    return ours, [line for line in lines if line not in ours]


def test_a_wait_is_counted():
    values = torch.ones(3, device=DEVICE)
    with counting_waits() as lines:
        total = values.sum()
        assert not lines
        total.item()
        values.cpu()
        values.nonzero()
        torch.ones(3).to(DEVICE)
    assert [Path(line).name.partition(":")[0] for line in lines] == ["test_waits.py"] * 4


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("family", ["mistral", "gemma2", "lfm2"])
def test_waits_of_a_packed_step(family, call):
    """These three run the variable-length kernel, attention in buckets, and recurrent layers."""
    form, rows, expected = CALLS[call]
    model = enable_packing(enabled(family))
    ours, others = waits_of_step(model, batch_of(model, form, rows))
    assert not packing_report(model).skipped
    assert len(ours) == expected, ours
    assert not others


@pytest.mark.parametrize(("form", "expected"), [("right", 1), ("packs", 0)])
def test_waits_of_an_encoder(form, expected):
    model = enable_packing(enabled("bert"))
    ours, others = waits_of_step(model, batch_of(model, form))
    assert not packing_report(model).skipped
    assert len(ours) == expected, ours
    assert not others


def test_waits_of_a_step_that_is_not_packed():
    model = enable_packing(enabled("mistral"))
    batch = padded_batch(model)
    batch["attention_mask"][0, 1] = 0
    ours, others = waits_of_step(model, batch)
    assert packing_report(model).computed == packing_report(model).cells
    assert len(ours) == 1, ours
    assert len(others) == len(waits_of_step(load("mistral").to(DEVICE), batch)[1])


@pytest.mark.parametrize("form", ["packs", "trees"])
def test_waits_of_the_guard_without_enable_packing(form):
    model = load("mistral").to(DEVICE)
    ours, _ = waits_of_step(model, batch_of(model, form))
    assert len(ours) == 1, ours
