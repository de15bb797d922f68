"""A proof leaves no trace in the model."""

import pytest

from tests.helpers import ONLY_OURS, need

torch = need("torch")
from arrowpack.torch import Collator, enable_packing  # noqa: E402
from tests.torch.families import tiny_model  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(*ONLY_OURS)]


class Observer(torch.nn.Module):
    """As in quantisation-aware training, it writes its buffer in place, in either mode."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.register_buffer("largest", torch.zeros(()))

    def forward(self, hidden):
        self.largest.clamp_(min=hidden.detach().abs().max())
        return self.layer(hidden)


@pytest.mark.parametrize("prove", [enable_packing, Collator.for_model])
def test_a_buffer_that_each_call_writes_keeps_its_value(prove):
    model = tiny_model("llama")
    layer = model.model.layers[0]
    layer.mlp = Observer(layer.mlp)
    buffer = layer.mlp.largest
    prove(model)
    assert layer.mlp.largest is buffer
    assert buffer.item() == 0
