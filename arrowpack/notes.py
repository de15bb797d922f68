"""The keys of `Report.notes`, which counts what was left out that no other field counts.

A key is a kind, or a kind and a name: `"turn key: score"`.
"""

PADDING = "padding tokens that the attention mask marks"
TURN_KEY = "turn key"
SWITCHED_OFF = "rows that the data switches off"
DROPPED_REASONING = "turns whose reasoning is dropped"
SPLIT_CHATS = "chats that are split to train their reasoning"
LAST_TURNS = "chats whose untrained last turns are left out"
EMPTY_PROMPTS = "rows with an empty prompt"
EQUAL_PAIRS = "pairs with equal sides"
UNTRAINED_PACKS = "packs with no trained token"
LEFT_OUT_PACKS = "packs that are left out, with no trained token"


def note(kind: str, name: object) -> str:
    return f"{kind}: {name!s:.80}"
