import sys

import pytest


@pytest.fixture(autouse=True)
def no_active_loader():
    """A loop that an error has ended leaves its loader in accelerate's global state."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.GradientState._reset_state()
