"""The collator without `for_model`, which needs the trials that are built on it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from arrowpack.torch.batching.batch import token_batch
from arrowpack.torch.batching.forms import Positions
from arrowpack.torch.batching.guards import log_unchecked, warn_if_positions_are_ignored
from arrowpack.torch.batching.link import Link
from arrowpack.torch.batching.rows import PackedRows
from arrowpack.torch.batching.seq2seq import seq2seq_batch
from arrowpack.torch.batching.settings import Settings, Traits, form_of
from arrowpack.torch.batching.trainers import refuse_changed_model, refuse_slicing


@dataclass(frozen=True, kw_only=True)
class BaseCollator(Settings):
    _traits: Traits = field(default=Traits(), repr=False)
    _link: Link = field(default_factory=Link, repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(form_of(self, self._traits), Positions) and self._traits.inputs is None:
            warn_if_positions_are_ignored()

    def __call__(self, rows: Any) -> dict[str, Any]:
        given, traits = PackedRows(rows), self._traits
        if traits.inputs is None:
            log_unchecked()
        setup, form, settings = self._link.setup(), form_of(self, traits), self
        if form.packed:
            refuse_changed_model(setup, traits, form)
        if traits.follows_dtype and setup.dtype not in (None, self.mask_dtype):
            settings = replace(self, mask_dtype=setup.dtype or self.mask_dtype)
        if traits.decoder:
            batch = seq2seq_batch(settings, traits, given)
        else:
            batch = token_batch(settings, traits, given, self._link, setup)
        refuse_slicing(setup, traits, form, batch)
        return batch


AnyCollator = TypeVar("AnyCollator", bound=BaseCollator)


def traits_of(collator: BaseCollator) -> Traits:
    return collator._traits


def with_traits(collator: AnyCollator, traits: Traits, **settings: Any) -> AnyCollator:
    return replace(collator, _traits=traits, **settings)


def with_link(collator: AnyCollator, link: Link) -> AnyCollator:
    return replace(collator, _link=link)
