"""Proving on a model that packed calls give what ordinary calls give."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import torch
from transformers import Cache

from arrowpack.torch.batching.collator import BaseCollator, with_traits
from arrowpack.torch.checking.backends import attention_modules
from arrowpack.torch.checking.choice import needs
from arrowpack.torch.checking.probe import Probe, errors
from arrowpack.torch.checking.runnable import open_trial
from arrowpack.torch.checking.trials import Crash, Mismatch, Problem, crash
from arrowpack.torch.model.calls import CACHES, OUTPUTS, Rules
from arrowpack.torch.model.packing import Packing, backbone_of
from arrowpack.torch.model.sequences import CantPackError, Counting, default_positions

_TREE = ((0, 17), (12, 5), (2, 11), (0, 4), (9, 0), (14, 2))
"""For each row: how many tokens it repeats from the start of the first, and how many follow."""
_POOLING_HEADS = "For(SequenceClassification|MultipleChoice|NextSentence|PreTraining)"


def prove(model: torch.nn.Module, share_prefixes: bool) -> Rules | Problem:
    """The rules under which packing is right for this model. The model stays as it is."""
    backbone = backbone_of(model)
    if Probe(model).is_seq2seq:
        return Crash("it has an encoder and a decoder")
    if backbone is None or not attention_modules(backbone):
        return Crash("its attention, if it has any, doesn't use transformers' AttentionInterface")
    # A flash kernel is checked at its first use, so it need not run yet.
    with open_trial(model, part=backbone_of, avoids_flash=True) as text:
        probe = text.probe
        settings, traits = needs(text)
        causal = settings["causal"]
        flat = with_traits(BaseCollator(packed=False), traits, packed=True, mask=False, **settings)
        left, right = (_PaddedTrial(probe, settings["pad_token_id"], side) for side in (0, 1))
        heads = " ".join(type(one).__name__ for one in model.modules())
        rules = Rules(causal, causal and share_prefixes, pad=settings["pad_token_id"])
        rules = _with_positions(rules, probe, left)
        with _packing(probe.model, rules) as packing:
            problem = right.problem(packing) or left.problem(packing) or text.problem(flat)
            if problem:
                return problem
            caches = causal and not left.problem(packing, use_cache=True)
        return replace(
            rules,
            caches=caches,
            reads_first_cell=not causal and bool(re.search(_POOLING_HEADS, heads)),
            is_needed=bool(text.problem(flat)),
        )


class _PaddedTrial:
    """A padded batch whose prefixes form a tree. Every output must stay the same on real tokens."""

    def __init__(self, probe: Probe, pad: int, side: int) -> None:
        self.probe, self.is_left, self.pad = probe, side == 0, pad
        width, first = max(map(sum, _TREE)) + 1, probe.tokens(_TREE[0][1])
        self.ids, self.mask = np.full((len(_TREE), width), pad), np.zeros((len(_TREE), width), int)
        for row, (shared, own) in enumerate(_TREE):
            tokens = first[:shared] + probe.tokens(own) if row else first
            start = width - len(tokens) if self.is_left else 0
            self.ids[row, start : start + len(tokens)] = tokens
            self.mask[row, start : start + len(tokens)] = 1
        self._batch = {"input_ids": self.ids, "attention_mask": self.mask}

    def gap(self, counting: Counting) -> float:
        """How much the model's own output changes when it is given these positions."""
        positions = default_positions(counting, self.ids, self.mask, self.pad).copy()
        with suppress(Exception):  # the model takes no positions, or not these
            found = self.probe.run(self._batch | {"position_ids": positions})
            return self._gap(found, self.probe.run(self._batch))
        return np.inf

    def problem(self, packing: Packing, use_cache: bool = False) -> Problem | None:
        backbone, name = self.probe.model, self.probe.name
        options = {one: True for one in OUTPUTS if hasattr(self.probe.config, one)}
        options |= {"use_cache": use_cache, "return_dict": True} if packing.rules.causal else {}
        given = self.probe.moved(self._batch) | options
        try:
            with torch.no_grad():
                call = packing.pack(backbone, given)
                assert call, "the batch has padding"
                found = self._values(packing.run(backbone, call))
                expected = self._values(packing.ordinary(backbone)(**given))
        except CantPackError as reason:
            return Crash(f"{name} has {reason}")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return crash(name, error)
        for output, right in expected.items():
            ours = found.get(output)
            is_alike = ours is not None and ours.shape == right.shape
            if not (is_alike and self._gap(found[output], right) <= self.probe.tolerance):
                return Mismatch(f"a token of {name} gets another {output} than in a padded batch")
        return None

    def _values(self, output: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Each tensor by name. A cache is judged by the output of the next step."""
        found = {}
        for name, value in output.items():
            if isinstance(value, Cache):
                step = {"input_ids": self.ids[:, -1:], "attention_mask": self.mask}
                step["attention_mask"] = np.pad(self.mask, ((0, 0), (0, 1)), constant_values=1)
                given = {next(one for one in CACHES if one in self.probe.inputs): value}
                value = self.probe.run(step | given | {"use_cache": True})
            for number, one in enumerate(value if isinstance(value, tuple) else [value]):
                if isinstance(one, torch.Tensor):
                    found[f"{name}[{number}]" if number else name] = one.detach().float().cpu()
        if self.is_left:
            found.pop("pooler_output", None)  # it is made from padding
        return found

    def _gap(self, found: torch.Tensor, expected: torch.Tensor) -> float:
        gaps = errors(found, expected)
        if gaps.numel() % self.mask.size == 0:
            gaps = gaps.reshape(-1, self.mask.size)[:, self.mask.ravel() == 1]
        return float(gaps.mean())


def _with_positions(rules: Rules, probe: Probe, trial: _PaddedTrial) -> Rules:
    """Find the positions that the model makes when it gets none."""
    gaps = {counting: trial.gap(counting) for counting in get_args(Counting)}
    rules = replace(rules, counting=min(gaps, key=gaps.__getitem__))
    rotary = [one for one in probe.model.modules() if "Rotary" in type(one).__name__]
    if not rotary or gaps["mask"] > probe.tolerance:
        return rules
    # Past the length of pre-training, some models scale by the position itself.
    settings = str(probe.config.to_dict())
    limits = re.findall(r"max_position_embeddings': (\d+)", settings)
    scales = bool(re.search("'(dynamic|longrope)'", settings))
    return replace(rules, relative_up_to=min(map(int, limits), default=0), scales_with_width=scales)


@contextmanager
def _packing(backbone: Any, rules: Rules) -> Iterator[Packing]:
    packing = Packing(backbone, rules)
    try:
        yield packing
    finally:
        packing.remove(backbone)
