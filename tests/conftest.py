import os

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

# ARROWPACK_EXAMPLES scales every property test: 100 is the usual size.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("ARROWPACK_EXAMPLES", 100)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def threads():
    """Sets pyarrow's thread count for one test."""
    before = pa.cpu_count()
    yield pa.set_cpu_count
    pa.set_cpu_count(before)


@pytest.fixture
def small_blocks(monkeypatch):
    """Sends small inputs down the paths of large ones: many blocks, threads and scattering."""
    from tests.helpers import shrink_blocks

    shrink_blocks(monkeypatch)
