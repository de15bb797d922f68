"""Writing a file so that it is either whole or absent."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomically(path: Path, durable: bool = False) -> Iterator[Path]:
    """A hidden name to write to, which becomes `path` if the block ends without an error.

    A `durable` file is on the disk before it is renamed, so it is whole after a power cut too.
    """
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        yield partial
        if durable:
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def leftovers(folder: Path) -> Iterator[tuple[Path, str]]:
    """What killed writers left in a folder, each with the name it was to get."""
    for path in folder.glob(".*.tmp"):
        if found := re.fullmatch(r"\.(.+)\.[0-9a-f]{8}\.tmp", path.name):
            yield path, found[1]
