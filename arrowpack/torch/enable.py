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
    """Make a transformers model skip padding, and compute each shared prefix only once.

    Each sequence of a pack attends only to itself. Outputs keep their shape. On real tokens, they
    keep their values and gradients, though dropout draws other random numbers. A call runs without
    packing if it can't be packed, or if its output on padding is read. `packing_report` says what
    happened.

    Packing is first tested on the model. If that test fails, you get a warning, and no call is
    packed. The command `arrowpack run` calls this function on each trainer of a script.

    Args:
        model: A model or a `transformers.Trainer`. It is changed in place. The model may have any
            head, and may be inside a wrapper such as PEFT's. For a trainer, all its models are
            changed, and training ends with the report. Padding that the trainer's loss reads is
            still computed. The rollouts of a prompt stay in one micro-batch, where that changes no
            gradient.
        share_prefixes: In a causal model, if several sequences of a batch start with the same
            tokens, compute those tokens once. The sequences then share the dropout of those tokens.
        check: Only for a trainer. Before the first step changes a weight, run its batch through the
            trainer's loss with and without packing, and print a table. Raise an error if the
            gradients differ by more than rounding explains. Otherwise the run goes on unchanged.

    Returns:
        The model or the trainer that you passed.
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
    """Undo `enable_packing`. The guard that `Collator.for_model` added stays.

    `arrowpack run` then leaves the model or the trainer alone, even if it was never enabled.

    Args:
        model: A model or a `transformers.Trainer`. It is changed in place.

    Returns:
        The model or the trainer that you passed.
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
    """Report how much work `enable_packing` has saved, and why it didn't save more.

    Args:
        model: A model or a `transformers.Trainer` on which packing is enabled.

    Returns:
        A `PackingReport`. Print it for a short summary.
    """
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
