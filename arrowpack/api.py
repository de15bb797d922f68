"""The public names, which `arrowpack` exports."""

from arrowpack.core.pack import pack
from arrowpack.core.planning.plans import Plan, plan
from arrowpack.core.stream import pack_stream, packed_schema
from arrowpack.core.unpack import unpack
from arrowpack.errors import ArrowpackError, ArrowpackWarning
from arrowpack.hf.adapter import pack_dataset
from arrowpack.jobs.api import export, pack_files, prepare
from arrowpack.layouts.marked import efficiency, pack_marked, sort_by_length, split_marked
from arrowpack.layouts.padded import pad, unpad
from arrowpack.layouts.time_steps import lengths_from_batch_sizes
from arrowpack.layouts.vocabulary import Vocabulary
from arrowpack.loading.dataset import PackedDataset
from arrowpack.loading.mix.dataset import Mix
from arrowpack.report import Report
from arrowpack.text.api import tokenize

__all__ = [
    "ArrowpackError",
    "ArrowpackWarning",
    "Mix",
    "PackedDataset",
    "Plan",
    "Report",
    "Vocabulary",
    "efficiency",
    "export",
    "lengths_from_batch_sizes",
    "pack",
    "pack_dataset",
    "pack_files",
    "pack_marked",
    "pack_stream",
    "packed_schema",
    "pad",
    "plan",
    "prepare",
    "sort_by_length",
    "split_marked",
    "tokenize",
    "unpack",
    "unpad",
]
