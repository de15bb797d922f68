"""`enable_packing` and `disable_packing`. transformers is imported only when they are called."""

from __future__ import annotations

from typing import TypeVar

import torch

from arrowpack.errors import InvalidTypeError, import_extra, warn
from arrowpack.torch.batching.link import PACKING
from arrowpack.torch.checking.probe import pretrained_in
from arrowpack.torch.checking.trials import Problem
from arrowpack.util.checks import boolean

Model = TypeVar("Model", bound=torch.nn.Module)


def enable_packing(model: Model, *, share_prefixes: bool = True) -> Model:
    """Make the cost of a transformers model follow its real tokens, in any trainer.

    Padding is not computed, and each sequence of a pack attends only to itself. Outputs keep their
    shape, and their values and gradients on real tokens. On padding, hidden states are 0. A call
    that can't be packed, such as one with images, takes the ordinary path.

    This is first proved on the model. If that fails, it warns and leaves the model as it was.

    Args:
        model: With any head, bare or inside a wrapper such as PEFT's. It is changed in place.
        share_prefixes: In a causal model, compute the tokens that several sequences of a batch
            start with only once. Those sequences then share the dropout of these tokens.
    """
    import_extra("transformers", "text")
    from arrowpack.torch.model.packing import Packing, backbone_of
    from arrowpack.torch.model.proof import prove

    share_prefixes = boolean("share_prefixes", share_prefixes)
    if not isinstance(model, torch.nn.Module) or (inner := pretrained_in(model)) is None:
        raise InvalidTypeError(f"Expected a transformers model, not {type(model).__name__}.")
    rules = prove(disable_packing(model), share_prefixes)
    if isinstance(rules, Problem):
        warn(
            f"enable_packing leaves {type(inner).__name__} as it was, because {rules}. Its results "
            "stay right, but training is no faster."
        )
    else:
        Packing(backbone_of(model), rules)
    return model


def disable_packing(model: Model) -> Model:
    """Undo `enable_packing`, in place."""
    if not isinstance(model, torch.nn.Module):
        raise InvalidTypeError(f"Expected a torch model, not {type(model).__name__}.")
    for module in model.modules():
        if packing := vars(module).get(PACKING):
            packing.remove(module)
    return model
