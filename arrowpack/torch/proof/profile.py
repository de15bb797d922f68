"""`ModelProfile`: what the proof has found out about one model."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch

from arrowpack.torch import internals
from arrowpack.torch.collate.batching.forms import Flat, Form
from arrowpack.torch.engine.hooks import hook_keys, only_hooks
from arrowpack.torch.engine.rules import Rules
from arrowpack.torch.proof.changes import Copies, Structure
from arrowpack.torch.proof.inputs import measure_inputs
from arrowpack.torch.proof.packing_proof import prove_images
from arrowpack.torch.proof.probe import Problem
from arrowpack.torch.proof.runnable import open_trial
from arrowpack.torch.proof.tree_proof import prove_trees


@dataclass
class ModelProfile:
    structure: Structure
    hooks: frozenset[int]
    backend: str
    """The model's back end when the user last asked for a proof."""
    packing: Rules | Problem | None = None
    """The rules under which the model can compute only its distinct tokens, or why it can't."""
    forms: dict[tuple[str, Form], Problem | None] = field(default_factory=dict)
    """For each back end and form that was tried on the ordinary path, what is wrong with it."""
    images: Rules | Problem | None = None
    """Like `packing`, for calls with images. None until the first."""
    trees: dict[tuple[type, str, bool], Problem | None] = field(default_factory=dict)
    """What is wrong on tree packs, by the module's class, its back end, and whether it packs."""
    numbered_masks: dict[str, bool] = field(default_factory=dict)
    """For each back end, whether a mask that numbers the sequences keeps them apart."""

    @classmethod
    def of(cls, model: torch.nn.Module, earlier: ModelProfile | None = None) -> ModelProfile:
        """A profile with nothing proved yet. `earlier` is the model's before it changed."""
        backend = earlier.backend if earlier else internals.backend_of(model)
        return cls(Structure.of(model), hook_keys(model), backend)

    def for_copy(self, copies: Copies) -> ModelProfile:
        """The same findings for a deep copy of the model. Later ones are each model's own."""
        return replace(
            self,
            structure=self.structure.for_copy(copies),
            forms=dict(self.forms),
            trees=dict(self.trees),
            numbered_masks=dict(self.numbered_masks),
        )

    def has_seen(self, model: torch.nn.Module) -> bool:
        """Whether the model has the hooks and the back end that it had then."""
        return (self.hooks, self.backend) == (hook_keys(model), internals.backend_of(model))

    def foreign_backend(self, model: torch.nn.Module) -> Problem | None:
        """No trial may run on an attention function that a library has put in since."""
        backend = internals.backend_of(model)
        if internals.is_foreign(backend) and backend != self.backend:
            return Problem("that function was put in after the proof, and may need other ranks")
        return None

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
            if problem := self.foreign_backend(model):
                return problem
            with open_trial(model, asks_twin=True) as trial:
                self.forms[backend, form] = trial.problem(measure_inputs(trial).recipe(form))
        return self.forms[backend, form]

    def problem_of_trees(self, model: torch.nn.Module, rules: Rules | None) -> Problem | None:
        """What is wrong with packed calls on trees. Without `rules`, with a mask of ancestors."""
        case = type(model), internals.backend_of(model), rules is not None
        if case not in self.trees:
            if problem := self.foreign_backend(model):
                return problem
            with only_hooks(model, self.hooks):
                self.trees[case] = prove_trees(model, rules)
        return self.trees[case]

    def reads_numbered_masks(self, model: torch.nn.Module) -> bool:
        """Whether a mask such as 1, 1, 2, 2 marks sequences, as in LLaMA-Factory and axolotl."""
        backend = internals.backend_of(model)
        if backend not in self.numbered_masks:
            if self.foreign_backend(model):
                return False
            with open_trial(model) as trial:
                self.numbered_masks[backend] = trial.reads_numbered_masks()
        return self.numbered_masks[backend]

    def _is_proved(self, backend: str, form: Form) -> bool:
        return (backend, form) in self.forms and self.forms[backend, form] is None
