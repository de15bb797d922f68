"""Running a model's calls without packing. It uses no part of the engine, which it must check.

A padded batch goes to the unchanged model as it is. In a batch of packs or tree packs, the
backbone gets a padded row for each whole sequence. Its outputs go back to the cells of the packs,
so the head and the trainer's loss see the shapes that they expect:

    input_ids      S S Q a   Q c   R e        S S Q a
    position_ids   0 1 2 3   2 3   0 1   -->  S S Q c  -->  the backbone  -->  S S Q a   Q c   R e
                                              R e . .
"""

from __future__ import annotations

import threading
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from arrowpack.torch import internals
from arrowpack.torch.collate.batching.forms import BOUNDARIES
from arrowpack.torch.collate.batching.trees import IS_TREE, TreeIds
from arrowpack.torch.engine.wrapper import Call

_OF_PACKS = {*BOUNDARIES, "seq_idx", "attention_mask"}


class _OpenCall(threading.local):
    """The outermost call of a model in this thread. `DataParallel` has a thread for each device."""

    is_open = False
    rows: PaddedRows | None = None


class Unpacker:
    """It handles the calls of one model, in place of that model's `Patch`."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.computed = 0
        """The cells that have gone through the backbone."""
        self._backbone = internals.backbone_of(model)
        self._outer = _OpenCall()

    @property
    def is_in_call(self) -> bool:
        return self._outer.is_open

    def handle(self, call: Call) -> Any:
        if self.is_in_call:
            return self._run(call, call.given)
        given = dict(call.given)
        is_tree = given.pop(IS_TREE, False) or isinstance(given.get("input_ids"), TreeIds)
        if is_tree:
            given["input_ids"] = given["input_ids"].as_subclass(Tensor)
        self._outer.rows = PaddedRows.of(given, is_tree)
        self._outer.is_open = True
        try:
            return self._run(call, given)
        finally:
            self._outer.is_open = False

    def _run(self, call: Call, given: dict[str, Any]) -> Any:
        if call.original is not self._backbone:
            return call.ordinary(**given)
        rows = self._outer.rows
        if rows is None:
            self._count(given)
            return call.ordinary(**given)
        inputs = rows.inputs(given, call.module)
        self._count(inputs)
        output = call.ordinary(**inputs)
        for name, value in list(output.items()):
            output[name] = rows.in_packs(value)
        if "pooler_output" in output:
            output["pooler_output"] = internals.pooler_output(call.module, output[0])
        return output.to_tuple() if given.get("return_dict") is False else output

    def _count(self, given: Mapping[str, Any]) -> None:
        if internals.is_in_backward_pass():
            return
        if given.get("input_ids") is not None:
            self.computed += given["input_ids"].numel()
        elif given.get("inputs_embeds") is not None:
            self.computed += given["inputs_embeds"].shape[:-1].numel()


class PaddedRows:
    """The sequences of a batch of packs, each in a row that is padded on the right."""

    def __init__(self, positions: Tensor, paths: list[Tensor], shape: torch.Size) -> None:
        self._positions = positions
        self._shape = shape
        sources = pad_sequence(paths, batch_first=True, padding_value=-1)
        self._sources = sources.to(positions.device)
        """For each cell of the padded rows, its cell in the flattened packs. -1 for padding."""
        places = torch.arange(sources.numel(), device="cpu").view_as(sources)
        is_token = sources >= 0
        first_places = places.new_full((shape.numel(),), sources.numel())
        first_places.scatter_reduce_(0, sources[is_token], places[is_token], "amin")
        self._places = first_places.to(positions.device)
        """For each cell of the packs, the first cell of the flattened rows that has its token."""

    @classmethod
    def of(cls, given: Mapping[str, Any], is_tree: bool) -> PaddedRows | None:
        """None if each row of the call is one sequence."""
        ids = given.get("input_ids")
        positions = given.get("position_ids")
        mask = given.get("attention_mask")
        if ids is None or positions is None or positions.shape[-1] != ids.shape[-1]:
            return None
        if isinstance(mask, Tensor) and mask.ndim == 2 and (mask != 1).any():
            return None
        if positions.ndim == 3 and len(positions) != 4 and (positions != positions[0]).any():
            return None  # images repeat positions, and only a fourth axis counts tokens
        counted = positions[0] if positions.ndim == 3 else positions
        paths = _paths(counted.expand(ids.shape).cpu(), is_tree)
        return cls(positions, paths, ids.shape) if len(paths) > len(ids) else None

    def inputs(self, given: Mapping[str, Any], backbone: Any) -> dict[str, Any]:
        """The arguments of the backbone, from those that it got for the packs."""
        inputs = {name: value for name, value in given.items() if name not in _OF_PACKS}
        for name, value in inputs.items():
            if isinstance(value, Tensor) and value.shape == self._shape:
                inputs[name] = self._in_rows(value, 0)
        pad = getattr(internals.text_config(backbone), "pad_token_id", None) or 0
        positions = self._positions.expand(*self._positions.shape[:-2], *self._shape)
        inputs["input_ids"] = self._in_rows(given["input_ids"], pad)
        inputs["position_ids"] = self._in_rows(positions, 0)
        inputs["attention_mask"] = (self._sources >= 0).long()
        return inputs | {"use_cache": False, "return_dict": True}

    def _in_rows(self, cells: Tensor, fill: int) -> Tensor:
        return cells.flatten(-2)[..., self._sources].masked_fill(self._sources < 0, fill)

    def in_packs(self, output: Any) -> Any:
        """An output of the backbone, in the shape of the packs."""
        if isinstance(output, tuple | list):
            return type(output)(map(self.in_packs, output))
        if not isinstance(output, Tensor):
            return output
        places = self._places.to(output.device)
        if output.ndim > 2 and output.shape[:2] == self._sources.shape:
            return output.flatten(0, 1)[places.view(self._shape)]
        if output.ndim == 2 and len(output) == self._sources.numel():  # a router's logits
            return output[places]
        return output


def _paths(positions: Tensor, is_tree: bool) -> list[Tensor]:
    """For each sequence, the numbers of its cells in the flattened batch."""
    depths = positions - positions.min()
    is_start = depths == 0
    if is_tree:
        is_start[:, 1:] = depths.diff() != 1
    is_start[:, 0] = True
    starts = is_start.flatten().nonzero().flatten().tolist()
    paths = [depths.new_empty(0, dtype=torch.int64)]
    for start, stop in pairwise([*starts, depths.numel()]):
        prefix = int(depths.flatten()[start]) if is_tree else 0
        paths.append(torch.cat([paths[-1][:prefix], torch.arange(start, stop, device="cpu")]))
    return paths[1:]
