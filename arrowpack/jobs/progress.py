"""Showing progress on stderr: a bar in a terminal, and a plain line now and then in a log."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta

from arrowpack.sources.base import Tick

_SECONDS_BETWEEN_LINES = 30


def shown_progress(label: str, size: int) -> AbstractContextManager[Tick]:
    is_notebook = "ipykernel" in sys.modules
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    return _bar(label, size) if is_terminal or is_notebook else _lines(label, size)


class _Meter:
    """The work that is done so far, from the ticks of any number of threads."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.done = 0.0
        self._tokens = 0
        self._started = time.monotonic()

    def add(self, share: float, tokens: int) -> None:
        self.done += share
        self._tokens += tokens

    def seconds(self) -> float:
        return max(time.monotonic() - self._started, 1e-3)

    def rate(self) -> str:
        """Empty for work that counts no tokens."""
        return f"{self._tokens / self.seconds() / 1e6:,.2f}M tokens/s" if self._tokens else ""


@contextmanager
def _lines(label: str, size: int) -> Iterator[Tick]:
    """Lines such as `Packing: 42%, 31.50M tokens/s, 0:12:05 left`, and one at the end."""
    meter = _Meter()
    last_line = 0.0

    def write(*facts: str) -> None:
        print(f"{label}: {', '.join(filter(None, facts))}", file=sys.stderr, flush=True)

    def advance(share: float, tokens: int) -> None:
        nonlocal last_line
        with meter.lock:
            meter.add(share, tokens)
            seconds = meter.seconds()
            if seconds - last_line < _SECONDS_BETWEEN_LINES or not meter.done:
                return
            last_line = seconds
            done = meter.done / max(size, meter.done)  # `size` may be an estimate
            write(
                f"{min(done, 0.99):.0%}", meter.rate(), f"{_clock(seconds / done - seconds)} left"
            )

    yield advance
    write("100%", meter.rate(), f"took {_clock(meter.seconds())}")


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def _bar(label: str, size: int) -> Iterator[Tick]:
    """rich is slow to load, so only a job that shows a bar imports it."""
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[rate]}"),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
    )
    console = Console(stderr=True)
    with progress.Progress(
        *columns, console=console, redirect_stdout=False, speed_estimate_period=300
    ) as bar:
        task = bar.add_task(label, total=size, rate="")
        meter = _Meter()

        def advance(share: float, tokens: int) -> None:
            with meter.lock:
                meter.add(share, tokens)
            bar.update(task, advance=share, rate=meter.rate())

        yield advance
        bar.update(task, completed=size)
