"""Pack a sample, or a Parquet file, and show the rows and the padding saved."""

import argparse
import sys
import time
from itertools import cycle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from rich.console import Console
from rich.table import Table
from rich.text import Text

import arrowpack as ap

WIDTH = 64


def sample() -> pa.Table:
    """Ten thousand rows with lengths like those of chat data."""
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(4.6, 0.6, 10_000), 1, 512).astype(np.int32)
    offsets = np.concatenate([[0], lengths.cumsum()])
    tokens = rng.integers(0, 50_000, offsets[-1], dtype=np.int32)
    return pa.table({"input_ids": pa.ListArray.from_arrays(offsets, tokens)})


def bar(lengths: list[int], seq_length: int) -> Text:
    """A row drawn to scale: a shade for each piece, and dots for padding."""
    edges = np.cumsum([0, *lengths]) * WIDTH // seq_length
    line = Text()
    for cells, (shade, colour) in zip(np.diff(edges), cycle([("█", "cyan"), ("▒", "magenta")])):
        line.append(shade * cells, colour)
    return line.append("·" * (WIDTH - edges[-1]), "dim")


def show(table: pa.Table, seq_length: int) -> None:
    reports: list[ap.Report] = []
    packed = ap.pack(table, seq_length, overflow="truncate", on_report=reports.append)
    started = time.perf_counter()  # the first call also compiles, so time a second
    ap.pack(table, seq_length, overflow="truncate")
    milliseconds = 1000 * (time.perf_counter() - started)

    [report], console = reports, Console(highlight=False)
    packs = packed["seq_lengths"][:: max(len(packed) // 5, 1)][:5].to_pylist()
    console.print("Padded, one sequence per row:", style="bold")
    for pack in packs:
        console.print(" ", bar(pack[-1:], seq_length))
    console.print("Packed:", style="bold")
    for pack in packs:
        console.print(" ", bar(pack, seq_length))

    summary = Table("", box=None, padding=(0, 2))
    for heading in (f"Rows of {seq_length:,}", "Padding tokens", "Filled"):
        summary.add_column(heading, justify="right")
    unpacked = report.sequences - report.sequences_empty
    for name, rows in (("Padded", unpacked), ("Packed", report.packs)):
        room = rows * seq_length
        filled = report.tokens_out / max(room, 1)
        summary.add_row(name, f"{rows:,}", f"{room - report.tokens_out:,}", f"{filled:.1%}")
    saved = unpacked - report.packs
    summary.add_row("Saved", f"{saved:,}", f"{saved * seq_length:,}", style="bold")
    console.print("", summary)
    console.print(
        f"\nPacked {report.tokens_out:,} of {report.tokens_in:,} tokens in {milliseconds:.1f} ms; "
        f"{report.tokens_dropped:,} were truncated."
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument("file", nargs="?", help="a Parquet file of tokenised rows")
    parser.add_argument("--seq-length", type=int, default=512)
    args = parser.parse_args()
    try:
        show(pq.ParquetFile(args.file).read() if args.file else sample(), args.seq_length)
    except (ap.ArrowpackError, pa.ArrowException, OSError) as error:
        sys.exit(f"{args.file or 'The sample'}: {error}")


if __name__ == "__main__":
    main()
