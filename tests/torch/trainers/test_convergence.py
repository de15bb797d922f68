"""Each family trains alike with and without `enable_packing`: every loss, and the last weights."""

import numpy as np
import pytest

from tests.helpers import need

torch, _ = need("torch"), need("transformers")
from arrowpack.torch import enable_packing, packing_report  # noqa: E402
from arrowpack.torch.engine import costs  # noqa: E402
from arrowpack.torch.internals import noise_settings  # noqa: E402
from tests.torch.families import VISION, quantised_model, tiny_model, with_lora  # noqa: E402
from tests.torch.padded import padded, with_labels  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
STEPS, ACCUMULATION = 30, 2
TOLERANCE = 1e-4
FAMILIES = {
    "llama": "Causal",
    "gpt2": "Causal",
    "gemma2": "Causal",
    "gpt_oss": "Causal",
    "qwen3_moe": "Causal",
    "deepseek_v3": "Causal",
    "qwen3_next": "Causal",
    "qwen3_5_text": "Causal",
    "lfm2": "Causal",
    "mamba2": "Causal",
    "bert": "Encoders",
    "modernbert": "Encoders",
    "qwen2_vl": VISION,
}
MAX_NORMS = {"qwen3_next": 1.0, "qwen3_5_text": 0.7}
"""Without clipping, a change of 1e-7 in its first weights changes its last losses by 0.5."""
CHANGES = {"qwen3_next": {"num_experts": 4, "num_experts_per_tok": 4}}
"""With a choice of experts, rounding decides a near tie, and moves its last losses by 0.009."""


def batches(model):
    """Four rows of mixed lengths, three of which start alike. The side of the padding changes."""
    random = np.random.default_rng(0)
    for number in range(STEPS * ACCUMULATION):
        prompt, *rest = (random.integers(5, 30, n).tolist() for n in random.integers(2, 12, 5))
        rows = [prompt + rest[0], rest[1], prompt + rest[2], prompt + rest[3]]
        yield with_labels(padded(model, "left" if number % 3 == 2 else "right", rows))


def own_loss(model, batch):
    return model(**batch).loss


@torch.no_grad()
def mean_loss(model):
    return np.mean([own_loss(model, batch).item() for batch in batches(model)])


def train(model, max_norm, loss_of=own_loss):
    model.activation_checkpointing_enable({"use_reentrant": False})
    optimizer, losses = torch.optim.SGD(model.train().parameters(), 0.02, momentum=0.5), []
    for number, batch in enumerate(batches(model), 1):
        loss = loss_of(model, batch)
        (loss / ACCUMULATION).backward()
        losses.append(loss.detach())
        if number % ACCUMULATION == 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
            optimizer.step()
            optimizer.zero_grad()
    return torch.stack(losses)


def load(family):
    model = tiny_model(family, FAMILIES[family], **CHANGES.get(family, {}))
    for settings, name in list(noise_settings(model)):
        settings[name] = 0.0
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_thirty_steps(family, monkeypatch):
    monkeypatch.setattr(costs, "is_worth_packing", lambda *_: True)
    plain, model = load(family), enable_packing(load(family))
    first = torch.nn.utils.parameters_to_vector(plain.parameters())
    max_norm = MAX_NORMS.get(family, float("inf"))
    untrained = mean_loss(plain)
    expected = train(plain, max_norm)
    torch.testing.assert_close(train(model, max_norm), expected, atol=2 * TOLERANCE, rtol=0)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=TOLERANCE, rtol=0)
    assert mean_loss(plain) < untrained
    assert (torch.nn.utils.parameters_to_vector(plain.parameters()) - first).abs().max() > 0.01
    report = packing_report(model)
    assert report.computed <= report.tokens < report.cells


def test_thirty_steps_of_qlora(monkeypatch):
    """The layers compute in bfloat16, so the two runs differ by its rounding."""
    monkeypatch.setattr(costs, "is_worth_packing", lambda *_: True)
    plain, model = (with_lora(quantised_model("llama")) for _ in range(2))

    def adapters(one):
        return torch.cat([weight.flatten() for weight in one.parameters() if weight.requires_grad])

    first = adapters(plain)
    expected = train(plain, 1.0)
    torch.testing.assert_close(train(enable_packing(model), 1.0), expected, atol=0.05, rtol=0)
    assert (adapters(model) - adapters(plain)).norm() < 0.1 * (adapters(plain) - first).norm()
    assert expected[-10:].mean() < expected[:10].mean()
    report = packing_report(model)
    assert report.computed <= report.tokens < report.cells
