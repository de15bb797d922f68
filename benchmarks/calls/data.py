"""The input of all cases. No other suite has these lengths, columns or types."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import transformers

import arrowpack as ap
from benchmarks.real_ids import TOKENS
from benchmarks.text import SMOL, write

SEQ_LENGTH = 768
ROWS_PER_TEXT = 10
"""Tokenising is slow, so only one in this many rows is also given as text, unless they are few."""


class Data:
    """Random paragraphs of the Rust book, with two columns of tokens and two carried ones."""

    def __init__(self, rows: int, folder: Path) -> None:
        self.folder = folder
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
        self.tokenizer.save_pretrained(folder / "tokenizer")
        with (TOKENS.parent / "text" / "rust_book.jsonl").open() as file:
            book = [text for line in file for text in json.loads(line)["text"].split("\n\n")]
        book = [text[:SEQ_LENGTH] for text in book if text.strip() and text.isascii()]
        rng = np.random.default_rng(1)
        chosen = rng.integers(len(book), size=rows)

        self.ids = pa.array(self.tokenizer(book)["input_ids"]).take(chosen)
        self.lengths = self.ids.value_lengths().to_numpy()
        self.flat = self.ids.values.to_numpy()
        mask = pa.array(np.arange(len(self.flat)) % 100 > 20, pa.bool_()).cast(pa.int8())
        columns = {
            "input_ids": self.ids,
            "completion_mask": pa.ListArray.from_arrays(self.ids.offsets, mask),
            "source": pa.array(chosen).cast(pa.string()),
            "score": rng.random(rows),
        }
        self.table = pa.table(columns)
        self.packs = ap.pack(self.table, SEQ_LENGTH)
        self.texts = [book[at] for at in chosen[: max(rows // ROWS_PER_TEXT, 200)]]

        self.parquet = folder / "rows.parquet"
        pq.write_table(self.table, self.parquet)
        self.lines = write(folder / "rows.jsonl", self.table.to_pylist())
        self.text_lines = write(folder / "texts.jsonl", ({"text": text} for text in self.texts))
        self.packed = folder / "packed"
        ap.pack_files(self.parquet, self.packed, SEQ_LENGTH)
        self.packed_ids = folder / "packed_ids"
        ap.pack_files(self.parquet, self.packed_ids, SEQ_LENGTH, columns=["input_ids"])
        self._outputs = 0

    def new(self, suffix: str = "") -> Path:
        """A path that no run has written to."""
        self._outputs += 1
        return self.folder / f"output{self._outputs}{suffix}"
