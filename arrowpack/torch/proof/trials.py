"""A few sequences and their outputs alone, to compare collators with."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch

from arrowpack.core.columns.schema import POSITION_IDS, SEQ_LENGTHS, added_name
from arrowpack.errors import ArrowpackError, InvalidValueError
from arrowpack.torch.collate.batching.batch import make_batch
from arrowpack.torch.collate.batching.recipe import Recipe
from arrowpack.torch.collate.batching.rows import PackedRows
from arrowpack.torch.collate.batching.vision import TOKEN_TYPES, Array
from arrowpack.torch.proof.images import MediaExample
from arrowpack.torch.proof.probe import Crash, Probe, Problem, crash, errors

Collate = Callable[[list[dict[str, Any]]], Mapping[str, Any]]
Inputs = Mapping[str, Array]
"""What the model takes for one sequence."""

_PACKS = ((5, 17, 3), (4, 9))
"""The lengths in each probe pack. Some pass the shortened windows, and none starts on a chunk."""
_TARGETS = ((8, 11, 4), (3, 13))
_WATCHED = (1, 4)
LONGEST = 1
"""The sequence on which settings are tried."""
_TOKEN_COLUMNS = ("input_ids", "labels", "token_type_ids", TOKEN_TYPES)


class IsolationError(InvalidValueError):
    """A packed sequence doesn't get the output that it gets alone."""


class Trial:
    """Packs of sequences, each of which must get the output that it gets alone."""

    def __init__(self, probe: Probe, packs: Sequence[Sequence[Inputs]]) -> None:
        self.probe = probe
        self._packs = packs
        self.sequences = list(chain(*packs))
        self.columns = {name for inputs in self.sequences for name in inputs}
        self.alone = [probe.run(inputs)[0] for inputs in self.sequences]
        self.twin: Trial | None = None
        """The same trial in float32, which must pass too."""

    def _again(self) -> Trial:
        """The same trial, on the model as it is now."""
        trial = copy.copy(self)
        trial.alone = [self.probe.run(inputs)[0] for inputs in self.sequences]
        return trial

    def is_sensitive(self) -> bool:
        """Whether outputs depend on earlier tokens. If not, no leak would show."""
        inputs = self.sequences[LONGEST]
        right = self.alone[LONGEST]
        ids = inputs["input_ids"].copy()
        ids[0, :-1] = self.probe.tokens(ids.size - 1)
        last = self.probe.run({**inputs, "input_ids": ids})[0, -1]
        return not right.isnan().any() and bool(errors(last, right[-1]) > 1e-5)

    def problem(self, collator: Recipe | Collate) -> Problem | None:
        """What is wrong with such batches, in evaluation or in training mode."""
        problem = self.twin.problem(collator) if self.twin else None
        if problem and not (isinstance(problem, Crash) and _has_boundaries(collator)):
            return problem
        collate = self._for_probe(collator) if isinstance(collator, Recipe) else collator
        return self.probe.in_both_modes(
            lambda: (self._again() if self.probe.model.training else self)._problem(collate)
        )

    def reads_numbered_masks(self) -> bool:
        """Whether two sequences in one row stay apart under a mask of 1s and 2s."""
        ids = torch.tensor(self.sequences[LONGEST]["input_ids"], device="cpu")
        cells = torch.arange(ids.shape[1], device="cpu")[None]
        is_second = cells >= 7
        batch = {"input_ids": ids, "attention_mask": 1 + is_second.long()}
        batch["position_ids"] = cells - 7 * is_second
        return not self.probe.depends(batch, is_second, ~is_second, "input_ids")

    def _problem(self, collate: Collate) -> Problem | None:
        name = self.probe.name
        batch = collate([_row(pack, self.columns) for pack in self._packs])
        places = self._places(batch, self.probe.output_column)
        try:
            output = self.probe.run(batch)
            fault = self._fault(collate, batch)
        except (torch.OutOfMemoryError, IsolationError):
            raise
        except Exception as error:
            return crash(name, error)
        gap = max(
            self.probe.typical(errors(output[at], alone))
            for at, alone in zip(places, self.alone, strict=True)
        )
        if not fault and gap > self.probe.tolerance:
            return Problem(
                f"the output of {name} for a sequence differs by {100 * gap:.2g}% from the same "
                "sequence alone. Its positions, window, padding or direction of attention is wrong"
            )
        return fault

    def _fault(self, collate: Collate, batch: Mapping[str, Any]) -> Problem | None:
        """A problem that is too small for the comparison of outputs to find."""
        return self._leak(batch, "input_ids", "input_ids")

    def _leak(self, batch: Mapping[str, Any], column: str, cells_of: str) -> Problem | None:
        """Whether the watched sequences depend on what the others have in a column."""
        outputs = self._places(batch, self.probe.output_column)
        inputs = self._places(batch, cells_of)
        others = [number for number in range(len(inputs)) if number not in _WATCHED]
        if self.probe.depends(batch, outputs[[*_WATCHED]].any(0), inputs[others].any(0), column):
            name = self.probe.name
            return Problem(f"a sequence sees the others in its batch, so {name} leaks tokens")
        return None

    def _places(self, batch: Mapping[str, Any], column: str) -> torch.Tensor:
        """For each sequence, a mask of where it is in the batch."""
        return torch.stack([_find(inputs[column][0], batch, column) for inputs in self.sequences])

    def _for_probe(self, recipe: Recipe) -> Collate:
        """The recipe's collator, with the short windows, and without what the rows lack."""
        inputs = recipe.inputs
        shortened = self.probe.shortened
        if inputs is not None:
            decoder = inputs.decoder
            inputs = replace(
                inputs,
                layers=shortened(inputs.layers, recipe.settings.causal),
                decoder=decoder and replace(decoder, layers=shortened(decoder.layers, True)),
            )
        keep = [name for name in recipe.settings.keep if name in self.columns]
        adapted = Recipe(replace(recipe.settings, keep=keep, seq_length=None), recipe.form, inputs)
        return lambda rows: make_batch(PackedRows(rows), adapted)[0]


def _has_boundaries(collator: Recipe | Collate) -> bool:
    """Recurrent layers take them only with GPU kernels, so a twin on the CPU raises an error."""
    form = collator.form if isinstance(collator, Recipe) else None
    return getattr(form, "seq_idx", False) or getattr(form, "boundaries", False)


class Seq2SeqTrial(Trial):
    def _fault(self, collate: Collate, batch: Mapping[str, Any]) -> Problem | None:
        fault = super()._fault(collate, batch)
        if "decoder_input_ids" in batch:
            fault = fault or self._leak(batch, "decoder_input_ids", "labels")
        return fault or self._fixed_positions(collate)

    def _fixed_positions(self, collate: Collate) -> Problem | None:
        """Copies of a one-token sequence have equal outputs, unless their cells matter.

        Attention to one token rounds nothing, so this finds BART's positions in any precision.
        """
        inputs = {name: values[:, :1] for name, values in self.sequences[0].items()}
        batch = collate([_row([inputs] * 6, self.columns)])
        outputs = self.probe.run(batch)[batch["labels"] >= 0]
        if errors(outputs[1:], outputs[:-1]).min() > 1e-4:
            return Problem(f"the positions of {self.probe.name} don't restart for each sequence")
        return None


class MediaTrial(Trial):
    """A trial with images or videos. To save memory, it leaves leaks to the trial on text."""

    def __init__(self, probe: Probe, example: MediaExample) -> None:
        # Two images touch at a boundary, and a text lies between those of the two packs.
        first, second, third = (example.sequence(probe, *text) for text in ((3, 0), (0, 5), (2, 4)))
        text = {name: np.zeros((1, 7), np.int64) for name in first if name in _TOKEN_COLUMNS}
        text["input_ids"][0] = probe.tokens(7)
        super().__init__(probe, [[first, second], [text, third]])
        self.name = example.modality.name

    def problem(self, collator: Recipe | Collate) -> Problem | None:
        try:
            problem = super().problem(collator)
        except ArrowpackError as error:
            problem = Crash(f"it fails: {str(error).rstrip('.')}")
        return problem and replace(problem, text=f"on {self.name}s, {problem}")

    def _fault(self, collate: Collate, batch: Mapping[str, Any]) -> Problem | None:
        dropped = sorted(self.columns - {*batch, *_TOKEN_COLUMNS})
        return Problem(f"the batch lacks {dropped[0]!r}") if dropped else None


def text_trial(probe: Probe) -> Trial:
    streams = {"input_ids": _PACKS} | ({"labels": _TARGETS} if probe.is_seq2seq else {})
    return (Seq2SeqTrial if probe.is_seq2seq else Trial)(probe, _random_packs(probe, streams))


def _random_packs(
    probe: Probe, streams: Mapping[str, Sequence[Sequence[int]]]
) -> list[list[Inputs]]:
    packs: list[list[Any]] = [[{} for _ in pack] for pack in _PACKS]
    for name, lengths in streams.items():
        tokens = iter(probe.tokens(sum(chain(*lengths))))
        for inputs, length in zip(chain(*packs), chain(*lengths), strict=True):
            inputs[name] = np.fromiter(tokens, np.int64, length)[None]
    return packs


def _row(pack: Sequence[Inputs], columns: set[str]) -> dict[str, Any]:
    """The packed row, as `arrowpack.pack` makes it."""
    row: dict[str, Any] = {}
    for name in sorted(columns):
        if name not in _TOKEN_COLUMNS:
            row[name] = [inputs.get(name) for inputs in pack]
            continue
        parts = [inputs[name][0].tolist() for inputs in pack]
        row[name] = list(chain(*parts))
        if name in ("input_ids", "labels"):
            positions = [position for part in parts for position in range(len(part))]
            for added, values in {SEQ_LENGTHS: [*map(len, parts)], POSITION_IDS: positions}.items():
                row[added if name == "input_ids" else added_name(name, added)] = values
    return row


def _find(ids: Array, batch: Mapping[str, Any], column: str) -> torch.Tensor:
    cells = batch.get(column, torch.empty(0, 0))
    if cells.shape[1] >= len(ids):
        for row, start in (cells.unfold(1, len(ids), 1) == cells.new_tensor(ids)).all(-1).nonzero():
            place = torch.zeros_like(cells, dtype=torch.bool)
            place[row, start : start + len(ids)] = True
            return place
    raise IsolationError(f"The collator changes or drops {column!r}, so it can't be checked.")
