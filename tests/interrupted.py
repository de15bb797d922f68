"""Jobs that get a signal at a fixed point, so that no test races the signal against progress.

`python -m tests.interrupted SIGNAL ARGUMENTS...` runs the command, on one worker.
"""

import os
import signal
import sys
import time
from contextlib import contextmanager

from arrowpack.cli import main
from arrowpack.storage.target import Target
from arrowpack.util.threads import allow_stop
from tests.helpers import ROOT, python

FINISHED_PARTS = ["part-00000.parquet", "part-00001.parquet", "part-00002.parquet"]
_INTERRUPTED_PART = "part-00003.parquet"


def run_interrupted(number, *arguments):
    """Run a command that gets this signal after `FINISHED_PARTS`. Returns its exit code."""
    return python("-m", "tests.interrupted", int(number), *arguments, cwd=ROOT).returncode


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
    interrupt_a_part(int(sys.argv.pop(1)))
    sys.argv += ["--workers", "1"]
    main()
