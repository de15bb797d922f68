"""`ModelState`: the settings of one model, and the proof that holds for it as it is now."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from arrowpack.errors import InvalidValueError, warn
from arrowpack.torch import internals
from arrowpack.torch.collate.batching.recipe import Recipe
from arrowpack.torch.engine import adapters
from arrowpack.torch.engine.guard import Guard
from arrowpack.torch.engine.hooks import Hook, HookWatch, only_hooks
from arrowpack.torch.engine.reads import PaddingJudge
from arrowpack.torch.engine.report import Totals
from arrowpack.torch.engine.rules import Rules
from arrowpack.torch.engine.wrapper import is_installed
from arrowpack.torch.proof.changes import Copies, Snapshot, Structure, users_parts
from arrowpack.torch.proof.packing_proof import problem_with, prove_packing
from arrowpack.torch.proof.probe import Problem
from arrowpack.torch.proof.profile import ModelProfile
from arrowpack.torch.proof.runnable import NotRunnableError, UncheckedError

_KEPT_PROFILES = 4
"""A model may go back and forth, as between its kernels for training and for evaluation."""
_proving = threading.RLock()


class ModelState:
    def __init__(
        self, is_enabled: bool = False, share_prefixes: bool = True, columns: Sequence[str] = ()
    ) -> None:
        self.is_enabled = is_enabled
        """Whether `enable_packing` was called."""
        self.share_prefixes = share_prefixes
        self.columns: Sequence[str] = columns
        """The columns that the model's collators read. Empty if it has no collator."""
        self.profile: ModelProfile | None = None
        """None until the proof has run."""
        self.unproved: list[Recipe] = []
        """The recipes of the collators that were made before the model could run."""
        self.totals = Totals()
        self.guard = Guard()
        self.padding_judge: PaddingJudge | None = None
        """Set by a trainer. It decides which calls may leave out their padding."""
        self.skips_backbone = False
        """Whether the head is known not to call the backbone's `Forward`."""
        self.is_head_watched = False
        """Whether the user's code would see the packed row between the backbone and the loss."""
        self._profiles: list[ModelProfile] = []
        self._hooks = HookWatch()
        self._snapshot: Snapshot | None = None
        self._model: weakref.ref[Any] | None = None
        self._backbone: weakref.ref[Any] | None = None

    @property
    def rules(self) -> Rules | None:
        """None unless the model computes only its distinct real tokens."""
        packing = self.profile.packing if self.profile and self.is_enabled else None
        return packing if isinstance(packing, Rules) else None

    @property
    def why_not_packed(self) -> str:
        return f"The proof failed: {self.profile and self.profile.packing}."

    @property
    def model(self) -> Any:
        """The outermost module that was proved, or None."""
        return self._model() if self._model else None

    @property
    def backbone(self) -> Any:
        """The backbone of the confirmed model, or None."""
        return self._backbone() if self._backbone else None

    def backbone_of(self, module: torch.nn.Module) -> Any:
        """Only another module than the confirmed model, such as its replica, needs a search."""
        return self.backbone if module is self.model else internals.backbone_of(module)

    def unproved_hooks(self) -> list[Hook]:
        """The hooks that may not edit a packed call. It raises if one is known to do so."""
        return self._hooks.unproved(self._proved_hooks())

    def _proved_hooks(self) -> frozenset[int]:
        return self.rules.editing_hooks if self.rules else frozenset()

    def prove(self, model: torch.nn.Module) -> ModelProfile:
        """The model's profile, as the user asks for it. It is kept if nothing has changed."""
        outer = internals.pretrained_in(model) or internals.unwrapped(model)
        self._model = weakref.ref(outer)
        self._snapshot = None
        profile = self._known_profile(outer)
        if profile is None or profile.packing is None or not profile.has_seen(outer):
            profile = ModelProfile.of(outer)
            profile.packing = prove_packing(model)
            self._remember(profile)
        self.profile = profile
        return profile

    def share_proofs(self, twin: ModelState, copies: Copies) -> None:
        """Give the proofs to the state of a deep copy, unless they depend on the user's code.

        In the copy, a hook or a `forward` of the user may still refer to the original's modules.
        """
        if list(users_parts(self.model)):
            return
        twin._model = weakref.ref(copies[self.model])
        twin._profiles = [kept.for_copy(copies) for kept in self._profiles if not kept.hooks]

    def forget_proofs(self) -> None:
        self._profiles = []
        self._snapshot = None

    def start(self, model: torch.nn.Module, share_prefixes: bool) -> None:
        """`enable`, as the user asks for it: with this setting, and with a new report."""
        self.share_prefixes = share_prefixes
        self.totals = Totals()
        self.padding_judge = None
        self.enable(model)

    def enable(self, model: torch.nn.Module, warns: bool = True) -> None:
        self.is_enabled = True
        try:
            self.prove(model)
        except NotRunnableError:  # such as Liger's layers on a CPU; the first call tries again
            self.profile = None
            return
        self._adapt(model)
        if warns:
            self._warn_if_failed(model)

    def confirm(self, module: torch.nn.Module) -> None:
        """Before each call of `module`: if the model has changed, prove it again."""
        with _proving:
            model = self.model
            is_known = module is model or module is self.backbone
            if self.profile and self._snapshot and is_known and self._snapshot.is_current():
                return
            if model is None or module not in model.modules():
                model = module
            self._update(model)

    def _update(self, model: torch.nn.Module) -> None:
        self._model = weakref.ref(model)
        self._snapshot = None
        profile = self._known_profile(model)
        if profile is None:
            profile = ModelProfile.of(model, self.profile)
            self._remember(profile)
        is_new = self.is_enabled and profile.packing is None
        if is_new:
            if self.profile is not None:  # otherwise this is the proof that the user asked for
                profile.hooks = self._proved_hooks()
            with only_hooks(model, profile.hooks):
                profile.packing = _prove_in_call(model, profile)
        self.profile = profile
        self._adapt(model)
        self._prove_collators(model)

        backbone = internals.backbone_of(model)
        self._backbone = None if backbone is None else weakref.ref(backbone)
        if backbone is not None:
            self.skips_backbone = "forward" not in vars(backbone)
            self._hooks.find(model, backbone)
            self.is_head_watched = self._hooks.sees_head or not is_installed(backbone)
        self._snapshot = Snapshot(model)
        if is_new:
            self._warn_if_failed(model)

    def _known_profile(self, model: torch.nn.Module) -> ModelProfile | None:
        structure = Structure.of(model)
        known = (profile for profile in self._profiles if profile.structure.covers(structure))
        return next(known, None)

    def _remember(self, profile: ModelProfile) -> None:
        self._profiles = [profile, *self._profiles][:_KEPT_PROFILES]

    def _adapt(self, model: torch.nn.Module) -> None:
        if self.rules:
            adapters.attach(internals.backbone_of(model), self.rules)
        else:
            adapters.detach(model)

    def _prove_collators(self, model: torch.nn.Module) -> None:
        while self.unproved:
            if problem := problem_with(model, self.unproved[-1], self.rules):
                raise InvalidValueError(
                    f"The collator was made before the model could run, and with it {problem}. "
                    "Call Collator.for_model(model) after you move the model to its device."
                )
            self.unproved.pop()

    def _warn_if_failed(self, model: torch.nn.Module) -> None:
        if self.profile and isinstance(self.profile.packing, Problem):
            name = type(internals.pretrained_in(model)).__name__
            warn(
                f"enable_packing leaves {name} as it was, because {self.profile.packing}. Its "
                "results stay right, but training is no faster."
            )


def _prove_in_call(model: torch.nn.Module, profile: ModelProfile) -> Rules | Problem:
    """Prove packing. A trial that can't run is no error, since the call itself still may."""
    if setting := internals.sequence_parallelism():
        return Problem(f"under {setting} above 1, a trial would need the other ranks")
    if problem := profile.foreign_backend(model):
        return problem
    try:
        return prove_packing(model)
    except UncheckedError as error:
        return Problem(str(error).rstrip("."))
