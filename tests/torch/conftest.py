import os
import sys

import pytest

collect_ignore = ["device"]
"""Those tests need a process of their own. `scripts/check-gpu` runs them."""


@pytest.fixture(scope="session", autouse=True)
def hub_kernels_if_reachable():
    """On a GPU, transformers downloads kernels for a model's layers, and raises if it can't."""
    families = sys.modules.get("tests.torch.families")  # only if a collected test has a model
    if families and families.torch.cuda.is_available():
        try:
            families.tiny_model("llama").cuda().train()
        except (OSError, ValueError):
            os.environ["USE_HUB_KERNELS"] = "NO"
