"""The column names that mean something to a trainer."""

from arrowpack.options import IGNORE_INDEX

INPUT_IDS = "input_ids"
SHIFT_LABELS = "shift_labels"
"""The column that holds, at each token, the target that follows it."""
TREE = "tree_"
"""In tree packs, this starts the name of the column of tokens. A trainer that doesn't know trees
then finds no `input_ids` and stops. Otherwise it would train each answer without its question."""
PREFIX_LENGTHS = "prefix_lengths"
_TRAINED_PARTS = (
    *("completion", "assistant", "assistant_tokens", "loss", "label", "labels", "target"),
    *("train", "response", "answer", "output", "action"),
)
LOSS_MASKS = {"labels": IGNORE_INDEX} | {
    f"{part}_{mask}": 0 for part in _TRAINED_PARTS for mask in ("mask", "masks")
}
"""The columns that take tokens out of the loss, and the value by which each does."""


def describes_tokens(name: str) -> bool:
    """Whether a column of this name goes beside the tokens, and so is not the tokens."""
    is_mask = name.endswith(("_mask", "_masks"))
    return is_mask or name in ("labels", "position_ids", "token_type_ids")
