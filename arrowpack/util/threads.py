"""The threads that copy columns."""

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


def in_background(items: Iterator[_T], ahead: int) -> Iterator[_T]:
    """The same items, made on another thread while the consumer is busy with earlier ones."""
    thread = ThreadPoolExecutor(1, "arrowpack-ahead")
    try:
        pending = deque(thread.submit(next, items, None) for _ in range(ahead))
        while (item := pending.popleft().result()) is not None:
            pending.append(thread.submit(next, items, None))
            yield item
    finally:
        thread.shutdown(wait=False, cancel_futures=True)
