"""Time arrowpack beside its peers, and print the results as Markdown tables."""

import argparse
import importlib
import os
import platform
import sys
from importlib.metadata import version
from pathlib import Path

from benchmarks import measure

SUITES = [
    *("defaults", "calls"),
    *("tables", "paths", "files", "real_ids", "inputs", "tasks", "text"),
    *("tight", "trees", "budgets", "balance", "layouts", "loading", "mix", "export", "training"),
    *(
        "steps",
        "costs",
        "hybrids",
        "tree_training",
        "trainers",
        "scoring",
        "commands",
        "packers",
        "token_files",
    ),
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--scale", type=float, default=1, help="a share of the usual input size")
    parser.add_argument("--picture", type=Path, help="draw the speeds of the steps suite here")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}")

    packages = ", ".join(
        f"{name} {version(name)}" for name in ("pyarrow", "numba", "datasets", "trl")
    )
    machine = f"{os.cpu_count()} cores, {platform.machine()}"
    print(f"{machine}, Python {platform.python_version()}, {packages}")
    for suite in args.suites or SUITES:
        importlib.import_module(f"benchmarks.{suite}").run(args.scale)
    if args.picture and measure.headline:
        importlib.import_module("benchmarks.picture").draw(measure.headline, args.picture)
    if measure.missed_aims:
        print("\nAims not reached:\n" + "\n".join(measure.missed_aims))
    if measure.missed:
        sys.exit("Targets missed:\n" + "\n".join(measure.missed))


if __name__ == "__main__":
    main()
