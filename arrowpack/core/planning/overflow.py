"""The words for sequences that don't fit a pack."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from arrowpack.errors import Arg
from arrowpack.options import Options


def overflow_advice(
    is_unfit: NDArray[np.bool_], options: Options, can_truncate: bool = True
) -> list[str | Arg]:
    """What follows the error in the first one: how many there are, and each choice that works."""
    items = "rows" if options.group_by is None else "groups"
    count = f"{np.count_nonzero(is_unfit):,} of the {len(is_unfit):,} {items}"
    parts: list[str | Arg] = [f" Too long so far: {count} that were read together."]
    if options.group_by is None and not options.budgets:
        parts += [" To keep every token, pass ", Arg("overflow", "split"), "."]
    if can_truncate:
        parts += [" To cut off the end, pass ", Arg("overflow", "truncate")]
        parts += ["; to cut off the start, ", Arg("overflow", "truncate_left"), "."]
    parts += [f" To leave out such {items}, pass ", Arg("overflow", "drop"), "."]
    return parts
