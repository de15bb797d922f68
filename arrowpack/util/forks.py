"""Locks that a fork waits for, since the child would hang if another thread held one."""

# These two take locks of their own before a fork, which an import needs. Hooks run in reverse order
# of registration, so with this order ours runs first.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import sys
import threading
from typing import Any

importing = threading.RLock()
_held: list[Any] = []


def _acquire() -> None:
    importing.acquire()
    numba = sys.modules.get("numba.core.compiler_lock")
    if compiling := getattr(numba, "global_compiler_lock", None):
        compiling.acquire()
        _held.append(compiling)


def _release() -> None:
    while _held:
        _held.pop().release()
    importing.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire, after_in_parent=_release, after_in_child=_release)
