"""Training on packs with PyTorch. Needs the `torch` extra."""

from arrowpack.errors import import_extra, require_version

import_extra("torch", "torch")
require_version("arrowpack.torch", "torch", ">=2.8", "custom operators have no tags")

from arrowpack.torch.collate.collator import Collator, check_isolation  # noqa: E402
from arrowpack.torch.collate.results import sequence_logprobs, split_sequences  # noqa: E402
from arrowpack.torch.enable import disable_packing, enable_packing, packing_report  # noqa: E402
from arrowpack.torch.loader import PackedLoader  # noqa: E402
from arrowpack.torch.packed_sequence import from_packed_sequence, to_packed_sequence  # noqa: E402
from arrowpack.torch.pickles import add_modules_of_release_3  # noqa: E402
from arrowpack.torch.sampler import BalancedSampler  # noqa: E402

add_modules_of_release_3()

__all__ = [
    "BalancedSampler",
    "Collator",
    "PackedLoader",
    "check_isolation",
    "disable_packing",
    "enable_packing",
    "from_packed_sequence",
    "packing_report",
    "sequence_logprobs",
    "split_sequences",
    "to_packed_sequence",
]
