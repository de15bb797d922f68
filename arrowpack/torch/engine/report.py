"""Counting what `enable_packing` did with each call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from arrowpack.errors import warn
from arrowpack.torch import internals
from arrowpack.torch.engine.host import Host
from arrowpack.torch.engine.layout import Layout
from arrowpack.torch.engine.wrapper import handler_of

_CALLS_BEFORE_WARNING = 8
_TREES = (
    "Tree packs had already left out their shared prefixes, so that saving is not in these counts. "
    "The report of the job that made the packs has it."
)


@dataclass(frozen=True)
class PackingReport:
    """What `enable_packing` has done in this process. `packing_report` returns it.

    `str(report)` is a short summary.

    Attributes:
        calls: The forward calls. Those of arrowpack's own test, the second pass of gradient
            checkpointing, and the steps of `generate` don't count.
        cells: The tokens in the batches of those calls, with padding.
        tokens: The tokens in those batches, without padding.
        computed: The tokens that went through the layers. A call that runs without packing adds all
            its tokens, with padding.
        kernels: For each attention kernel, how many calls used it.
        skipped: For each reason, how many calls ran without packing.
        notes: Other reasons why less work was saved than is possible, in a trainer or in calls that
            were packed. For tree packs, a note says that their saving is not counted here.
    """

    calls: int = 0
    cells: int = 0
    tokens: int = 0
    computed: int = 0
    kernels: dict[str, int] = field(default_factory=dict)
    skipped: dict[str, int] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        if not self.calls:
            return "\n".join(["Calls: 0. The model hasn't run since enable_packing.", *self.notes])
        share = self.computed / max(self.cells, 1)
        padding = self.cells - self.tokens
        lines = [
            f"Calls: {self.calls:,}. Computed {self.computed:,} of {self.cells:,} tokens "
            f"({share:.0%}). The batches held {self.tokens:,} real tokens "
            f"and {padding:,} of padding."
        ]
        lines += (f"Calls with {name}: {calls:,}." for name, calls in self.kernels.items())
        lines += (f"Calls without packing: {calls:,}. {why}" for why, calls in self.skipped.items())
        return "\n".join([*lines, *self.notes])


class Totals:
    """The running counts of one model."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        """The fields of `PackingReport` that are numbers."""
        self.kernels: Counter[str] = Counter()
        self.skipped: Counter[str] = Counter()
        self.notes: set[str] = set()
        self._missed: Counter[str] = Counter()
        """The part of `skipped` that might have been faster."""
        self._has_warned = False

    @internals.uncompiled
    def add_packed(self, layout: Layout) -> None:
        if internals.is_in_backward_pass():
            return
        cells = layout.shape[0] * layout.shape[1]
        self.counts.update(calls=1, cells=cells, tokens=layout.tokens, computed=layout.size)
        self.kernels.update(layout.kernels)
        if layout.is_tree:
            self.notes.add(_TREES)

    def add_ordinary(
        self, given: Mapping[str, Any], host: Host, reason: str, could_save_time: bool
    ) -> None:
        if internals.is_in_backward_pass():
            return
        cells, tokens = _cells_and_tokens(given, host)
        self.counts.update(calls=1, cells=cells, tokens=tokens, computed=cells)
        self.skipped[reason] += 1
        self._missed[reason] += could_save_time
        calls = self.counts["calls"]
        missed = self._missed.total()
        if calls >= _CALLS_BEFORE_WARNING and 2 * missed > calls and not self._has_warned:
            self._has_warned = True
            [(commonest, _)] = self._missed.most_common(1)
            warn(
                f"enable_packing saved nothing in {missed} of {calls} calls. {commonest} "
                "packing_report(model) has all reasons."
            )


def totals_of(module: torch.nn.Module) -> Totals | None:
    """The counts to which a call of this module adds. None in a trial, or without a patch."""
    handler = handler_of(module)
    return getattr(handler, "totals", None) if handler and handler.is_active else None


def report_of(totals: Sequence[Totals], notes: Sequence[str] = ()) -> PackingReport:
    counts, kernels, skipped = (
        sum((getattr(model_totals, name) for model_totals in totals), Counter[str]())
        for name in ("counts", "kernels", "skipped")
    )
    reasons = dict(skipped.most_common())
    notes = [*notes, *sorted({note for model_totals in totals for note in model_totals.notes})]
    return PackingReport(**counts, kernels=dict(kernels), skipped=reasons, notes=tuple(notes))


def _cells_and_tokens(given: Mapping[str, Any], host: Host) -> tuple[int, int]:
    if given.get("input_ids") is not None:
        shape = given["input_ids"].shape
    elif given.get("inputs_embeds") is not None:
        shape = given["inputs_embeds"].shape[:-1]
    else:
        return 0, 0
    mask = given.get("attention_mask")
    if isinstance(mask, torch.Tensor) and mask.ndim == len(shape) and not mask.is_meta:
        return shape.numel(), int(np.count_nonzero(host[mask][..., -shape[-1] :]))
    return shape.numel(), shape.numel()
