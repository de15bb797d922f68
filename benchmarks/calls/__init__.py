"""Every command and public call beside a baseline, on a small and a large input.

A baseline is what a user would write without arrowpack, or else the reading and writing that the
call can't avoid. So a gap above 1 shows where to look, and isn't always a fault. The list is sorted
by the gap on the large input. The tests and the other suites check the results.
"""

import resource
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import torch
from typer.main import get_command

import arrowpack as ap
from arrowpack.cli import app
from benchmarks.calls.cases import GROUPS
from benchmarks.calls.data import Data
from benchmarks.measure import heading, on_cores, require, row

ROWS = {"small": 200, "large": 100_000}
ENOUGH_SECONDS = 0.5
MOST_RUNS = 30
NOT_CALLS = {"ArrowpackError", "ArrowpackWarning"}


class Timing(NamedTuple):
    seconds: float
    baseline: float

    @property
    def gap(self) -> float:
        return self.seconds / self.baseline

    def cells(self) -> tuple[str, str]:
        digits = 2 if self.seconds < 0.01 else 0
        return f"{self.seconds * 1000:,.{digits}f} ms", f"{self.gap:.2f}×"


def run(scale: float) -> None:
    datasets.disable_progress_bars()
    timings = defaultdict[tuple[str, str], list[Timing]](list)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on one core, a second thread only spins
    with on_cores(1), warnings.catch_warnings():
        warnings.simplefilter("ignore", ap.ArrowpackWarning)
        for rows in ROWS.values():
            with tempfile.TemporaryDirectory() as folder:
                data = Data(max(int(rows * scale), ROWS["small"]), Path(folder))
                for group in GROUPS:
                    for name, ours, baseline, theirs in group(data):
                        timings[name, baseline].append(in_turns(ours, theirs))
    torch.set_num_threads(threads)

    columns = (column for size in ROWS for column in (size.title(), "Gap"))
    heading("Every call: CPU time on one core", "Call", "Baseline", *columns)
    for names, found in sorted(timings.items(), key=lambda item: -item[1][-1].gap):
        row(*names, *(cell for timing in found for cell in timing.cells()))

    timed = {name.split("`")[1].split(".")[0] for name, _ in timings}
    commands = {f"arrowpack {name}" for name in get_command(app).commands}
    untimed = {*ap.__all__, *commands} - NOT_CALLS - timed
    require(not untimed, f"no case times {sorted(untimed)}")


def in_turns(ours: Callable[[], Any], theirs: Callable[[], Any]) -> Timing:
    """The least CPU time of each. The first run may load code, so there are at least two."""
    runs: list[tuple[float, float]] = []
    while len(runs) < 2 or (len(runs) < MOST_RUNS and sum(map(sum, runs[1:])) < ENOUGH_SECONDS):
        runs.append((cpu_seconds(ours), cpu_seconds(theirs)))
    our_times, their_times = zip(*runs, strict=True)
    return Timing(min(our_times), min(their_times))


def cpu_seconds(work: Callable[[], Any]) -> float:
    """With the time of the processes that it starts."""
    children = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    started = time.process_time()
    work()
    own = time.process_time() - started
    return own + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - children
