"""Jobs that get a signal at a fixed point, so that no test races the signal against progress.

`python -m tests.interrupted SIGNAL ARGUMENTS...` runs the command, on one worker.
With `step=N` in place of SIGNAL, it is killed at that step: see `at_step`.
"""

import os
import signal
import sys
import time
from contextlib import contextmanager
from itertools import count
from unittest import mock

from arrowpack.cli import main
from arrowpack.storage.target import Target
from arrowpack.util.threads import allow_stop
from tests.helpers import ROOT, python

FINISHED_PARTS = ["part-00000.parquet", "part-00001.parquet", "part-00002.parquet"]
_INTERRUPTED_PART = "part-00003.parquet"


def run_interrupted(number, *arguments):
    """Run a command that gets this signal after `FINISHED_PARTS`. Returns its exit code."""
    return python("-m", "tests.interrupted", int(number), *arguments, cwd=ROOT).returncode


def run_killed(step, *arguments):
    """Run a command that is killed at this step, if it gets that far. Returns its exit code."""
    return python("-m", "tests.interrupted", f"step={step}", *arguments, cwd=ROOT).returncode


@contextmanager
def at_step(step, action):
    """Call `action` once, at this step. Yields a list that is empty until then.

    There is a step before a file is begun, before and after it gets its name, and before a removal.
    """
    create = Target.create
    remove = Target.remove
    steps = count()
    reached = []

    def take_step():
        if next(steps) == step:
            reached.append(step)
            action()

    @contextmanager
    def create_in_steps(target, *args, **kwargs):
        take_step()
        with create(target, *args, **kwargs) as file:
            yield file
            take_step()
        take_step()

    def remove_in_steps(target):
        take_step()
        remove(target)

    with (
        mock.patch.object(Target, "create", create_in_steps),
        mock.patch.object(Target, "remove", remove_in_steps),
    ):
        yield reached


def interrupt_a_part(number, marker=None):
    """Make this process signal itself when the fourth part is written, but doesn't have its name.

    With a `marker`, which is a path, only the first process that gets there does so.
    """
    create = Target.create

    @contextmanager
    def create_or_interrupt(target, *args, **kwargs):
        with create(target, *args, **kwargs) as file:
            yield file
            if target.name == _INTERRUPTED_PART and not (marker and marker.exists()):
                if marker:
                    marker.touch()
                _signal_and_wait(number)

    Target.create = create_or_interrupt


def _signal_and_wait(number):
    os.kill(os.getpid(), number)
    while True:
        allow_stop()  # it raises after the job has handled Ctrl-C
        time.sleep(0.01)


if __name__ == "__main__":
    # A shell starts its background jobs with Ctrl-C ignored, and children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    when = sys.argv.pop(1)
    sys.argv += ["--workers", "1"]
    if when.startswith("step="):
        with at_step(int(when.removeprefix("step=")), lambda: _signal_and_wait(signal.SIGKILL)):
            main()
    else:
        interrupt_a_part(int(when))
        main()
