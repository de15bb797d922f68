"""`packing_report`: what `enable_packing` has done."""

from __future__ import annotations

from typing import Any

import torch

from arrowpack.errors import InvalidTypeError, InvalidValueError
from arrowpack.torch.internals import is_trainer
from arrowpack.torch.model.patch import patch_of
from arrowpack.torch.model.totals import PackingReport, report_of


def packing_report(model: Any) -> PackingReport:
    """What `enable_packing` has saved on a model or on a trainer's, and why it didn't save more."""
    if is_trainer(model):
        from arrowpack.torch.trainers.trainer import callback_of, models_of

        if callback := callback_of(model):
            return callback.report()
        models = models_of(model)
    elif isinstance(model, torch.nn.Module):
        models = [model]
    else:
        raise InvalidTypeError(f"Expected a model or a trainer, not {type(model).__name__}.")
    totals = [patch.totals for patch in map(patch_of, models) if patch and patch.is_enabled]
    if not totals:
        raise InvalidValueError("This model has no report. Call enable_packing(model) first.")
    return report_of(totals)
