"""A job's input: `listing.py` finds the files, and each file format has a module.

To add a format, subclass `Format` and list it here.
"""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import TypeVar

from arrowpack.sources.base import CODECS, Format
from arrowpack.sources.csv import Csv, Tsv
from arrowpack.sources.ids.datatrove import DatatroveIds
from arrowpack.sources.ids.flat import FlatIds
from arrowpack.sources.ids.megatron import MegatronIds
from arrowpack.sources.ipc import Ipc
from arrowpack.sources.json import Json
from arrowpack.sources.parquet import Parquet
from arrowpack.sources.text import TextFile

TABLES = (Parquet(), Ipc(), Json())
# Only jobs that tokenise read these two kinds.
DOCUMENTS = (TextFile(),)
SHEETS = (Csv(), Tsv())
# Only jobs that don't tokenise read these. A file is flat unless an index lies beside it.
FLAT_IDS = (FlatIds(),)
INDEXED_IDS = (MegatronIds(), DatatroveIds())


_Format = TypeVar("_Format", bound=Format)


def format_of(path: str, formats: Sequence[_Format]) -> _Format | None:
    """The one of `formats` that the suffixes of this path name, or None."""
    name = PurePosixPath(path.lower())
    is_compressed = name.suffix in CODECS
    suffix = name.with_suffix("").suffix if is_compressed else name.suffix
    for candidate in formats:
        if suffix in candidate.suffixes and (candidate.compressible or not is_compressed):
            return candidate
    return None
