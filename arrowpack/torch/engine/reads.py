"""Finding out whether something reads a batch's padding, which a packed call doesn't compute.

A read that the call's arguments show sends it to the ordinary path. Under a trainer, a
`PaddingJudge` finds the others. In the user's own loop, they show only in the backward pass, and
are an error.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from arrowpack.options import IGNORE_INDEX
from arrowpack.torch import internals
from arrowpack.torch.engine.host import Host
from arrowpack.torch.engine.sequences import CantPackError
from arrowpack.torch.engine.wrapper import Call, argument_names
from arrowpack.util.arrays import Ints

LABELS = "labels", "shift_labels"


class OuterCall(NamedTuple):
    """The outermost module of a call, and its arguments."""

    model: Any
    given: Mapping[str, Any]
    host: Host


OnPadding = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]
"""It gets the rows of an output, the numbers of those that are padding, and the packed rows."""


class Recording(Protocol):
    """The packed output of one call. With it, a trial needs no second run of the model."""

    def replay(self) -> Any:
        """A copy of the output, or None if the model must run."""

    def keep(self, output: Any) -> None: ...


class PaddingJudge(Protocol):
    @property
    def is_on_trial(self) -> bool:
        """Whether the call only serves to find out if its padding is read."""

    def permit(self, patch: Any, reader: OuterCall) -> OnPadding:
        """What to do with the padding of a call's outputs. It may raise `CantPackError`."""

    def recording_of(self, call: Call) -> Recording | None: ...


def ignored_label(given: Mapping[str, Any]) -> int:
    """The label that the call's loss skips. transformers passes `ignore_index` on to it."""
    return int(given.get("ignore_index", IGNORE_INDEX))


def is_predicting(given: Mapping[str, Any], host: Host, causal: bool) -> NDArray[np.bool_]:
    """For each cell, whether the loss reads it."""
    shifted = given.get("shift_labels")
    labels = given["labels"] if shifted is None else shifted
    is_target: NDArray[np.bool_] = host[labels] != ignored_label(given)
    if causal and shifted is None:
        return np.pad(is_target[:, 1:], ((0, 0), (0, 1)))
    return is_target


def require_unread_padding(
    reader: OuterCall, backbone: Any, causal: bool, ids: Ints, is_masked: NDArray[np.bool_]
) -> None:
    pad = getattr(internals.text_config(backbone), "pad_token_id", None)
    pools = internals.has_pooling_head(reader.model)
    if "start_positions" in argument_names(reader.model):
        raise CantPackError("padding, which its head reads in a softmax over the row")
    shapes = {getattr(reader.given.get(name), "shape", None) for name in LABELS}
    has_labels = shapes - {None} == {ids.shape}
    if has_labels and (is_predicting(reader.given, reader.host, causal) & is_masked).any():
        raise CantPackError(
            "labels that are predicted from padding", "Set those to -100, or pad on the right."
        )
    if causal and pools:
        last = ids.shape[1] - 1 - (ids != pad)[:, ::-1].argmax(axis=1)
        if is_masked[np.arange(len(ids)), last].any():
            raise CantPackError(
                "padding in the cell that its head reads", "Pad with config.pad_token_id."
            )
    if causal:
        return
    if is_masked[:, 0].any() and (pools or getattr(backbone, "pooler", None) is not None):
        raise CantPackError("padding in the cell that its head reads", "Pad on the right.")
    if (ids[is_masked] != (pad or 0)).any():
        raise CantPackError(
            "masked cells with other ids than config.pad_token_id, which may be read"
        )


def has_gradient(gradient: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Whether a gradient isn't 0 in these rows. The answer stays on the device."""
    by_row = gradient.detach().reshape(len(gradient), -1)
    largest = torch.maximum(by_row.amax(1), -by_row.amin(1))[rows]
    # NaN passes: under loss scaling, it is what a mask makes of an overflow.
    return (largest > torch.finfo(torch.float32).tiny).any()


def watch_padding(cells: torch.Tensor, padding: torch.Tensor) -> None:
    """Refuse a gradient in these rows of an output."""

    def check(gradient: torch.Tensor | None) -> None:
        if gradient is None:
            return
        internals.assert_on_device(
            ~has_gradient(gradient, padding),
            "The loss reads outputs on padding, which enable_packing doesn't compute. Mask them. "
            "With padding on the left, set the label of each first token to -100 too, or pad on "
            "the right. Or call enable_packing(trainer), which computes padding that is read.",
        )

    cells.register_hook(check)  # type: ignore[no-untyped-call, unused-ignore]
