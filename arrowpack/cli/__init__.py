"""The `arrowpack` command."""

import atexit
import gc
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from arrowpack.cli.commands import app
from arrowpack.cli.display import say
from arrowpack.cli.flags import spell
from arrowpack.errors import ArrowpackError, ArrowpackWarning


@contextmanager
def plain_messages() -> Iterator[None]:
    """Show each warning and error as one line, without a traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda warning, *_, **__: _show("Warning", warning)
        try:
            yield
        except ArrowpackError as error:
            _show("Error", error)
            sys.exit(1)


def _show(label: str, message: object) -> None:
    if isinstance(message, ArrowpackError | ArrowpackWarning):
        message = message.spelled(spell)
    say(f"{label}: {message}", stderr=True)


def main() -> None:
    # numba creates many objects. Garbage collection over them costs 0.1 s at start, 0.3 s at exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    with plain_messages():
        app(prog_name="arrowpack")
