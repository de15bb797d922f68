"""`ModelProfile`: what the proof has found out about one model."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from arrowpack.torch import internals
from arrowpack.torch.collate.batching.forms import Flat, Form
from arrowpack.torch.engine.rules import Rules
from arrowpack.torch.engine.wrapper import own_forward
from arrowpack.torch.proof.image_proof import prove_images
from arrowpack.torch.proof.inputs import measure_inputs
from arrowpack.torch.proof.packing_proof import prove_packing
from arrowpack.torch.proof.problems import Problem
from arrowpack.torch.proof.runnable import open_trial


@dataclass
class ModelProfile:
    fingerprint: list[Any]
    backend: str
    packing: Rules | Problem
    """The rules under which the model can compute only its distinct tokens, or why it can't."""
    forms: dict[tuple[str, Form], Problem | None] = field(default_factory=dict)
    """For each back end and form that was tried on the ordinary path, what is wrong with it."""
    images: Rules | Problem | None = None
    """Like `packing`, for calls with images. None until the first."""

    @classmethod
    def of(cls, model: torch.nn.Module, known: Problem | None = None) -> ModelProfile:
        backend = internals.backend_of(internals.pretrained_in(model))
        return cls(_fingerprint(model), backend, known or prove_packing(model))

    def describes(self, model: torch.nn.Module) -> bool:
        return self.fingerprint == _fingerprint(model)

    def for_images(self, model: torch.nn.Module, rules: Rules) -> Rules | Problem:
        if self.images is None:
            self.images = prove_images(model, rules)
        return self.images

    def problem_of(self, model: torch.nn.Module, form: Form) -> Problem | None:
        """What is wrong with such batches on the ordinary path, under the current back end."""
        backend = internals.backend_of(model)
        if isinstance(form, Flat) and self._is_proved(backend, replace(form, flatten=False)):
            return None  # one row is a case of several
        if (backend, form) not in self.forms:
            if internals.is_foreign(backend) and backend != self.backend:
                return Problem("that function was put in after the proof, and may need other ranks")
            with open_trial(model) as trial:
                self.forms[backend, form] = trial.problem(measure_inputs(trial).recipe(form))
        return self.forms[backend, form]

    def _is_proved(self, backend: str, form: Form) -> bool:
        return (backend, form) in self.forms and self.forms[backend, form] is None


def _fingerprint(model: torch.nn.Module) -> list[Any]:
    """It changes with the layers, their hooks and methods, the precision and the back end."""
    outer = internals.pretrained_in(model) or model
    found: list[Any] = [internals.backend_of(outer)]
    found += {(weight.dtype, weight.device): None for weight in outer.parameters()}
    for module in outer.modules():
        hooks = (item for own in internals.forward_hooks(module) for item in own.items())
        keys = [key for key, hook in hooks if not internals.is_library_hook(hook)]
        found.append((id(module), id(type(module).forward), id(own_forward(module)), keys))
    return found
