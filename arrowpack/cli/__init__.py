"""The `arrowpack` command."""

import atexit
import gc
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from arrowpack.cli.commands import app
from arrowpack.cli.display import say
from arrowpack.cli.flags import in_flags
from arrowpack.errors import ArrowpackError


@contextmanager
def plain_messages() -> Iterator[None]:
    """Show warnings and errors as a line each, without a traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda text, *_, **__: say(in_flags(f"Warning: {text}"), stderr=True)
        try:
            yield
        except ArrowpackError as error:
            say(in_flags(f"Error: {error}"), stderr=True)
            sys.exit(1)


def main() -> None:
    # numba makes so many objects that looking for garbage among them takes a tenth of a second as
    # it starts, and a third at exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    with plain_messages():
        app(prog_name="arrowpack")
