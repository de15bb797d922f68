"""Running a model's head and its loss on the packed row too.

The whole model then gets the packed call, through its own `shift_labels`. A shared token that has a
target in several sequences passes the head once for each.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from arrowpack.torch import internals
from arrowpack.torch.engine.gather import repeat_rows
from arrowpack.torch.engine.host import Host
from arrowpack.torch.engine.layout import Layout
from arrowpack.torch.engine.packed import packed_in
from arrowpack.torch.engine.reads import LABELS, ignored_label, is_predicting
from arrowpack.torch.engine.wrapper import Call
from arrowpack.torch.pickles import restore


def is_plain_call(call: Call) -> bool:
    """Whether only the code that the proof ran will see the backbone's output."""
    given = call.given
    kept = given.get("logits_to_keep")
    shape = getattr(given.get("input_ids"), "shape", None)
    return (
        internals.has_stock_head(call.module, call.ordinary)
        and not internals.adds_router_loss(call.module, given)
        and (kept is None or (isinstance(kept, int) and kept == 0))
        and all(given.get(name) is None or given[name].shape == shape for name in LABELS)
    )


def add_rows(layout: Layout, given: Mapping[str, Any], host: Host) -> None:
    """For each row of the head, the token that it reads and the cell whose target it has."""
    if given.get("labels") is None or layout.size == layout.tokens:
        return
    cells = np.flatnonzero(is_predicting(given, host, causal=True))
    tokens = layout.arrays["cells"][cells]
    targets = layout.arrays["sources"].copy()
    targets[tokens] = cells
    is_extra = targets[tokens] != cells
    layout.arrays["targets"] = np.append(targets, cells[is_extra])
    if is_extra.any():
        layout.arrays["head_rows"] = np.append(np.arange(layout.size), tokens[is_extra])


def packed_labels(layout: Layout, given: Mapping[str, Any], causal: bool) -> dict[str, Any]:
    """The arguments that replace the caller's labels."""
    labels, shifted = (given.get(name) for name in LABELS)
    if labels is None:
        return {}
    if not causal:
        return {"labels": layout.pack(labels)}
    if shifted is None:
        shifted = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=ignored_label(given))
    cells = "targets" if "targets" in layout.arrays else "sources"
    return dict.fromkeys(LABELS, layout.select(cells, shifted.flatten())[None])


class HeadRows:
    """A hook on the backbone, which repeats each token that has several targets.

    `logits_to_keep` could do that, but would sum the gradients in the model's precision.
    """

    def __call__(self, _backbone: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        packed = packed_in(args, kwargs)
        if packed is not None and packed.head_rows is not None:
            row = output["last_hidden_state"].squeeze(0)
            output["last_hidden_state"] = repeat_rows(row, packed.head_rows.to(row.device))[None]

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, ("head rows",)
