"""Timing, targets and tables."""

import gc
import os
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import pyarrow as pa

CORES = (1, 2)

missed: list[str] = []
missed_aims: list[str] = []
headline: dict[str, list[float]] = {}
"""For the picture: the tokens per second of each way to train, by shape."""


def best(
    work: Callable[[], Any],
    runs: int = 7,
    budget: float = 20,
    before: Callable[[], Any] | None = None,
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    """The least seconds of several runs, each after an untimed `before`.

    Slow work stops at two, once `budget` is spent.
    """
    times: list[float] = []
    gc.collect()
    while len(times) < runs and (len(times) < 2 or sum(times) < budget):
        if before is not None:
            before()
        started = clock()
        result = work()
        times.append(clock() - started)
        del result
    return min(times)


def best_in_turns(*works: Callable[[], Any], turns: int = 5, **how: Any) -> list[float]:
    return least_in_turns(partial(best, runs=3, **how), works, turns)


def least_in_turns(
    seconds: Callable[[Any], float], cases: Collection[Any], turns: int
) -> list[float]:
    """The cases take turns, so that a slow period of the machine affects them all."""
    rounds = [[seconds(case) for case in cases] for _ in range(turns)]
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


def bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def require(condition: bool, what: str) -> None:
    """A time means nothing if the result is wrong."""
    if not condition:
        sys.exit(f"Wrong result: {what}")


def target(what: str, reached: bool, aim_reached: bool = True) -> None:
    """A missed target fails the run. A missed aim is only listed."""
    if not reached:
        missed.append(what)
    elif not aim_reached:
        missed_aims.append(what)


@contextmanager
def on_cores(count: int) -> Iterator[None]:
    """Limit pyarrow's threads, this thread, and new processes to this many cores."""
    cores, threads = os.sched_getaffinity(0), pa.cpu_count()
    os.sched_setaffinity(0, sorted(cores)[:count])
    pa.set_cpu_count(count)
    try:
        with mock.patch.dict(os.environ, OMP_NUM_THREADS=str(count)):
            yield
    finally:
        os.sched_setaffinity(0, cores)
        pa.set_cpu_count(threads)


def heading(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    row(*columns)
    print("|" + "---|" * len(columns))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def ms(seconds: float) -> str:
    return f"{seconds * 1000:,.1f} ms" if seconds < 0.1 else f"{seconds * 1000:,.0f} ms"
