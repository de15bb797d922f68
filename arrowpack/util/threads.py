"""The threads that copy columns, and those that work ahead of a reader."""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import pyarrow as pa

_T = TypeVar("_T")
_R = TypeVar("_R")


@functools.lru_cache(maxsize=1)
def _pool(threads: int) -> ThreadPoolExecutor:
    """Kept between calls: the allocator reuses memory best on the thread that allocated it."""
    return ThreadPoolExecutor(threads, "arrowpack")


if hasattr(os, "register_at_fork"):  # a forked child has the pool, but none of its threads
    os.register_at_fork(after_in_child=_pool.cache_clear)


def map_in_order(function: Callable[[_T], _R], items: Sequence[_T]) -> Iterator[_R]:
    """`map` on `pyarrow.cpu_count()` threads, which run only a little ahead of the consumer."""
    threads = pa.cpu_count()
    if min(threads, len(items)) <= 1:
        yield from map(function, items)
        return
    pending: deque[Future[_R]] = deque()
    for item in items:
        pending.append(_pool(threads).submit(function, item))
        if len(pending) > 2 * threads:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def map_on_new_threads(function: Callable[[_T], _R], items: Sequence[_T]) -> list[_R]:
    """`map` for a function that calls `map_in_order`, and so must not run on its threads."""
    if min(pa.cpu_count(), len(items)) <= 1:
        return list(map(function, items))
    pool = ThreadPoolExecutor(pa.cpu_count(), "arrowpack-outer")
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


_stopping = threading.local()


@contextmanager
def stopped_by(check: Callable[[], object]) -> Iterator[None]:
    """In this block, `allow_stop` on this thread calls `check`, which raises to stop the work."""
    _stopping.check = check
    try:
        yield
    finally:
        _stopping.check = None


def allow_stop() -> None:
    """For long computations. Ctrl-C interrupts only the main thread."""
    if check := getattr(_stopping, "check", None):
        check()


_task = threading.local()


def give_threads(count: int) -> None:
    """How many threads `map_ahead` may use for the task that runs on this thread."""
    _task.threads = count


def _given_threads() -> int:
    return getattr(_task, "threads", 1)


def map_ahead(function: Callable[[_T], _R], items: Iterator[_T]) -> Iterator[_R]:
    """`map` over a stream that only one thread can read, such as a compressed file."""
    threads = _given_threads()
    if threads == 1:
        yield from map(function, items)
        return

    def result(read: Future[_T | None]) -> _R | None:
        item = read.result()
        return None if item is None else function(item)

    reader = ThreadPoolExecutor(1, "arrowpack-read")
    pool = ThreadPoolExecutor(threads, "arrowpack-parse")
    pending: deque[Future[_R | None]] = deque()
    try:
        while True:
            while len(pending) <= threads:
                pending.append(pool.submit(result, reader.submit(next, items, None)))
            if (found := pending.popleft().result()) is None:
                return
            yield found
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        reader.shutdown(wait=False, cancel_futures=True)


def in_background(items: Iterator[_T], ahead: int) -> Iterator[_T]:
    """The same items, made on another thread while the consumer is busy with earlier ones."""
    threads = _given_threads()
    if threads > 1:  # the memory of a free worker lets it run further ahead
        ahead *= 2
    thread = ThreadPoolExecutor(1, "arrowpack-ahead", give_threads, (threads,))
    try:
        pending = deque(thread.submit(next, items, None) for _ in range(ahead))
        while (item := pending.popleft().result()) is not None:
            pending.append(thread.submit(next, items, None))
            yield item
    finally:
        thread.shutdown(wait=False, cancel_futures=True)
