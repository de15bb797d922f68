"""The `arrowpack` command."""

import atexit
import gc
import logging
import sys

from arrowpack.cli.commands import app


def main() -> None:
    # numba creates many objects. Garbage collection over them costs 0.1 s at start, 0.3 s at exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    app(prog_name="arrowpack")


def run() -> None:
    """`main` as a whole process. transformers and numba would spend seconds on unused imports."""
    if "--trust-remote-code" not in sys.argv:
        for name in ("torch", "scipy"):
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]
        logging.getLogger("transformers").addFilter(
            lambda one: "PyTorch was not" not in str(one.msg)
        )
    main()
