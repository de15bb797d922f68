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
from arrowpack.jobs.progress import shown_progress
from arrowpack.jobs.surveys import SharedSurveys
from arrowpack.sources.base import Tick, Unit
from arrowpack.storage.claim import Claim
from arrowpack.util.threads import give_threads, stopped_by


class Task(NamedTuple):
    """Work for one worker, and its share of the progress bar."""

    work: Callable[[Tick], Any]
    """This must pickle, and be safe to run twice: a cluster retries the tasks of a lost worker."""
    size: int


class Runner:
    """Runs tasks on the given executor, or else on threads of this process."""

    def __init__(
        self, workers: int | None = 1, executor: Executor | None = None, progress: bool = False
    ) -> None:
        self.workers = workers or min(pa.cpu_count(), MAX_DEFAULT_WORKERS)
        self.executor = executor
        self._shows_progress = progress
        self.claim: Claim | None = None
        """The claim on the destination. Set it before running tasks that write."""
        self.surveys: SharedSurveys | None = None
        """Set if other processes work on the same job."""

    @contextmanager
    def progress(self, label: str, size: int) -> Iterator[Tick]:
        """A progress bar for local work. After the block ends, any thread that ticks is stopped."""
        ended = threading.Event()
        with ExitStack() as stack:
            show = None
            if self._shows_progress:
                show = stack.enter_context(shown_progress(label, size))
            stack.callback(ended.set)

            def tick(share: float, tokens: int) -> None:
                if ended.is_set():
                    raise CancelledError
                if show is not None:
                    show(share, tokens)

            yield tick

    @contextmanager
    def on_this_thread(self, label: str, size: int) -> Iterator[Tick]:
        """`progress`, for work that is not split into tasks. All workers may help with it."""
        give_threads(self.workers)
        try:
            with self.progress(label, size) as tick:
                yield tick
        finally:
            give_threads(1)

    def scan(self, work: Callable[[Unit, Tick], Any], units: Sequence[Unit]) -> list[Any]:
        return self.survey("Scanning", [Task(partial(work, unit), unit.size) for unit in units])

    def survey(self, label: str, tasks: Sequence[Task]) -> list[Any]:
        """`run`, for tasks that only read, and whose small results each process of a job needs."""
        if self.surveys is None:
            return self.run(label, tasks)
        order = self.surveys.order(len(tasks))
        shared = [Task(partial(self.surveys.once, *task), task.size) for task in tasks]
        results = dict(zip(order, self.run(label, [shared[at] for at in order]), strict=True))
        return [results[at] for at in range(len(tasks))]

    def run(
        self, label: str, tasks: Sequence[Task], on_result: Callable[[Any], object] | None = None
    ) -> list[Any]:
        """Run the tasks, and return their results in order. `on_result` gets each at once."""
        if not tasks:
            return []
        with ExitStack() as stack:
            executor = self.executor or stack.enter_context(self._threads(len(tasks)))
            # Entered last, so that it stops the threads before their pool waits for them.
            tick = stack.enter_context(self.progress(label, sum(task.size for task in tasks)))
            claim = self.claim
            live_tick = None if self.executor else tick
            futures = []
            try:
                for task in tasks:
                    futures.append(executor.submit(_run_task, task.work, live_tick, claim))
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
        """A pool for this many tasks. Spare workers help the others to parse their input."""
        threads_per_task = max(self.workers // tasks, 1)
        return ThreadPoolExecutor(
            self.workers, initializer=give_threads, initargs=(threads_per_task,)
        )


def _run_task(
    work: Callable[[Tick], Any], live_tick: Tick | None, claim: Claim | None
) -> tuple[Any, float, int]:
    """The task's result, and the progress and tokens that it couldn't report while it ran.

    A task in another process can't reach the progress bar, so it has no `live_tick`.
    """
    ticks: list[tuple[float, int]] = []
    check = None
    # A lock protects the threads of this process. Any other task watches the marker.
    if claim is not None and (live_tick is None or not claim.is_locked):
        check = claim.watcher()

    def tick(share: float, tokens: int) -> None:
        if check is not None:
            check()
        if live_tick is None:
            ticks.append((share, tokens))
        else:
            live_tick(share, tokens)

    tick(0, 0)
    with stopped_by(lambda: tick(0, 0)):
        result = work(tick)
    return result, sum(share for share, _ in ticks), sum(tokens for _, tokens in ticks)
