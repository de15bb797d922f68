"""The `arrowpack` command."""

import atexit
import gc

from arrowpack.cli.commands import app


def main() -> None:
    # numba creates many objects. Garbage collection over them costs 0.1 s at start, 0.3 s at exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    app(prog_name="arrowpack")
