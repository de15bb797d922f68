"""Training on packs with PyTorch. Needs the `torch` extra."""

from arrowpack.errors import import_extra, require_version

# By the feature, so that the pre-releases of 2.8 in NVIDIA's containers pass.
if not hasattr(import_extra("torch", "torch").Tag, "cudagraph_unsafe"):
    require_version("arrowpack.torch", "torch", ">=2.8", "custom operators have no tags")

from arrowpack.torch.collate.collator import Collator, check_isolation
from arrowpack.torch.collate.results import sequence_logprobs, split_sequences
from arrowpack.torch.enable import disable_packing, enable_packing, packing_report
from arrowpack.torch.loader import PackedLoader
from arrowpack.torch.packed_sequence import from_packed_sequence, to_packed_sequence
from arrowpack.torch.pickles import add_modules_of_release_3
from arrowpack.torch.sampler import BalancedSampler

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
