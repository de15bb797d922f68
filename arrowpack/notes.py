"""`Report.notes`: counts of what was left out or assumed, and a warning for each kind.

A key is a kind, or a kind and a name: `"turn key: score"`.
"""

from collections import defaultdict
from collections.abc import Mapping

from arrowpack.errors import Arg, warn

COLUMN, FORMATS, TURN_KEY, ROLE = "column", "two formats", "turn key", "role"
ARGUMENT = "template argument"
REASONING = "turns whose reasoning is stripped"
ACCEPTED_REASONING = "turns whose reasoning is dropped"
LAST_TURNS = "chats whose untrained last turns are left out"
EQUAL_PAIRS, UNGROUPED_PAIRS = "pairs with equal sides", "sides of pairs packed apart"
UNTRAINED_PACKS = "packs with no trained token"

_MAX_NAMES = 12
_WARNINGS: dict[str, tuple[str | Arg, ...]] = {
    COLUMN: (
        "Rows have columns that other trainers read as part of a sample, but that were not read: "
        "{}. Move their content into the sample, or remove them. To carry them along, name "
        "them in ",
        Arg("keep"),
    ),
    FORMATS: (
        "Rows fit two formats, and were read as the first: {}. Remove the other columns, or choose "
        "a format with an option such as ",
        Arg("messages_column"),
    ),
    TURN_KEY: (
        "Turns have keys that neither arrowpack nor the chat template reads: {}. Remove them, or "
        "use another template",
    ),
    ROLE: (
        "Turns have roles that the chat template doesn't know, and they are not trained: {}. Use "
        "system, user, assistant or tool",
    ),
    ARGUMENT: ("Rows have arguments that the chat template doesn't read: {}. Check the spelling",),
    REASONING: (
        "The chat template strips the reasoning of earlier turns, so it is not trained. Turns: {}. "
        "Pass ",
        *(Arg("reasoning", "split"), " to train each turn as the model sees it at inference, or "),
        *(Arg("reasoning", "drop"), " to accept the loss"),
    ),
    EQUAL_PAIRS: (
        "Truncation left the two sides of a pair equal, so it teaches nothing. Pairs: {}. Raise ",
        *(Arg("seq_length"), ", or pass ", Arg("overflow", "drop")),
    ),
    UNTRAINED_PACKS: (
        "Splitting left packs with no trained token: {}. A batch of only those has no loss, or "
        "NaN. To keep each answer with its prompt, raise ",
        *(Arg("seq_length"), ", or pass ", Arg("overflow", "drop")),
    ),
    UNGROUPED_PAIRS: (
        "Sequences that are sides of pairs were packed apart: {}. To keep each pair in one pack, "
        "pass ",
        Arg("group_by", "pair"),
    ),
}


def note(kind: str, name: object) -> str:
    return f"{kind}: {name!s:.80}"


def warn_of_notes(notes: Mapping[str, int]) -> None:
    found = defaultdict(list)
    for key, count in sorted(notes.items()):
        kind, has_name, name = key.partition(": ")
        found[kind].append(f"{name!r} ({count:,})" if has_name else f"{count:,}")
    for kind, (text, *rest) in _WARNINGS.items():
        if names := found[kind]:
            more = f" and {len(names) - _MAX_NAMES:,} more" * (len(names) > _MAX_NAMES)
            warn(str(text).format(", ".join(names[:_MAX_NAMES]) + more), *rest, ".")
