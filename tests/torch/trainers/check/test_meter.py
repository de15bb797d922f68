"""The time and the memory of a pass."""

import pytest

from tests.helpers import need

torch = need("torch")
need("trl")
from arrowpack.torch.trainers.check.meter import Meter, TensorCounter  # noqa: E402

MIB = 1 << 20


def three_at_once(device):
    """It makes five tensors of 1 MiB, and a view."""
    first = torch.zeros(MIB, dtype=torch.uint8, device=device)
    second = first + 1
    del first
    third = second.view(2, -1).add_(1) + 1
    third = third + 1
    del second
    return third + 1


def test_a_cpu_counts_the_tensors_that_live_at_once():
    with TensorCounter() as counter:
        three_at_once("cpu")
    assert counter.peak_bytes == 3 * MIB


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_is_waited_for_and_gives_the_peak_of_this_pass():
    device = torch.device("cuda")
    meter = Meter(torch.nn.Linear(512, 512, device=device), device)
    torch.zeros(64 * MIB, device=device)
    with meter.running():
        three_at_once(device)
        torch.cuda._sleep(10**8)  # cycles
    assert meter.peak_bytes == 3 * MIB
    assert meter.seconds > 0.02
