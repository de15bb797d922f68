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
    # numba makes so many objects that collecting them at exit takes a third of a second.
    atexit.register(gc.freeze)
    with plain_messages():
        app(prog_name="arrowpack")
