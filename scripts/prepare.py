#!/usr/bin/env python
"""`arrowpack prepare`, with the flags and defaults that this script had in release 0.1.0.

Unlike the command, it truncates plain text and keeps its EOS, and it uses one worker.
"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from arrowpack.cli.display import show_report
from arrowpack.cli.flags import read_template
from arrowpack.cli.messages import plain_messages
from arrowpack.jobs.pack.stages import column_names
from arrowpack.jobs.prepare import prepare_files
from arrowpack.options import OVERFLOWS, STRATEGIES
from arrowpack.storage.sources import find_files, parse_sources

ROW_FORMATS = [["messages"], ["prompt", "completion"], ["text"]]


def column_options(args: argparse.Namespace) -> dict[str, str]:
    """The columns that the flags name, or else the first of `ROW_FORMATS` that the rows have."""
    named = {name: vars(args)[name] for names in ROW_FORMATS for name in names if vars(args)[name]}
    if not named:
        present = column_names(find_files(parse_sources(args.source), as_text=True))
        found = next((names for names in ROW_FORMATS if set(names) <= set(present)), [])
        named = dict(zip(found, found, strict=True))
    return {f"{name}_column": column for name, column in named.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("source", nargs="+", help="files, folders, globs or URIs")
    add("destination", help="one file if it ends in .parquet, else a folder of parts")
    add("--tokenizer", required=True, help="a name on the Hugging Face Hub, or a folder")
    add("--seq-length", required=True, type=int, help="tokens in a pack")
    add("--strategy", default="bfd", choices=STRATEGIES)
    add("--overflow", choices=OVERFLOWS, help="default: truncate, keep the EOS, and warn")
    for role in ("text", "prompt", "completion", "messages"):
        add(f"--{role}-column", dest=role, metavar="NAME", help=f"default: {role}")
    add("--chat-template", type=Path, metavar="FILE", help="instead of the tokenizer's")
    add("--keep", action="append", default=[], metavar="NAME", help="a column to carry along")
    add(
        "--workers", type=int, default=1, help="shards at a time; the tokenizer has its own threads"
    )
    add("--seed", type=int, help="shuffle the packs; default order: longest first")
    add("--overwrite", action="store_true", help="replace what arrowpack wrote before")
    add("--json", action="store_true", help="print only the report, as JSON")
    args = parser.parse_args()

    with plain_messages({*vars(args), *(f"{name}_column" for name in vars(args))}):
        names = "overflow", "keep", "workers", "seed", "overwrite"
        options = {name: vars(args)[name] for name in names} | column_options(args)
        options |= {"chat_template": args.chat_template and read_template(args.chat_template)}
        options |= {"keep_last": 1, "progress": True}
        where = args.source, args.destination, args.seq_length, args.strategy
        report = prepare_files(*where, args.tokenizer, options, split_text=False)
    if args.json:
        print(json.dumps(asdict(report)))
    else:
        show_report(report)


if __name__ == "__main__":
    main()
