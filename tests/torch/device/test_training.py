"""Thirty steps in mixed precision end as near to those in float32 as the unchanged model's do."""

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from arrowpack.torch import enable_packing, packing_report
from tests.torch.device.chosen import DEVICE, HALF, IS_SIMULATED, moved
from tests.torch.device.rounding import assert_within_rounding
from tests.torch.device.steps import load
from tests.torch.trainers.test_convergence import own_loss, train

FAMILIES = ["llama"] if IS_SIMULATED else ["llama", "lfm2", "bert"]


def loss_under_autocast(model, batch):
    with torch.autocast(DEVICE.type, HALF):
        return own_loss(model, moved(batch))


def trained(model, loss_of):
    first = parameters_to_vector(model.parameters())
    losses = train(model, 1.0, loss_of)
    return {"losses": losses, "updates": parameters_to_vector(model.parameters()) - first}


@pytest.mark.parametrize("family", FAMILIES)
def test_thirty_steps(family):
    layers = {"num_hidden_layers": 1} if IS_SIMULATED else {}
    model, unchanged, exact = (load(family, torch.float32, **layers) for _ in range(3))
    assert_within_rounding(
        trained(enable_packing(model.to(DEVICE)), loss_under_autocast),
        trained(unchanged.to(DEVICE), loss_under_autocast),
        trained(exact, own_loss),
    )
    report = packing_report(model)
    assert report.computed <= report.tokens < report.cells
