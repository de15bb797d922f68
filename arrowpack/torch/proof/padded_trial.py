"""A padded batch, on whose real tokens a packed call must give every output of the ordinary one."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from arrowpack.options import IGNORE_INDEX
from arrowpack.torch import internals
from arrowpack.torch.collate.batching.vision import Array
from arrowpack.torch.engine.plan import OUTPUTS, plan_call
from arrowpack.torch.engine.rules import Counting, Rules
from arrowpack.torch.engine.run import run_packed
from arrowpack.torch.engine.sequences import CantPackError, default_positions
from arrowpack.torch.engine.wrapper import Call, argument_names
from arrowpack.torch.proof.probe import Crash, Probe, Problem, crash, errors
from arrowpack.torch.proof.twin import with_sizes_of_head

_TREE = ((0, 17), (12, 5), (2, 11), (0, 4), (9, 0), (14, 2))
"""For each row: how many tokens it repeats from the start of the first, and how many follow."""
Row = Mapping[str, Sequence[int]]
"""The columns of one sequence that have a value for each token."""
Record = dict[str, tuple[torch.Tensor | None, torch.Tensor | None]]
"""The first input and output of each layer, by its name, in the order in which the layers ended."""


def tree_of_prefixes(probe: Probe) -> list[Row]:
    first = probe.tokens(_TREE[0][1])
    others = [first[:shared] + probe.tokens(rest) for shared, rest in _TREE[1:]]
    return [{"input_ids": ids} for ids in (first, *others)]


class PaddedTrial:
    """Rows that are padded on one side. The probe is on the backbone."""

    def __init__(
        self, probe: Probe, pad: int, rows: Sequence[Row], is_left: bool, **pixels: Array
    ) -> None:
        self.probe = probe
        self.pad = pad
        self.is_left = is_left
        lengths = np.array([len(row["input_ids"]) for row in rows])
        is_real = np.arange(lengths.max() + 1) < lengths[:, None]
        self.is_real = is_real[:, ::-1] if is_left else is_real
        self._batch = {"attention_mask": self.is_real.astype(np.int64), **pixels}
        for name in rows[0]:
            self._batch[name] = np.full(is_real.shape, pad if name == "input_ids" else 0)
            self._batch[name][self.is_real] = np.concatenate([row[name] for row in rows])

    def gap_of_positions(self, counting: Counting) -> float:
        """How much the model's own output changes when it is given these positions."""
        ids, mask = self._batch["input_ids"], self._batch["attention_mask"]
        positions = default_positions(counting, ids, mask, self.pad).copy()
        with suppress(Exception):  # the model takes no positions, or not these
            found = self.probe.run(self._batch | {"position_ids": positions})
            return self._gap(found, self.probe.run(self._batch))
        return np.inf

    def gap_under(self, rules: Rules) -> float:
        """How far the backbone's packed output is from its ordinary one."""
        with suppress(Exception):
            found, expected = self._outputs(self._backbone_call(rules), rules)
            return self._gap(found["last_hidden_state"], expected["last_hidden_state"])
        return np.inf

    def problem(self, rules: Rules, use_cache: bool = False) -> Problem | None:
        return self._problem(self._backbone_call(rules, use_cache), rules)

    def head_problem(self, rules: Rules) -> Problem | None:
        """What is wrong with the head on the packed row, where a shared token has many targets."""
        model = internals.pretrained_in(self.probe.whole)
        has_head = "labels" in argument_names(model) and model is not self.probe.model
        if not has_head or internals.has_pooling_head(model):
            return Problem("it has no head for each token")
        is_target = self.is_real & np.roll(self.is_real, 1, axis=1)
        labels = np.where(is_target, np.arange(len(is_target))[:, None] % 2, IGNORE_INDEX)
        given = self.probe.moved(self._batch | {"labels": labels}) | {"return_dict": True}
        given |= {"use_cache": False} if rules.inputs.causal else {}
        given |= {"output_router_logits": False} if rules.inputs.has_router else {}
        # Without labels, the head gets other rows.
        calls = (
            Call(model, inputs, model.forward, model)
            for inputs in (given, given | {"labels": None})
        )
        with with_sizes_of_head(self.probe):
            return next(filter(None, (self._problem(call, rules) for call in calls)), None)

    def wrong_layer(self, rules: Rules) -> str:
        """The name of the first layer at which a packed call goes wrong. The backbone's is ""."""
        call = self._backbone_call(rules)
        backbone = self.probe.model

        def differ(packed: Any, ordinary: Any) -> bool:
            if packed is None or ordinary is None or not packed.is_floating_point():
                return False
            layout = plan.layout
            width = packed.shape[-1:]
            if (packed.shape, ordinary.shape) != ((1, layout.size, *width), layout.shape + width):
                return False
            gaps = errors(layout.unpack(packed[0]).float().cpu(), ordinary.float().cpu())
            return bool(gaps.numpy()[self.is_real].max() > self.probe.tolerance)

        try:
            with torch.no_grad():
                plan = plan_call(call, backbone, rules, None)
                packed = _recorded(backbone, partial(run_packed, call, plan))
                ordinary = _recorded(backbone, partial(call.ordinary, **call.given))
        except Exception as error:
            return _failing_layer(backbone, error)
        return _differing_layer(packed, ordinary, differ)

    def _backbone_call(self, rules: Rules, use_cache: bool = False) -> Call:
        backbone = self.probe.model
        options = {name: True for name in OUTPUTS if hasattr(self.probe.config, name)}
        if rules.inputs.causal or "use_cache" in self.probe.inputs:
            options["use_cache"] = use_cache
        given = self.probe.moved(self._batch) | options | {"return_dict": True}
        return Call(backbone, given, backbone.forward, backbone)

    def _problem(self, call: Call, rules: Rules) -> Problem | None:
        backbone = self.probe.model
        try:
            found, expected = self._outputs(call, rules)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            layer = described(backbone, _failing_layer(backbone, error))
            if isinstance(error, CantPackError):
                return Crash(f"{layer} has {error.what}")
            return crash(layer, error)
        for output, right in expected.items():
            ours = found.get(output)
            is_alike = ours is not None and ours.shape == right.shape
            if not (is_alike and self._gap(found[output], right) <= self.probe.tolerance):
                layer = described(backbone, self.wrong_layer(rules))
                return Problem(f"{layer} gives a token another {output} than in a padded batch")
        return None

    def _outputs(self, call: Call, rules: Rules) -> tuple[dict[str, torch.Tensor], ...]:
        """The outputs of the packed call, and of the ordinary one."""
        with torch.no_grad():
            plan = plan_call(call, self.probe.model, rules, None)
            return self._values(run_packed(call, plan)), self._values(call.ordinary(**call.given))

    def _values(self, output: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Each tensor by name. A cache is judged by the output of the next step."""
        found = {}
        for name, value in output.items():
            if name in internals.CACHES:
                mask = np.pad(self._batch["attention_mask"], ((0, 0), (0, 1)), constant_values=1)
                if not internals.has_attention(self.probe.model):  # Mamba masks only new tokens
                    mask = mask[:, -1:]
                step = {"input_ids": self._batch["input_ids"][:, -1:], "attention_mask": mask}
                [argument, *_] = (cache for cache in internals.CACHES if cache in self.probe.inputs)
                value = self.probe.run(step | {argument: value, "use_cache": True})
            for number, part in enumerate(value if isinstance(value, tuple) else [value]):
                if isinstance(part, torch.Tensor):
                    found[f"{name}[{number}]" if number else name] = part.detach().float().cpu()
        if self.is_left:
            found.pop("pooler_output", None)  # a real call would take the ordinary path for it
        return found

    def _gap(self, found: torch.Tensor, expected: torch.Tensor) -> float:
        gaps = errors(found, expected).numpy()
        if gaps.size % self.is_real.size == 0:
            gaps = gaps.reshape(-1, self.is_real.size)[:, self.is_real.ravel()]
        return self.probe.typical(torch.from_numpy(gaps))


def _failing_layer(backbone: torch.nn.Module, error: Exception) -> str:
    names = {id(module): name for name, module in backbone.named_modules()}
    owners: list[Any] = [
        frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    inside = [owner for owner in owners if id(owner) in names]
    # A projection fails because of what the layer around it gave it.
    parents = [owner for owner in inside if next(owner.children(), None) is not None]
    return names[id(parents[-1])] if parents else ""


def _recorded(backbone: torch.nn.Module, run: Callable[[], object]) -> Record:
    record: Record = {}

    def note(name: str, _module: Any, args: Any, kwargs: Any, output: Any) -> None:
        outputs = output if isinstance(output, tuple) else [output]
        record.setdefault(name, (_first([*args, *kwargs.values()]), _first(outputs)))

    with ExitStack() as stack:
        for name, module in backbone.named_modules():
            stack.enter_context(module.register_forward_hook(partial(note, name), with_kwargs=True))
        run()
    return record


def _differing_layer(packed: Record, ordinary: Record, differ: Callable[[Any, Any], bool]) -> str:
    """The first layer that gets the right input, and gives another output."""
    for name, (given, output) in packed.items():
        right_input, right_output = ordinary.get(name, (None, None))
        if differ(output, right_output) and not differ(given, right_input):
            return name
    return ""


def _first(values: Any) -> torch.Tensor | None:
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    return next((tensor.detach().clone() for tensor in tensors), None)


def described(backbone: torch.nn.Module, name: str) -> str:
    kind = type(backbone.get_submodule(name)).__name__
    return f"its layer {name} ({kind})" if name else kind
