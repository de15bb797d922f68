"""Running a model's head and its loss on the packed row too.

The whole model then gets the packed call, through its own `shift_labels` and `logits_to_keep`. A
shared token that has a target in several sequences passes the head once for each.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from arrowpack.options import IGNORE_INDEX
from arrowpack.torch import internals
from arrowpack.torch.engine.host import Host
from arrowpack.torch.engine.layout import Layout
from arrowpack.torch.engine.reads import LABELS, is_predicting
from arrowpack.torch.engine.wrapper import Call


def is_plain_call(call: Call, backbone: torch.nn.Module) -> bool:
    """Whether only the code that the proof ran will see the backbone's output."""
    given = call.given
    kept = given.get("logits_to_keep")
    shape = getattr(given.get("input_ids"), "shape", None)
    return (
        internals.has_stock_head(call.module, call.ordinary, backbone)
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
        shifted = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)
    cells = "targets" if "targets" in layout.arrays else "sources"
    found = dict.fromkeys(LABELS, layout.select(cells, shifted.flatten())[None])
    if "head_rows" in layout.arrays:
        found["logits_to_keep"] = layout.on(labels.device)["head_rows"]
    return found
