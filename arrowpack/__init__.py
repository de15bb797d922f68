"""Pack tokenised sequences into full training rows, natively on Arrow.

The names in `__all__` are the public API. The modules they come from are private.
"""

from arrowpack.errors import ArrowpackError, ArrowpackWarning
from arrowpack.files.job import pack_files
from arrowpack.hf.adapter import pack_dataset
from arrowpack.planning.plans import Plan, plan
from arrowpack.report import Report
from arrowpack.stream import pack_stream, packed_schema
from arrowpack.table import pack
from arrowpack.unpacking import unpack

__version__ = "0.1.0"

__all__ = [
    "ArrowpackError",
    "ArrowpackWarning",
    "Plan",
    "Report",
    "pack",
    "pack_dataset",
    "pack_files",
    "pack_stream",
    "packed_schema",
    "plan",
    "unpack",
]
