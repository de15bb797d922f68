"""Columns and versions that would make a batch wrong without an error."""

from __future__ import annotations

import functools
import logging
import re
from collections.abc import Set
from importlib import metadata

from packaging.version import Version

from arrowpack.columns.schema import POSITION_IDS
from arrowpack.columns.trained import IGNORED
from arrowpack.errors import InvalidValueError, warn
from arrowpack.torch.batching.rows import PackedRows

_ISOLATES_FROM = {"transformers": "4.56", "torch": "2.6"}
_READ = {"input_ids", "labels", POSITION_IDS, "attention_mask"}
_MODEL_INPUT = re.compile(
    r"pixel_.*|.*_grid_thw|image_(sizes|patches|embeds)|input_(features|values).*|inputs_embeds"
    r"|decoder_input_ids|cross_attention_mask|mm_token_type_ids"
)


def refuse_dropped_inputs(given: PackedRows, passed: Set[str], inputs: Set[str] | None) -> None:
    """Raise for a column that the model would read. `inputs` is None for an unknown model."""
    for name in sorted(given.names - _READ - passed):
        if _MODEL_INPUT.fullmatch(name) or name in (inputs or ()):
            hint = "For images, use Collator.for_model(model). Otherwise remove"
            raise InvalidValueError(
                f"The rows have the model input {name!r}, which the collator would drop. "
                f"{hint if inputs is None else 'Remove'} the column, or pass it on as it is with "
                f"keep=[{name!r}]."
            )


def check_single_stream(given: PackedRows) -> None:
    """Check the rows for a model that reads and predicts the same tokens."""
    if given.is_stream("labels"):
        raise InvalidValueError(
            "'labels' has lengths of its own, as the targets of an encoder-decoder model have. For "
            "such a model, use Collator.for_model(model). For any other, join each source and "
            "target in 'input_ids', and pack without a budget for 'labels'."
        )


def check_two_streams(given: PackedRows) -> None:
    """Check the rows for an encoder-decoder model."""
    if not given.is_stream("labels"):
        raise InvalidValueError(
            "An encoder-decoder model needs 'labels' and 'labels_lengths'. Pack with "
            "budgets={'labels': N}, and don't carry 'labels'. If a trainer removed a column, set "
            "remove_unused_columns=False."
        )
    if masks := sorted(given.names & IGNORED.keys() - {"labels"}):
        raise InvalidValueError(
            f"An encoder-decoder model has no use for {masks[0]!r}. Remove the column, and put "
            "-100 in 'labels' where there should be no loss."
        )
    given.require_known_sequences()


def warn_if_positions_are_ignored() -> None:
    """transformers isn't a required dependency, so its version must be checked here."""
    try:
        found = {name: metadata.version(name) for name in _ISOLATES_FROM}
    except metadata.PackageNotFoundError:
        return
    for name, least in _ISOLATES_FROM.items():
        if Version(found[name]).release < Version(least).release:
            warn(
                f"With {name} {found[name]}, sdpa and eager attention may ignore the boundaries in "
                f"position_ids, so that packed sequences attend to each other. Upgrade to {least}, "
                "or use Collator.for_model(model)."
            )


@functools.cache
def log_unchecked() -> None:
    logging.getLogger("arrowpack").warning(
        "This Collator is unchecked: on some models, packed sequences would see each other. "
        "Collator.for_model(model) proves its settings on your model."
    )
