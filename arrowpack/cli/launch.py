"""`arrowpack run`. The command replaces this process, so it keeps its signals and exit status."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from arrowpack.cli.startup import sitecustomize

_NOT_FOUND, _NOT_RUNNABLE = 127, 126
"""The exit statuses that a shell gives."""


def launch(command: list[str], check: bool) -> None:
    descriptor, name = tempfile.mkstemp(prefix="arrowpack-run-")
    os.close(descriptor)
    paths = [str(Path(sitecustomize.__file__).parent), os.environ.get("PYTHONPATH")]
    variables = {sitecustomize.MARKER: name, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    variables[sitecustomize.CHECK] = "1" if check else ""
    _start_watcher(Path(name))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, os.environ | variables)
    except OSError as error:
        Path(name).unlink()
        print(f"Error: Can't run {command[0]!r}: {error.strerror}.", file=sys.stderr)
        sys.exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE)


def _start_watcher(marker: Path) -> None:
    """The watcher is no child of the command, which may wait until it has no children left."""
    command = os.getpid()
    child = os.fork()
    if child:
        os.waitpid(child, 0)
        return
    try:
        os.setsid()  # so that signals to the command's group don't reach it
        if os.fork() == 0:
            _watch(command, marker)
    finally:
        os._exit(0)


def _watch(command: int, marker: Path) -> None:
    """It ends when a trainer starts, or says that none did."""
    os.closerange(0, 2)
    pause = 0.02 if sys.platform == "linux" else 0.25
    while marker.exists() and _is_running(command):
        time.sleep(pause)
    marker.unlink()
    print("arrowpack: no transformers Trainer ran, so nothing was packed.", file=sys.stderr)
    sys.stderr.flush()


def _is_running(process: int) -> bool:
    """False for a zombie too: its parent may read our stderr to the end before it reaps it."""
    if sys.platform == "linux":
        try:
            state = Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[0]
        except OSError:
            return False
    else:
        command = ["/bin/ps", "-o", "stat=", "-p", str(process)]
        state = subprocess.run(command, capture_output=True, check=False).stdout.strip()
    return state[:1] not in (b"", b"Z")
