"""`Collator` and `check_isolation`: batches of packed rows, proved on the user's model."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import get_worker_info

from arrowpack.core.columns.names import LOSS_MASKS, PREFIX_LENGTHS, SHIFT_LABELS
from arrowpack.core.columns.schema import POSITION_IDS, SEQ_LENGTHS, added_name
from arrowpack.errors import InvalidTypeError, InvalidValueError, warn
from arrowpack.torch import internals
from arrowpack.torch.collate.batching.batch import make_batch
from arrowpack.torch.collate.batching.forms import BOUNDARIES, Flat, Form, Padded
from arrowpack.torch.collate.batching.guards import TARGETS, WEIGHTS, require_isolating_versions
from arrowpack.torch.collate.batching.pairs import CHOSEN
from arrowpack.torch.collate.batching.recipe import CollatorSettings, ModelInputs, Recipe
from arrowpack.torch.collate.batching.rows import PackedRows
from arrowpack.torch.collate.batching.segments import BOUNDARY_COLUMNS
from arrowpack.torch.collate.batching.trees import ORDINARY_PACKS, TREE_INPUT_IDS
from arrowpack.torch.engine.costs import is_worth_sharing
from arrowpack.torch.engine.host import Hint
from arrowpack.torch.engine.layout import shared_places
from arrowpack.torch.engine.patch import patch_of, patched
from arrowpack.torch.engine.sequences import packed_sequences
from arrowpack.torch.proof.choice import choose_recipe, usual_recipe
from arrowpack.torch.proof.packing_proof import problem_with
from arrowpack.torch.proof.runnable import NotRunnableError
from arrowpack.torch.proof.trials import Collate, IsolationError
from arrowpack.torch.trainers.packs import check_running_trainer
from arrowpack.torch.trainers.settings import refuse_cut_rows, refuse_second_split, refuse_slicing
from arrowpack.util.declare import require_known

if TYPE_CHECKING:
    from typing_extensions import Self

_FORM_SETTINGS = {"packed", "flatten", "causal", "mask", "flash_attention", "seq_idx"}
_COLUMNS = (
    *BOUNDARY_COLUMNS,
    *(added_name("labels", name) for name in BOUNDARY_COLUMNS),
    *LOSS_MASKS,
    *WEIGHTS,
    *TARGETS,
    SHIFT_LABELS,
    CHOSEN,
    TREE_INPUT_IDS,
    PREFIX_LENGTHS,
)
"""The columns that the collator reads or refuses, which a trainer must not remove."""


class _NeedsForm(CollatorSettings):
    """Only `__new__` sees which settings were given. In a base class, it stays out of `help`."""

    def __new__(cls, **given: Any) -> Self:
        if given.keys().isdisjoint(_FORM_SETTINGS):
            raise InvalidValueError(
                "A Collator needs a form, because in the wrong one packed sequences see each "
                "other. Use Collator.for_model(model), which finds and proves it."
            )
        return super().__new__(cls)

    def __getnewargs_ex__(self) -> tuple[tuple[()], dict[str, bool]]:
        return (), {"packed": self.packed}


@dataclass(frozen=True, kw_only=True)
class Collator(_NeedsForm):
    """Turns packs into a batch whose loss is the same as that of the unpacked sequences.

    Make one with `Collator.for_model(model)`, which chooses the settings and tests them on the
    model. If you call `Collator(...)` yourself, you must give the form of the batch: at least one
    of `packed`, `flatten`, `causal`, `mask`, `flash_attention` and `seq_idx`. Nothing then checks
    the form.

    Call the collator with a list of packs, or with the result of `arrowpack.pack`. It returns the
    batch for `model(**batch)`. A row that isn't packed counts as a pack of one sequence.

    Labels are -100 on padding, and where a loss mask is 0. If the model predicts the next token,
    they are also -100 on the first token of each sequence. A packed batch has `use_cache=False` and
    no 2-D `attention_mask`. A cache or such a mask would make transformers ignore the boundaries in
    `position_ids`.

    Only a collator from `for_model` takes images, videos, tree packs, or the targets of an
    encoder-decoder. A batch of tree packs has only the stored tokens, and `is_tree=True`. The guard
    that `for_model` adds to the model gives each piece its prefix. A model without that guard
    raises an error.

    Args:
        keep: Other columns to put into the batch. A column with a value for each token gets the
            shape of `input_ids`. Any other column gets one entry for each sequence.
        sequence_ids: Add `sequence_ids`, which numbers the batch's sequences, with -1 on padding.
        seq_length: The width of a batch that isn't flattened. By default, that of the longest row.
        pad_token_id: The id that fills the shorter rows of such a batch. No token attends to it.
        packed: With `False`, each sequence gets a padded row of its own, and the batch has a 2-D
            `attention_mask`.
        flatten: Join all packs into one row. Otherwise the shape is `(batch, seq_length)`.
        causal: With `False`, a token sees its whole sequence, as encoders need.
        mask: Add a block-diagonal `attention_mask`. By default it is added unless the batch is
            flattened and causal.
        flash_attention: Add `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and `max_length_k`.
        seq_idx: Add `seq_idx`, for state-space models.
        position_start: The position of the first token of each sequence. By default, the first
            position that the packs store.
        mask_dtype: The type of the additive mask. It should be the type of the model.
    """

    _inputs: ModelInputs | None = field(default=None, repr=False)
    _proved: Form | None = field(default=None, repr=False)
    _takes_trees: bool = field(default=False, repr=False)
    _told: set[str] = field(default_factory=set, repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        form = _recipe_of(self).form
        if self._inputs is None and isinstance(form, Flat) and not form.boundaries:
            require_isolating_versions()

    def __call__(self, rows: Any) -> dict[str, Any]:
        given = PackedRows(rows)
        recipe = _recipe_of(self)
        if TREE_INPUT_IDS in given.names and not self._takes_trees:
            raise InvalidValueError(
                "Tree packs need a collator from Collator.for_model(model), without packed=False. "
                f"For any other, {ORDINARY_PACKS}."
            )
        if not isinstance(recipe.form, Padded):
            refuse_cut_rows(self._inputs is None and recipe.form == Flat())
        check_running_trainer(self, has_packs=True)
        worker = get_worker_info()
        is_unseen = worker and self._inputs is None and internals.running_trainer() is None
        if is_unseen and given.names.isdisjoint({SEQ_LENGTHS, *LOSS_MASKS}):
            raise InvalidValueError(
                f"The rows have no {SEQ_LENGTHS!r}. A trainer may have removed it, and a loss mask "
                "too. Use Collator.for_model(model). If the rows are packs, "
                "remove_unused_columns=False also keeps their columns."
            )
        batch, warnings = make_batch(given, recipe)
        refuse_slicing(batch)
        refuse_second_split()
        if self._inputs is not None:
            _add_hint(batch, self.causal)
        is_first_worker = worker is None or worker.id == 0
        for text in warnings:
            if is_first_worker and text not in self._told:
                self._told.add(text)
                warn(text)
        return batch

    @classmethod
    def for_model(cls, model: torch.nn.Module, **options: Any) -> Collator:
        """Return the cheapest collator that passes `check_isolation` on this model.

        If no packed form passes, each sequence gets a padded row, with a warning. If the model has
        no weights yet, or is sharded, the test uses a small model of the same architecture. If the
        model needs another device, the test runs at the model's first call.

        The model gets a guard: its `forward` raises an error on a packed batch whose sequences it
        can't keep apart. The guard also names the columns of the packs, so that `Trainer` doesn't
        remove them.

        Args:
            model: The model that gets the batches.
            **options: Arguments of `Collator`, such as `keep` and `sequence_ids`.
        """
        require_known(options, [setting.name for setting in fields(CollatorSettings)])
        patch = patched(_required_module(model))
        try:
            profile = patch.prove(model)
            if patch.is_enabled:
                patch.enable(model, warns=False)
            recipe = choose_recipe(model, profile, patch.rules, options)
        except NotRunnableError:  # such as Liger's layers on a CPU
            recipe = usual_recipe(model, options)
            patch.profile = None
            patch.unproved.append(recipe)
        patch.columns = (*dict.fromkeys([*patch.columns, *_COLUMNS, *recipe.settings.keep]),)
        return cls(
            **vars(recipe.settings),
            _inputs=recipe.inputs,
            _proved=recipe.form,
            _takes_trees=options.get("packed", True),
        )


def _add_hint(batch: dict[str, Any], causal: bool) -> None:
    """If the batch has no prefix to share, say so. The model then needs no device read."""
    name = BOUNDARIES[2]
    if name not in batch or batch[POSITION_IDS].ndim != 2:
        return
    ids = batch["input_ids"].numpy()
    positions = batch[POSITION_IDS].numpy()
    distinct = shared_places(ids, packed_sequences(positions)).own.sum() if causal else ids.size
    if not is_worth_sharing(int(ids.size - distinct), ids.size):
        batch[name] = Hint(batch[name])
        batch[name].positions = positions.copy()


def _recipe_of(collator: Collator) -> Recipe:
    settings = CollatorSettings(
        **{setting.name: getattr(collator, setting.name) for setting in fields(CollatorSettings)}
    )
    return Recipe.of(settings, collator._inputs, collator._proved)


def _required_module(model: Any) -> torch.nn.Module:
    if not isinstance(model, torch.nn.Module):
        raise InvalidTypeError(f"Expected a torch model, not {type(model).__name__}.")
    inner = internals.unwrapped(model)
    parameters = inspect.signature(inner.forward).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if "input_ids" not in parameters and not takes_any:
        raise InvalidTypeError(
            f"The forward of {type(inner).__name__} has no argument 'input_ids', so it can't take "
            "the collator's batches. Wrap it in a module whose forward takes input_ids, "
            "position_ids and attention_mask, and returns the logits of all tokens."
        )
    return model


def check_isolation(model: torch.nn.Module, collator: Collate) -> None:
    """Test that each sequence in a collator's batch gives the same output as it does alone.

    It raises an `ArrowpackError` if a sequence sees another, or if its output differs.

    The test runs a few batches of some dozens of tokens, on the model's device and in its
    precision. An encoder-decoder model also gets targets in `labels`. A vision-language model also
    gets made-up images and videos. The model and the random state stay as they were.

    Args:
        model: The model to test. A model without weights is refused.
        collator: A `Collator`, or another function that makes a batch from a list of packs.
    """
    patch = patch_of(_required_module(model))
    if patch and patch.is_enabled:
        patch.enable(model, warns=False)
    checked = _recipe_of(collator) if isinstance(collator, Collator) else collator
    problem = problem_with(model, checked, patch.rules if patch else None)
    if problem:
        raise IsolationError(
            f"With this collator, {problem}. Use Collator.for_model(model), which finds settings "
            "that are right."
        )
