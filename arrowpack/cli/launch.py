"""`arrowpack run`. The command replaces this process, so it keeps its signals and exit status."""

from __future__ import annotations

import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from arrowpack.startup import sitecustomize

_NOT_FOUND, _NOT_RUNNABLE = 127, 126
"""The exit statuses that a shell gives."""


def launch(command: list[str]) -> None:
    descriptor, name = tempfile.mkstemp(prefix="arrowpack-run-")
    os.close(descriptor)
    paths = [str(Path(sitecustomize.__file__).parent), os.environ.get("PYTHONPATH")]
    variables = {sitecustomize.MARKER: name, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    process = os.getpid()
    if os.fork() == 0:
        _watch(process, Path(name))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, os.environ | variables)
    except OSError as error:
        Path(name).unlink()
        print(f"Error: Can't run {command[0]!r}: {error.strerror}.", file=sys.stderr)
        sys.exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE)


def _watch(command: int, marker: Path) -> None:
    """A child of the command. It ends when a trainer starts, or says that none did."""
    try:
        os.setsid()  # so that signals to the command's group don't reach it
        os.closerange(0, 2)
        while marker.exists() and os.getppid() == command:
            time.sleep(0.02)
        marker.unlink()
        print("arrowpack: no transformers Trainer ran, so nothing was packed.", file=sys.stderr)
        sys.stderr.flush()
    finally:
        os._exit(0)
