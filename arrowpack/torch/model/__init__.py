"""What arrowpack adds to a model: a guard, and under `enable_packing` the packed call."""

from arrowpack.torch.pickles import add_modules_of_release_3

add_modules_of_release_3()
