"""Finding a job's local tokenizer again.

An output can be published, so it has only the name of the tokenizer's folder, as `./name`. The path
stays with the user, in a small file in the cache folder.
"""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from arrowpack.storage.manifest import digest
from arrowpack.util.atomic import atomically

_NO_CACHE = OSError, RuntimeError  # a container's user may have no home


def name_to_store(given: str, sha256: str) -> str:
    """The tokenizer's name without its path. `folder_of` can then find that path."""
    folder = Path(given)
    if not folder.is_absolute():
        return given
    name = f"./{folder.name}"
    with suppress(*_NO_CACHE):
        note = _note(name, sha256)
        note.parent.mkdir(parents=True, exist_ok=True)
        with atomically(note) as partial:
            partial.write_bytes(os.fsencode(folder))
    return name


def folder_of(name: str, sha256: str) -> str:
    """Where this user last had the tokenizer, if it is still there. Otherwise `name`."""
    with suppress(*_NO_CACHE):
        folder = os.fsdecode(_note(name, sha256).read_bytes())
        if Path(folder).is_dir():
            return folder
    return name


def _note(name: str, sha256: str) -> Path:
    cache = os.environ.get("ARROWPACK_CACHE") or Path.home() / ".cache" / "arrowpack"
    return Path(cache) / "tokenizers" / digest(name, sha256)
