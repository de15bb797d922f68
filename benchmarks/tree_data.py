"""The tokenised rows that the benchmarks of tree packs use. Each function gives a table."""

import gzip
import json
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import arrowpack as ap

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).resolve().parents[2] / "shared" / "data" / "text"


def _rows(name: str, count: int | None) -> list[dict[str, Any]]:
    with (gzip.open if name.endswith(".gz") else open)(TEXT / name, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file][:count]


def _tokenised(chats: list[Any], reasoning: str) -> pa.Table:
    """With SmolLM2's tokenizer and Qwen3's template. The column `chat` numbers the chats."""
    template = (files("trl") / "chat_templates" / "qwen3.jinja").read_text(encoding="utf-8")
    rows = [{"chat": number, "messages": messages} for number, messages in enumerate(chats)]
    return ap.tokenize(rows, SMOL, chat_template=template, reasoning=reasoning, keep=["chat"])


@cache
def split_chats(count: int | None = None) -> pa.Table:
    """Real agent runs, with a sequence for each turn."""
    return _tokenised([row["messages"] for row in _rows("tau_airline.jsonl.gz", count)], "split")


@cache
def whole_chats(count: int | None = None) -> pa.Table:
    """The same runs with one sequence each, so that they share little but the system prompt."""
    return _tokenised([row["messages"] for row in _rows("tau_airline.jsonl.gz", count)], "drop")


@cache
def pairs(count: int | None = None) -> pa.Table:
    """Real preference pairs. Pack them with `group_by="pair"`."""
    return ap.tokenize(_rows("gsm8k_preference.jsonl", count), SMOL)


@cache
def long_reasoning(count: int | None = None) -> pa.Table:
    """Random chats in which each turn has long reasoning that later turns don't repeat."""
    random = np.random.default_rng(0)

    def text(mean: int) -> np.ndarray:
        return random.integers(10, 49152, 1 + int(random.gamma(4, mean / 4)), np.int32)

    system = text(300)
    rows: dict[str, list[Any]] = {"input_ids": [], "assistant_masks": [], "chat": []}
    for chat in range(count or 200):
        history = system
        for _ in range(random.integers(2, 7)):
            history = np.concatenate([history, text(80)])
            reasoning, answer = text(1200), text(150)
            ids = np.concatenate([history, reasoning, answer])
            rows["input_ids"].append(ids)
            rows["assistant_masks"].append((np.arange(len(ids)) >= len(history)).astype(np.int8))
            rows["chat"].append(chat)
            history = np.concatenate([history, answer])
    return pa.table(rows)
