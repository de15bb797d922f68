"""Folders in which listing the data files doesn't give the right rows."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from arrowpack.errors import InvalidValueError

UNFINISHED = "UNFINISHED.parquet"
"""A folder holds this file while it is being written. No reader can open it, and its name sorts
before the parts, so a stream fails before its first row."""

_TABLES = {
    r"(.*?)/_delta_log(/|$)": "a Delta table",
    r"(.*?)/metadata/[^/]*\.metadata\.json(\.gz)?$": "an Iceberg table",
    r"(.*?)/\.hoodie(/|$)": "a Hudi table",
}
_CACHE_FILE = re.compile(r"cache-([0-9a-f]{16})[^/]*\.arrow$")


def refuse_tables(paths: Iterable[str], data: Sequence[str]) -> None:
    """`paths` are all that is in or beside the source, hidden names too."""
    for pattern, name in _TABLES.items():
        roots = {found[1] for path in paths if (found := re.match(pattern, path))}
        for root in sorted(roots):
            if any(path.startswith(f"{root}/") and path.endswith(".parquet") for path in data):
                raise InvalidValueError(
                    f"{root} is {name}. Its files also hold rows that were deleted or replaced. "
                    "Read it with its own library, and write plain Parquet or pass its batches to "
                    "arrowpack.pack_stream."
                )


def refuse_caches(source: str, data: Sequence[str]) -> None:
    """Each `map` writes all rows again, under a new fingerprint."""
    versions = {found and found[1] for found in map(_CACHE_FILE.search, data)}
    if len(versions) > 1:
        raise InvalidValueError(
            f"{source} holds cache files of the datasets library, so its rows are there more than "
            "once. Write the dataset with save_to_disk or to_parquet, or use pack_dataset."
        )


def refuse_unfinished(paths: Iterable[str]) -> None:
    for path in paths:
        folder, _, name = path.rpartition("/")
        if name == UNFINISHED:
            raise InvalidValueError(
                f"The job that writes {folder} isn't finished: the folder holds {UNFINISHED}. "
                "Wait for that job, or run its command again."
            )
