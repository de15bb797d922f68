"""Time training steps on a GPU beside their peers, and print a table for a report."""

import argparse
import gc
import os
import sys
import warnings
from functools import partial

import pyarrow.parquet as pq
import torch
import transformers

from benchmarks import measure
from benchmarks.gpu import costs, packs, sharing, trees
from benchmarks.gpu.card import GIB, Card, as_row, failures

STEPS = {
    "packs": packs.run,
    "rollouts": sharing.run,
    "dpo": sharing.dpo,
    "trees": trees.run,
    "encoder": sharing.encoder,
    "compiled": packs.compiled,
    "lora": packs.with_lora,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"any of {', '.join(STEPS)} (the default), or costs"
    )
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--gib", type=float, help="use no more of the card's memory than this")
    parser.add_argument("--rows", type=pq.read_table, help="tokenised rows for the tree packs")
    parser.add_argument("--tiny", action="store_true", help="only show that this code runs")
    args = parser.parse_args()
    # Logits of gigabytes, in a new size at each step, would otherwise fragment the memory.
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    if unknown := set(args.parts) - {*STEPS, "costs"}:
        parser.error(f"there is no part {unknown.pop()}")
    if args.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    if args.device.type != "cuda" and not args.tiny:
        parser.error("another device than CUDA needs --tiny")

    card = card_of(args.device, args.gib, args.tiny)
    warnings.filterwarnings("ignore", "Attention on this batch costs")
    gc.freeze()  # each measurement starts with a collection, which then skips the libraries
    describe(card)
    steps = STEPS | {"trees": partial(trees.run, rows=args.rows)}
    if chosen := [name for name in args.parts or steps if name in steps]:
        columns = "Work", "The peer", "With `enable_packing`", "Faster by", "Peak memory"
        measure.heading(f"Qwen3-0.6B's shapes, in batches of {card.tokens:,} tokens", *columns)
    for name in chosen:
        with as_row(name):
            steps[name](card)
    if "costs" in args.parts:
        costs.run(card)
    if not card.is_tiny:
        print("\nTargets missed:", "; ".join(measure.missed) or "none")
    if failures:
        sys.exit(f"Failed: {'; '.join(failures)}")


def card_of(device: torch.device, gib: float | None, is_tiny: bool) -> Card:
    if device.type != "cuda":
        return Card(device, 0, is_tiny)
    free, total = torch.cuda.mem_get_info()
    memory = free if gib is None else min(gib * GIB, free)
    torch.cuda.set_per_process_memory_fraction(memory / total)
    return Card(device, memory, is_tiny)


def describe(card: Card) -> None:
    name = torch.cuda.get_device_name() if card.is_cuda else card.device.type
    flash = "with" if transformers.utils.is_flash_attn_2_available() else "without"
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{name}, {card.memory / GIB:.0f} GiB, {card.dtype}, {versions}, {flash} flash-attn")


if __name__ == "__main__":
    main()
