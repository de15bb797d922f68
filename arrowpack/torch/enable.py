"""`enable_packing`, `disable_packing` and `packing_report`."""

from __future__ import annotations

from typing import Any, TypeVar

import torch

from arrowpack.errors import InvalidTypeError, InvalidValueError
from arrowpack.torch.engine.patch import patch_of, patched
from arrowpack.torch.engine.report import PackingReport, report_of
from arrowpack.torch.internals import is_trainer, pretrained_in
from arrowpack.torch.trainers.opt_outs import opt_in, opt_out
from arrowpack.util.checks import boolean

Model = TypeVar("Model")


def enable_packing(model: Model, *, share_prefixes: bool = True, check: bool = False) -> Model:
    """Make the cost of a transformers model follow its real tokens, in any trainer.

    Padding is not computed, and each sequence of a pack attends only to itself. Outputs keep their
    shape, and their values and gradients on real tokens. A call that can't be packed, or in which
    padding is read, runs without packing. `packing_report` says what happened.

    This is first proved on the model. If the proof fails, it warns, and no call is packed.

    Args:
        model: With any head, bare or inside a wrapper such as PEFT's. It is changed in place. Or a
            `transformers.Trainer`, whose models are all changed. Padding that its loss reads is
            then computed. The rollouts of a prompt stay in one micro-batch, where that changes no
            gradient. Training ends with the report.
        share_prefixes: In a causal model, compute the tokens that several sequences of a batch
            start with only once. Those sequences then share the dropout of these tokens.
        check: Only for a trainer. Before the first step changes a weight, take its batch through
            the trainer's loss with and without packing, and print a table. Raise if the gradients
            differ by more than rounding explains. Otherwise the run goes on as it would have.
    """
    share_prefixes = boolean("share_prefixes", share_prefixes)
    check = boolean("check", check)
    if is_trainer(model):
        from arrowpack.torch.trainers.trainer import enable_trainer

        enable_trainer(model, share_prefixes, check)
        return model
    if not isinstance(model, torch.nn.Module) or pretrained_in(model) is None:
        raise InvalidTypeError(
            f"Expected a transformers model or Trainer, not {type(model).__name__}."
        )
    if check:
        raise InvalidValueError(
            "check=True needs a trainer's loss and batch, and a model has neither. Call "
            "enable_packing(trainer, check=True)."
        )
    opt_in(model)
    patched(model).start(model, share_prefixes)
    return model


def disable_packing(model: Model) -> Model:
    """Undo `enable_packing`, in place. The guard for the model's collators stays.

    `arrowpack run` then leaves the model or the trainer alone, even if it was never enabled.
    """
    if is_trainer(model):
        from arrowpack.torch.trainers.trainer import disable_trainer

        disable_trainer(model)
    elif not isinstance(model, torch.nn.Module):
        raise InvalidTypeError(f"Expected a torch model or a Trainer, not {type(model).__name__}.")
    elif patch := patch_of(model):
        patch.disable(model)
    opt_out(model)
    return model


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
