"""The Parquet job on the token ids of real text, which compress unlike random ones."""

import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import arrowpack as ap
from arrowpack.sources.parquet import PACKS_ROW_GROUP_BYTES
from benchmarks.measure import best_in_turns, heading, on_cores, require, row, target
from benchmarks.text import GPT2, SEQ_LENGTH, source_files

TOKENS = Path(__file__).resolve().parents[2] / "shared" / "data" / "tokens"
PLAIN = {"compression": "zstd", "compression_level": 1, "write_statistics": False}
LIKE_THE_JOB = {**PLAIN, "use_dictionary": ["labels.list.element"], "write_page_checksum": True}


def corpora(scale: float) -> dict[str, pa.ChunkedArray]:
    """The rows of three texts, under GPT-2's tokenizer."""
    texts = pa.table({"text": list(source_files(int(50e6 * scale)))})
    tables = {
        "GSM8K": pq.read_table(TOKENS / "gsm8k_gpt2.parquet"),
        "The Rust book": pq.read_table(TOKENS / "rust_book_gpt2.parquet"),
        "Python files": ap.tokenize(texts, GPT2, special_tokens="text"),
    }
    return {name: table["input_ids"] for name, table in tables.items()}


def with_labels(ids: pa.ChunkedArray) -> pa.Table:
    """In the types that `datasets` gives to these two columns."""
    return pa.table(
        {"input_ids": ids.cast(pa.list_(pa.int32())), "labels": ids.cast(pa.list_(pa.int64()))}
    )


def run(scale: float) -> None:
    heading(
        "Real token ids",
        *("Text", "Tokens", "Bytes per label", "With plain pages", "Times those"),
        *("CPU time", "pyarrow's", "Times that"),
    )
    for name, ids in corpora(scale).items():
        with tempfile.TemporaryDirectory() as folder, on_cores(1):
            compare(name, ids, Path(folder), int(2e7 * scale))


def compare(name: str, ids: pa.ChunkedArray, folder: Path, least_tokens: int) -> None:
    source, out = folder / "rows.parquet", folder / "out"
    rows = with_labels(ids)
    distinct = len(ids.combine_chunks().flatten())
    job = partial(ap.pack_files, seq_length=SEQ_LENGTH, overflow="split", position_ids=False)

    pq.write_table(rows, source)
    job(source, once := folder / "once.parquet")
    packs = pq.read_table(once)
    pq.write_table(
        packs, plain := folder / "plain", group_rows(packs), use_dictionary=False, **PLAIN
    )
    ours, theirs = (label_bytes(path) / distinct for path in (once, plain))
    target(f"bytes, {name}", ours <= 1.2 * theirs, ours <= theirs)

    # Small texts are repeated for the times. The sizes above are without repeats.
    pq.write_table(pa.concat_tables([rows] * max(least_tokens // distinct, 1)), source)
    job(source, out)
    packs = pq.read_table(out)

    def pack() -> None:
        shutil.rmtree(out)
        require(job(source, out, workers=1).packs == len(packs), "the job")

    def read_and_write() -> None:
        pq.read_table(source)
        pq.write_table(packs, folder / "copy.parquet", group_rows(packs), **LIKE_THE_JOB)

    seconds, peer = best_in_turns(pack, read_and_write, turns=3, clock=time.process_time)
    target(f"CPU time, {name}", seconds <= 1.1 * peer, seconds <= peer)
    sizes = f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}×"
    row(
        name, f"{distinct:,}", *sizes, f"{seconds:.2f} s", f"{peer:.2f} s", f"{seconds / peer:.2f}×"
    )


def group_rows(packs: pa.Table) -> int:
    return len(packs) * PACKS_ROW_GROUP_BYTES // packs.nbytes


def label_bytes(path: Path) -> int:
    metadata = pq.read_metadata(path)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return sum(group.column(1).total_compressed_size for group in groups)
