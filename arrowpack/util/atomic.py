"""Writing a file so that it is either complete or absent."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from arrowpack.errors import ArrowpackError, FileError


@contextmanager
def atomically(path: Path, durable: bool = False) -> Iterator[Path]:
    """A hidden name to write to, which becomes `path` if the block ends without an error.

    A `durable` file is on the disk before it is renamed, so it also survives a power cut.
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


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Turn a failed write into an error that names the path."""
    try:
        yield
    except ArrowpackError:
        raise
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise FileError(
            f"Can't write {path}: {reason}. Fix that, and run the same job again."
        ) from None


@contextmanager
def arrow_sink(file: BinaryIO) -> Iterator[pa.NativeFile]:
    """For Arrow's writers. Each write waits for the GIL, but larger ones would miss the caches."""
    sink = pa.BufferedOutputStream(pa.PythonFile(file, "w"), 1 << 20)
    try:
        yield sink
        sink.detach()
    except BaseException:
        with suppress(OSError):
            sink.close()
        raise


def partial_files(folder: Path) -> Iterator[tuple[Path, str]]:
    """The temporary files that killed writers left in a folder, each with its final name."""
    for path in folder.glob(".*.tmp"):
        if found := re.fullmatch(r"\.(.+)\.[0-9a-f]{8}\.tmp", path.name):
            yield path, found[1]
