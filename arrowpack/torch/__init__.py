"""Training on packs with PyTorch. Needs the `torch` extra."""

from arrowpack.errors import import_extra

import_extra("torch", "torch")

from arrowpack.torch.collator import Collator  # noqa: E402
from arrowpack.torch.packed_sequence import from_packed_sequence, to_packed_sequence  # noqa: E402
from arrowpack.torch.sampler import BalancedSampler  # noqa: E402

__all__ = ["BalancedSampler", "Collator", "from_packed_sequence", "to_packed_sequence"]
