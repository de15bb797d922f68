"""Timing, targets and tables."""

import gc
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

missed: list[str] = []
headline: dict[tuple[str, str], float] = {}
"""Seconds by packer and shape, for the picture."""


def best(
    work: Callable[[], Any], runs: int = 7, budget: float = 20, before: Callable[[], Any] = int
) -> float:
    """The least seconds of several runs, each after an untimed `before`.

    Slow work stops at two, once `budget` is spent.
    """
    times: list[float] = []
    gc.collect()
    while len(times) < runs and (len(times) < 2 or sum(times) < budget):
        before()
        started = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - started)
        del result
    return min(times)


def best_in_turns(*works: Callable[[], Any], turns: int = 5) -> list[float]:
    """`best` of each, taking turns, so that a slow spell of the machine meets all of them."""
    rounds = [[best(work, runs=3) for work in works] for _ in range(turns)]
    return [min(times) for times in zip(*rounds, strict=True)]


def in_new_process(code: str, **options: Any) -> str:
    root = Path(__file__).resolve().parents[1]
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True, cwd=root, **options
    ).stdout


def memory(field: str) -> int:
    """This process's `VmRSS`, or its peak `VmHWM`, in bytes. Linux only."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024


def require(condition: bool, what: str) -> None:
    """A time is worth nothing if the result is wrong."""
    if not condition:
        sys.exit(f"Wrong result: {what}")


def verdict(what: str, reached: bool, aim_reached: bool | None = None) -> str:
    if not reached:
        missed.append(what)
        return "MISSED"
    return "aim met" if aim_reached else "met"


def heading(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    row(*columns)
    print("|" + "---|" * len(columns))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def ms(seconds: float) -> str:
    return f"{seconds * 1000:,.1f} ms" if seconds < 0.1 else f"{seconds * 1000:,.0f} ms"
