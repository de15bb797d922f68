"""Running the tasks of a job, on threads or on any executor, with a progress bar."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor, as_completed, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from arrowpack.jobs.options import MAX_DEFAULT_WORKERS
from arrowpack.sources.base import Tick, Unit
from arrowpack.storage.claim import Claim
from arrowpack.util.threads import give_threads, stopped_by


class Task(NamedTuple):
    work: Callable[[Tick], Any]
    """It must pickle, and be safe to run twice: a cluster retries the tasks of a lost worker."""
    size: int


class Runner:
    def __init__(
        self, workers: int | None = 1, executor: Executor | None = None, progress: bool = False
    ) -> None:
        self.workers = workers or min(pa.cpu_count(), MAX_DEFAULT_WORKERS)
        self.executor = executor
        self._progress = progress
        self.claim: Claim | None = None
        """It must be set while tasks write."""

    @contextmanager
    def stage(self, label: str, size: int) -> Iterator[Tick]:
        """A progress bar for local work. After the block ends, any thread that ticks is stopped."""
        over = threading.Event()
        with ExitStack() as stack:
            show = None
            if self._progress:
                from arrowpack.jobs.progress import progress_bar

                show = stack.enter_context(progress_bar(label, size))
            stack.callback(over.set)

            def tick(share: float, tokens: int) -> None:
                if over.is_set():
                    raise CancelledError
                if show is not None:
                    show(share, tokens)

            yield tick

    @contextmanager
    def alone(self, label: str, size: int) -> Iterator[Tick]:
        """`stage`, for work on this thread that all workers may help with."""
        give_threads(self.workers)
        try:
            with self.stage(label, size) as tick:
                yield tick
        finally:
            give_threads(1)

    def scan(self, work: Callable[[Unit, Tick], Any], units: Sequence[Unit]) -> list[Any]:
        return self.run("Scanning", [Task(partial(work, unit), unit.size) for unit in units])

    def run(
        self, label: str, tasks: Sequence[Task], on_result: Callable[[Any], object] | None = None
    ) -> list[Any]:
        """The results in order. `on_result` gets each as soon as it is ready."""
        if not tasks:
            return []
        with ExitStack() as stack:
            executor = self.executor or stack.enter_context(self._threads(len(tasks)))
            # Entered last, so that it stops the threads before their pool waits for them.
            tick = stack.enter_context(self.stage(label, sum(task.size for task in tasks)))
            claim = self.claim
            futures = []
            try:
                for task in tasks:
                    futures.append(
                        executor.submit(
                            _run_task, task.work, None if self.executor else tick, claim
                        )
                    )
                for future in as_completed(futures):
                    result, share, tokens = future.result()
                    tick(share, tokens)
                    if on_result is not None:
                        on_result(result)
            except BaseException as error:
                if self.executor and claim and isinstance(error, Exception):
                    # Dask's futures don't say which tasks run, and cancelling one doesn't stop it.
                    # Without the marker all end soon, so none writes after the caller cleans up.
                    with suppress(OSError):
                        claim.marker.remove()
                    wait(futures)
                for future in futures:
                    future.cancel()
                raise
        return [future.result()[0] for future in futures]

    def _threads(self, tasks: int) -> Executor:
        """Workers that have no task of their own help to parse the input of the others."""
        each = max(self.workers // tasks, 1)
        return ThreadPoolExecutor(self.workers, initializer=give_threads, initargs=(each,))


def _run_task(
    work: Callable[[Tick], Any], live: Tick | None, claim: Claim | None
) -> tuple[Any, float, int]:
    """A task in another process can't reach the bar, so its ticks come back with its result."""
    ticks: list[tuple[float, int]] = []
    check = claim.watcher() if claim and (live is None or claim.marker.scheme) else None

    def tick(share: float, tokens: int) -> None:
        if check is not None:
            check()
        if live is None:
            ticks.append((share, tokens))
        else:
            live(share, tokens)

    tick(0, 0)
    with stopped_by(lambda: tick(0, 0)):
        result = work(tick)
    return result, sum(share for share, _ in ticks), sum(tokens for _, tokens in ticks)
