"""A place on a disk or in an object store, where a file appears whole or not at all."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import pyarrow.fs as pafs

from arrowpack.errors import ExistsError, InvalidValueError
from arrowpack.sources.folders import UNFINISHED
from arrowpack.sources.listing import Location, Source
from arrowpack.sources.locations import text_of
from arrowpack.util.atomic import atomically, writing

MANIFEST = "_arrowpack.json"
TASKS = ".arrowpack.tasks"
"""What the tasks of an unfinished job share. See `tasks.py`."""
TICKETS = f"{TASKS}/tickets"
_UPLOAD_BYTES = 32 << 20
_AZURE_PREFIXES = "abfs://", "abfss://"


@dataclass(frozen=True)
class Target(Source):
    """A file or folder that can be written."""

    scratch: Target | None = None
    """The user's folder for temporary files."""
    is_shared: bool = False
    """Whether another process may have written the same file. An upload then never stops early."""

    @classmethod
    def of(cls, destination: Location, scratch: Location | None) -> Target:
        if text_of(destination).startswith(_AZURE_PREFIXES):
            raise InvalidValueError(
                "Azure can't be a destination: pyarrow shows a file there before it is complete. "
                "Write to a disk, and copy the finished output."
            )
        return replace(
            cls.parse(destination), scratch=None if scratch is None else cls.parse(scratch)
        )

    @property
    def is_one_file(self) -> bool:
        return self.name.lower().endswith(".parquet")

    @contextmanager
    def create(self, durable: bool = True) -> Iterator[BinaryIO]:
        """Open a local file to write and read. It takes this name if the block has no error.

        pyarrow can't abandon an upload, so an upload starts only when its file is complete.
        """
        if not self.scheme:
            with (
                writing(self),
                atomically(Path(self.path), durable) as partial,
                partial.open("w+b") as file,
            ):
                yield file
            return
        scratch = self.scratch
        folder = scratch.path if scratch and not scratch.scheme else tempfile.gettempdir()
        with writing(f"a copy of {self} in {folder}"), tempfile.TemporaryFile(dir=folder) as file:
            yield file
            stopped = threading.Event()
            # On another thread, because Ctrl-C on this one would publish half of the file.
            with writing(self), ThreadPoolExecutor(1) as thread:
                try:
                    thread.submit(self._upload, file, stopped).result()
                finally:
                    stopped.set()

    def _upload(self, file: BinaryIO, stopped: threading.Event) -> None:
        file.seek(0)
        try:
            with self.filesystem.open_output_stream(self.path, compression=None) as stream:
                stream.write(file.read(_UPLOAD_BYTES))
                while block := file.read(_UPLOAD_BYTES):
                    stream.flush()  # or pyarrow would queue the whole file in memory
                    if stopped.is_set() and not self.is_shared:
                        raise CancelledError
                    stream.write(block)
        except CancelledError:
            self.remove()

    def make_folder(self) -> None:
        """Make the folder, except on S3: there, credentials may not allow the folders above it."""
        if self.filesystem.type_name != "s3":
            with writing(self):
                self.filesystem.create_dir(self.path)

    def remove(self) -> None:
        """Remove the file, or the folder with all that it holds."""
        with writing(self), suppress(FileNotFoundError):
            match self.file_type():
                case pafs.FileType.Directory:
                    self.filesystem.delete_dir(self.path)
                case pafs.FileType.File:
                    self.filesystem.delete_file(self.path)

    def require_unused(self) -> None:
        """Refuse anything here but an empty folder, or one that `new_folder` didn't finish."""
        if self.file_type() != pafs.FileType.File:
            names = self.sizes()
            is_abandoned = UNFINISHED in names and not self._holds_job()
            if not names or is_abandoned:
                return
        raise ExistsError(f"{self} exists. Move it, or choose another destination.")

    def _holds_job(self) -> bool:
        return any(info.base_name == MANIFEST for info in self.listed(self.path, recursive=True))

    def mark_unfinished(self) -> None:
        """Make other programs fail on this folder, so that they can't take it for a whole one."""
        self.make_folder()
        with self.child(UNFINISHED).create() as file:
            file.write(b"arrowpack hasn't finished this folder. Run the same command again.\n")

    def mark_finished(self) -> None:
        self.child(UNFINISHED).remove()
        with suppress(OSError):  # a task may be writing there, and then it does this again
            self.child(TASKS).remove()

    @contextmanager
    def new_folder(self, beside: Target) -> Iterator[Target]:
        """Yields a folder to fill. `beside` is an unused name on the same disk.

        An object store can't rename a folder. There, it is marked as unfinished meanwhile.
        """
        if not self.scheme:
            beside.make_folder()
            yield beside
            with writing(self):
                Path(beside.path).replace(self.path)
            return
        self.mark_unfinished()
        for name in self.sizes().keys() - {UNFINISHED}:
            self.child(name).remove()
        yield self
        self.mark_finished()
