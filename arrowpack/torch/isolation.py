"""`check_isolation`: proving on a model that packed sequences don't affect each other."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from arrowpack.columns.schema import POSITION_IDS, SEQ_LENGTHS
from arrowpack.errors import ArrowpackError, InvalidValueError
from arrowpack.torch.collator import Collator
from arrowpack.torch.masks import layer_types
from arrowpack.torch.probe import Probe, errors

Collate = Callable[[list[dict[str, Any]]], Mapping[str, Any]]

_PACKS = ((5, 17, 3), (4, 9))
"""The lengths in each probe pack. Some pass the shortened windows, and none starts on a chunk."""
_WATCHED = (1, 4)


class IsolationError(InvalidValueError):
    """A packed sequence doesn't get the output that it gets alone."""


def check_isolation(model: torch.nn.Module, collator: Collate) -> None:
    """Raise an `ArrowpackError` if a packed sequence sees another, or differs from itself alone.

    It runs a few batches of some dozens of tokens, on the model's device and in its precision.
    The model's mode, weights and gradients, and the random state, stay as they were.
    """
    probe = Probe(model)
    longest = collator.seq_length if isinstance(collator, Collator) else None
    with probe.running(), Trial.of(probe, longest) as trial:
        if problem := trial.problem(collator):
            raise IsolationError(
                f"With this collator, {problem}. Use Collator.for_model(model), which finds "
                "settings that are right."
            )


class Trial:
    """Some sequences and their outputs alone, to compare collators with."""

    @classmethod
    @contextmanager
    def of(cls, probe: Probe, longest: int | None) -> Iterator[Trial]:
        if (
            getattr(probe.root_config, "is_encoder_decoder", False)
            and "decoder_input_ids" in probe.inputs
        ):
            raise InvalidValueError(
                f"{probe.name} is an encoder-decoder model, which isn't supported."
            )
        real = {causal: layer_types(probe.config, causal) for causal in (True, False)}
        with probe.with_short_windows(longest):
            try:
                trial = cls(probe, real)
            except ArrowpackError:
                raise
            except Exception as error:
                raise InvalidValueError(
                    f"{probe.name} fails on input_ids alone, so it can't be checked: {error}"
                ) from error
            yield trial

    def __init__(self, probe: Probe, real_layers: Mapping[bool, Any]) -> None:
        self.probe, self.real_layers = probe, real_layers
        tokens = iter(probe.tokens(sum(map(sum, _PACKS))))
        self._packs = [[[next(tokens) for _ in range(n)] for n in pack] for pack in _PACKS]
        self.sequences = [ids for pack in self._packs for ids in pack]
        self.alone = [probe.alone(ids) for ids in self.sequences]

    def problem(self, collator: Collate) -> str | None:
        """What is wrong with the collator, in words."""
        name, batch = self.probe.name, self._for_probe(collator)(self._rows())
        places = [_find(ids, batch["input_ids"]) for ids in self.sequences]
        watched = torch.stack([places[number] for number in _WATCHED]).any(dim=0)
        try:
            output = self.probe.run(batch)
            leaks = self.probe.depends(batch, watched, torch.stack(places).any(dim=0) & ~watched)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"{name} fails: {type(error).__name__}: {str(error).rstrip('.'):.300}"
        if leaks:
            return f"a sequence sees the others in its batch, so {name} leaks tokens between them"
        gap = max(
            float(errors(output[at], alone).mean())
            for at, alone in zip(places, self.alone, strict=True)
        )
        if gap > self.probe.tolerance:
            return (
                f"the output of {name} for a sequence differs by {100 * gap:.2g}% from the same "
                "sequence alone. Its positions, window, padding or direction of attention is wrong"
            )
        return None

    def _rows(self) -> list[dict[str, Any]]:
        return [
            {
                "input_ids": [token for ids in pack for token in ids],
                SEQ_LENGTHS: [len(ids) for ids in pack],
                POSITION_IDS: [position for ids in pack for position in range(len(ids))],
            }
            for pack in self._packs
        ]

    def _for_probe(self, collator: Collate) -> Collate:
        """Without what the probe rows lack. Its real windows are replaced by the short ones."""
        if not isinstance(collator, Collator):
            return collator
        layers = collator._layers
        if layers == self.real_layers[collator.causal]:
            layers = layer_types(self.probe.config, collator.causal)
        inputs = collator._model_inputs or frozenset(["use_cache"])
        return replace(collator, keep=(), seq_length=None, _layers=layers, _model_inputs=inputs)


def _find(ids: list[int], input_ids: torch.Tensor) -> torch.Tensor:
    """A mask of where a sequence is in the batch."""
    starts = (input_ids.unfold(1, len(ids), 1) == torch.tensor(ids)).all(dim=-1).nonzero()
    if not len(starts):
        raise IsolationError("The collator changes or drops tokens, so it can't be checked.")
    (row, start), place = starts[0].tolist(), torch.zeros_like(input_ids, dtype=torch.bool)
    place[row, start : start + len(ids)] = True
    return place
