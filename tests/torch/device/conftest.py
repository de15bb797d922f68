"""Settings for all device tests, and the table of their results."""

import os
from collections import defaultdict

import pytest
import torch
import transformers

from arrowpack.torch.engine import costs
from tests.torch.device import rounding
from tests.torch.device.chosen import DEVICE, HALF, MODULE

COLUMNS = "Check", "Passed", "Failed", "Skipped", "Worst gap to float32", "Unchanged, in that case"


def pytest_itemcollected(item):
    """Other libraries warn differently in each version. A warning of ours is a failure."""
    item.add_marker(pytest.mark.filterwarnings("ignore", "error::arrowpack.ArrowpackWarning"))


@pytest.fixture(autouse=True)
def packs_small_batches(monkeypatch):
    monkeypatch.setattr(costs, "is_worth_packing", lambda *_, **__: True)


@pytest.fixture(autouse=True)
def reports_gaps(request):
    rounding.measured.clear()
    yield
    request.node.user_properties.append(("gaps", list(rounding.measured)))


def pytest_terminal_summary(terminalreporter):
    outcomes = defaultdict(list)
    gaps = defaultdict(list)
    for category in ("passed", "failed", "error", "skipped", ""):  # "" has setups and teardowns
        for report in terminalreporter.getreports(category):
            check = report.nodeid.partition("[")[0].split("::test_")[-1].replace("_", " ")
            outcomes[check].append(category.replace("error", "failed"))
            gaps[check] += dict(getattr(report, "user_properties", ())).get("gaps", ())

    rows = [COLUMNS, ["---"] * len(COLUMNS)]
    for check, found in outcomes.items():
        counts = [str(found.count(outcome) or "") for outcome in ("passed", "failed", "skipped")]
        worst = max(gaps[check], key=lambda pair: pair[0] / pair[1], default=None)
        figures = [f"{figure:.2%}" for figure in worst] if worst else ["", ""]
        rows.append([check.capitalize(), *counts, *figures])

    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    hub = ", without Hub kernels" if os.environ.get("USE_HUB_KERNELS") == "NO" else ""
    terminalreporter.line(f"\n{MODULE.get_device_name(DEVICE)}, in {HALF}, with {versions}{hub}\n")
    for row in rows:
        terminalreporter.line(f"| {' | '.join(row)} |")
    terminalreporter.line("")
