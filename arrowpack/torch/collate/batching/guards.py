"""Columns and versions that would make a batch wrong without an error."""

from __future__ import annotations

import re
from collections.abc import Set, Sized
from importlib import metadata

from packaging.version import Version

from arrowpack.core.columns.names import LOSS_MASKS, SHIFT_LABELS
from arrowpack.core.columns.schema import POSITION_IDS
from arrowpack.errors import InvalidValueError
from arrowpack.torch.collate.batching.rows import PackedRows
from arrowpack.torch.collate.batching.targets import has_labels

_ISOLATES_FROM = {"transformers": "4.56", "torch": "2.6"}
_READ = {"input_ids", "labels", SHIFT_LABELS, POSITION_IDS, "attention_mask"}
_MODEL_INPUT = re.compile(
    r"pixel_.*|.*_grid_thw|image_(sizes|patches|embeds)|input_(features|values).*|inputs_embeds"
    r"|decoder_input_ids|cross_attention_mask|mm_token_type_ids"
)
_LOSS_WEIGHTS = re.compile(r"(.*_)?masks?|(loss|token|label)s?_(weights?|scales?)|weights?")
WEIGHTS = "mask", "prompt_mask", "weight", "weights", "loss_weight", "loss_weights", "loss_scale"
"""The usual names of columns that weight the loss."""
TARGETS = "label_ids", "labels_ids", "shifted_labels", "target_ids", "targets"
"""Names that other programs give to labels."""
_NOT_FOR_THE_LOSS = re.compile(r".*(attention|special_tokens|image|pixel|video|audio).*")


def refuse_unread_masks(given: PackedRows, passed: Set[str]) -> None:
    """Raise for a column that may weight or mask the loss."""
    for name in sorted(given.names - passed - LOSS_MASKS.keys()):
        if _LOSS_WEIGHTS.fullmatch(name) and not _NOT_FOR_THE_LOSS.fullmatch(name):
            raise InvalidValueError(
                f"The rows have the column {name!r}, which may weight or mask the loss, but the "
                "collator doesn't read it. If it is 1 on trained tokens and 0 on others, rename it "
                f"to 'loss_mask'. Otherwise remove it, or pass it on with keep=[{name!r}]."
            )


def refuse_unread_targets(given: PackedRows, passed: Set[str]) -> None:
    """Raise for a column that may hold the targets, if the tokens would be trained in its place."""
    if has_labels(given):
        return
    for name in sorted(given.names.intersection(TARGETS) - passed):
        sizes = [len(row[name]) for row in given.rows if isinstance(row.get(name), Sized)]
        if sizes == given.widths.tolist():
            raise InvalidValueError(
                f"The rows have the column {name!r}, which may hold the targets, but the collator "
                f"doesn't read it. Rename it to 'labels', or to {SHIFT_LABELS!r} if it holds the "
                f"target after each token. Otherwise remove it, or pass it on with keep=[{name!r}]."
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
    if given.has_packs and not given.is_stream("labels"):
        raise InvalidValueError(
            "An encoder-decoder model needs 'labels' and 'labels_lengths'. Pack with "
            "budgets={'labels': N}, and don't carry 'labels'. If a trainer removed a column, set "
            "remove_unused_columns=False."
        )
    if masks := sorted(given.names & {*LOSS_MASKS, SHIFT_LABELS} - {"labels"}):
        raise InvalidValueError(
            f"An encoder-decoder model has no use for {masks[0]!r}. Remove the column, and put "
            "-100 in 'labels' where there should be no loss."
        )
    given.require_known_sequences()


def require_isolating_versions() -> None:
    """transformers isn't a required dependency, so its version must be checked here."""
    try:
        found = {name: metadata.version(name) for name in _ISOLATES_FROM}
    except metadata.PackageNotFoundError:
        return
    for name, least in _ISOLATES_FROM.items():
        if Version(found[name]).release < Version(least).release:
            raise InvalidValueError(
                f"With {name} {found[name]}, sdpa and eager attention may ignore the boundaries in "
                f"position_ids, so that packed sequences attend to each other. Upgrade to {least}, "
                "or use Collator.for_model(model)."
            )
