"""The `arrowpack` command."""

import atexit
import gc
import logging
import sys

from arrowpack.cli.commands import app

_OBJECTS_BEFORE_FIRST_COLLECTION = 500_000
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def main() -> None:
    # Imports create many objects. Garbage collection over them costs 0.2 s at start, 0.3 s at exit.
    gc.set_threshold(_OBJECTS_BEFORE_FIRST_COLLECTION)
    gc.callbacks.append(lambda *_: gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS))
    atexit.register(gc.freeze)
    app(prog_name="arrowpack")


def run() -> None:
    """`main` as a whole process. transformers and numba would spend seconds on unused imports."""
    if "--trust-remote-code" not in sys.argv:
        for name in ("torch", "scipy"):
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]
        logging.getLogger("transformers").addFilter(
            lambda record: "PyTorch was not" not in str(record.msg)
        )
    main()
