"""The progress bar of a job, on stderr."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn


@contextmanager
def progress_bar(label: str, size: int) -> Iterator[Callable[[float, int], None]]:
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[rate]}"),
        TimeRemainingColumn(),
        TextColumn("left"),
    )
    console = Console(stderr=True)
    with Progress(
        *columns, console=console, redirect_stdout=False, speed_estimate_period=300
    ) as bar:
        task = bar.add_task(label, total=size, rate="")
        started = time.monotonic()
        lock = threading.Lock()
        total = 0

        def advance(share: float, tokens: int) -> None:
            nonlocal total
            with lock:
                total += tokens
                rate = total / max(time.monotonic() - started, 1e-3)
            bar.update(task, advance=share, rate=f"{rate / 1e6:,.2f}M tokens/s" if total else "")

        yield advance
        bar.update(task, completed=size)
