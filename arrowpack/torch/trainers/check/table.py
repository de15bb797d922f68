"""The result of a check, as Markdown."""

from __future__ import annotations

import platform
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from arrowpack.torch import internals
from arrowpack.torch.trainers.check.comparison import Comparison, Measurement

_LIBRARIES = "arrowpack", "torch", "transformers", "accelerate", "trl", "peft"
_MIB = 1 << 20


def table_of(trainer: Any, result: Comparison) -> str:
    tables = [_markdown(["Setting", "Value"], _settings(trainer, result))]
    if result.packed:
        tables.append(_markdown(["One batch", "Without packing", "With packing"], _costs(result)))
    if result.gaps:
        rows = [[gap.name, f"{gap.found:.2e}", f"{gap.limit:.2e}"] for gap in result.gaps]
        tables.append(_markdown(["Gap in", "Found", "Rounding explains up to"], rows))
    return "\n\n".join(tables)


def _settings(trainer: Any, result: Comparison) -> list[list[str]]:
    model = internals.pretrained_in(trainer.model) or trainer.model
    weights = list(trainer.model.parameters())
    trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    total = sum(weight.numel() for weight in weights)
    dtypes = sorted({str(weight.dtype).removeprefix("torch.") for weight in weights})
    mixed = trainer.accelerator.mixed_precision
    libraries = [sys.modules[name] for name in _LIBRARIES if sys.modules.get(name)]
    rows = [
        ["Device", _device_of(trainer)],
        ["Versions", ", ".join(f"{each.__name__} {each.__version__}" for each in libraries)],
        ["Trainer", type(trainer).__name__],
        ["Model", f"{type(model).__name__}; {trained:,} of {total:,} weights are trained"],
        ["Precision", f"weights in {' and '.join(dtypes)}; mixed precision: {mixed}"],
    ]
    if result.packed and result.packed.report.kernels:
        kernels = ", ".join(result.packed.report.kernels)
        rows.append(["Attention", f"{internals.backend_of(model)}; with packing: {kernels}"])
    if result.packed:
        report = result.packed.report
        packed_calls = report.calls - sum(report.skipped.values())
        rows.append(["Packed calls", f"{packed_calls} of {report.calls}"])
    if internals.has_compiled_parts(trainer.model_wrapped):
        rows.append(["torch.compile", "off during the check"])
    return rows


def _device_of(trainer: Any) -> str:
    device = trainer.accelerator.device
    backend = torch.get_device_module(device)
    if hasattr(backend, "get_device_name"):
        name = str(backend.get_device_name(device))
    elif device.type == "cpu":
        name = f"CPU ({platform.machine()}), threads: {torch.get_num_threads()}"
    else:
        name = device.type
    ranks = trainer.accelerator.num_processes
    return name if ranks == 1 else f"{name}; {ranks} ranks, with the costs of the first"


def _costs(result: Comparison) -> list[list[str]]:
    def memory(way: Measurement) -> str:
        return "unknown" if way.peak_bytes is None else f"{way.peak_bytes / _MIB:,.1f} MiB"

    cells: dict[str, Callable[[Measurement], str]] = {
        "Loss": lambda way: f"{way.loss:.7g}",
        "Computed tokens": lambda way: f"{way.report.computed:,}",
        "Forward and backward": lambda way: f"{way.seconds * 1000:,.1f} ms",
        "Peak memory above the weights": memory,
    }
    ways = result.unpacked, result.packed
    return [[name, *(cell(way) if way else "-" for way in ways)] for name, cell in cells.items()]


def _markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width for width in widths]
    lines = (" | ".join(map(str.ljust, row, widths)) for row in (header, rule, *rows))
    return "\n".join(f"| {line} |" for line in lines)
