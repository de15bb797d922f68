"""Measures what the GPU's constants in `arrowpack/torch/engine/costs.py` estimate."""

from unittest import mock

import numpy as np
import torch

from arrowpack.torch import disable_packing, enable_packing
from arrowpack.torch.engine import costs
from benchmarks.gpu.card import IDS, Card
from benchmarks.measure import heading, row
from benchmarks.steps import padded

WIDTHS = 384, 1024, 4096
LENGTH = 256
SHARES = 1, 0.9, 0.75, 0.5, 0.25


def run(card: Card) -> None:
    break_even(card)
    one_more_call(card)


def break_even(card: Card) -> None:
    heading(
        "The gain of a step that is always packed. * marks those that `costs.py` packs",
        *("Width", "Cells", "Unchanged step"),
        *(f"{share:.0%} real" for share in SHARES),
    )
    for width in WIDTHS[: 1 if card.is_tiny else None]:
        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 12}
        heads = {"num_attention_heads": 4 * max(width // 512, 1), "num_key_value_heads": 4}
        plain = card.qwen(vocab_size=IDS, **sizes, **heads)
        packing = enable_packing(card.qwen(vocab_size=IDS, **sizes, **heads))
        for cells in (512,) if card.is_tiny else (512, 2048, 8192, 32768):
            if cells * width > 2048 * card.tokens:
                continue
            gains = []
            for share in SHARES:
                batch = mixed_rows(cells // LENGTH, share)
                theirs = card.measured(plain, [batch] * 2, passes=2).seconds / 2
                with mock.patch.object(costs, "is_worth_packing", return_value=True):
                    ours = card.measured(packing, [batch] * 2, passes=2).seconds / 2
                saved = int((batch["attention_mask"] == 0).sum())
                mark = "*" if costs.is_worth_packing(saved, cells, width, card.device) else ""
                gains.append(f"{theirs / ours:.2f}×{mark}")
            row(width, f"{cells:,}", f"{1000 * theirs:.1f} ms", *gains)
        disable_packing(packing)


def mixed_rows(count: int, share: float) -> dict[str, torch.Tensor]:
    """One full row, and others that bring the real tokens as near to this share as they can."""
    random = np.random.default_rng(0)
    rest = max(round(LENGTH * (share * count - 1) / (count - 1)), 1)
    return padded([random.integers(1, IDS, length) for length in [LENGTH] + [rest] * (count - 1)])


def one_more_call(card: Card) -> None:
    """A bucket costs one masked attention, forward and backward."""

    def seconds(length: int, calls: int) -> float:
        how = {"device": card.device, "dtype": card.dtype}
        rows = [torch.randn(4, 16, length, 128, **how).requires_grad_() for _ in range(3)]
        mask = torch.zeros(4, 1, length, length, **how)
        times = []
        for _ in range(3):
            started = card.clock()
            attend = torch.nn.functional.scaled_dot_product_attention
            torch.cat([attend(*rows, mask) for _ in range(calls)]).sum().backward()
            times.append(card.clock() - started)
        return min(times) / calls

    length = card.tokens // 8
    rate = 14 * 4 * 16 * length**2 * 128 / seconds(length, 2)
    host = seconds(8, 2 if card.is_tiny else 100)
    heading("One more bucket", "Host time", "Masked attention", "Their product", "`costs.py`")
    assumed = costs.cost_of_call(card.device)
    row(
        f"{1e6 * host:.0f} µs", f"{rate / 1e12:.0f} TFLOP/s", f"{host * rate:.1e}", f"{assumed:.1e}"
    )
