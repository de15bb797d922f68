"""Warnings and errors, as the command shows them."""

import re
import sys
import warnings
from collections.abc import Container, Iterator
from contextlib import contextmanager

from arrowpack.cli.flags import spell
from arrowpack.errors import ArrowpackError, ArrowpackWarning

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """With escapes for the control characters, so that no name in the data steers the terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


@contextmanager
def plain_messages(options: Container[str]) -> Iterator[None]:
    """Show each warning and error as one line, which advises only flags for these `options`."""

    def show(label: str, message: object) -> None:
        if isinstance(message, ArrowpackError | ArrowpackWarning):
            message = message.spelled(spell, options)
        print(f"{label}: {printable(str(message))}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = lambda warning, *_, **__: show("Warning", warning)
        try:
            yield
        except ArrowpackError as error:
            show("Error", error)
            sys.exit(1)
