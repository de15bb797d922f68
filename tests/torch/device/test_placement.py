"""Other ways to put a model on a device than `model.to(device)`."""

import pytest
import torch

from arrowpack.torch import enable_packing, packing_report
from tests.torch.device.chosen import DEVICE, HALF, IS_SIMULATED, MODULE, moved
from tests.torch.device.rounding import assert_within_rounding
from tests.torch.device.steps import batch_of, load, padded_batch, references_of, step
from tests.torch.families import LAYERS, tiny_model
from tests.torch.trees import ROWS

SECOND = torch.device(DEVICE.type, 1)


@pytest.fixture
def set_default_device():
    yield torch.set_default_device
    torch.set_default_device(None)


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_device_as_torchs_default(is_enabled, set_default_device):
    expected = references_of("mistral")
    model = load("mistral").to(DEVICE)
    set_default_device(DEVICE)
    if is_enabled:
        enable_packing(model)
    for form in ("packs", "trees"):
        batch = batch_of(model, form)
        assert all(value.is_cpu for value in batch.values() if torch.is_tensor(value))
        assert_within_rounding(step(model, moved(batch)), *expected)
    if is_enabled:
        assert not packing_report(model).skipped


@pytest.fixture
def two_devices(monkeypatch):
    if MODULE.device_count() < 2:
        pytest.skip("there is only one GPU")
    if IS_SIMULATED:  # autograd has a thread only for the first simulated device
        run_backward = torch.autograd._engine_run_backward

        def in_this_thread(*args, **kwargs):
            with torch.autograd.set_multithreading_enabled(False):
                return run_backward(*args, **kwargs)

        monkeypatch.setattr(torch.autograd, "_engine_run_backward", in_this_thread)


@pytest.mark.parametrize("family", ["mistral", "lfm2"])
def test_a_device_map_over_two_devices(family, two_devices):
    names = [name for name, _ in load(family).model.named_children() if name != "layers"]
    places = {f"model.{name}": SECOND if "norm" in name else DEVICE for name in names}
    places |= {f"model.layers.{at}": DEVICE if at < 2 else SECOND for at in range(LAYERS)}
    places["lm_head"] = DEVICE if family == "lfm2" else SECOND  # LFM2's is tied to its embedding
    model = tiny_model(family, dtype=HALF, loading={"device_map": places})
    enable_packing(model.train())
    assert {weight.device for weight in model.parameters()} == {DEVICE, SECOND}

    for form in ("packs", "trees"):
        assert_within_rounding(step(model, moved(batch_of(model, form))), *references_of(family))
    with RowsOfHead(model) as rows:
        found = step(model, moved(padded_batch(model)))
    assert_within_rounding(found, *references_of(family))
    assert rows.count <= sum(len(row["input_ids"]) for row in ROWS)
    assert not packing_report(model).skipped


class RowsOfHead(torch.overrides.TorchFunctionMode):
    """Counts the rows that the head gets. A hook on the head would stop it from being packed."""

    def __init__(self, model):
        super().__init__()
        self.weight = model.lm_head.weight
        self.count = None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear and args[1] is self.weight:
            self.count = args[0].shape[:-1].numel()
        return function(*args, **kwargs or {})
