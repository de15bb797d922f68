"""The warnings about a finished job that other options would have packed better."""

from __future__ import annotations

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arrowpack.core.columns.keys import keys_of, starts_group
from arrowpack.core.columns.packs import Packs
from arrowpack.core.columns.schema import SEQ_LENGTHS
from arrowpack.core.planning.items import Items
from arrowpack.core.planning.plans import STRATEGIES
from arrowpack.errors import Arg, warn
from arrowpack.options import MAX_SEQ_LENGTH, Options
from arrowpack.storage.pack_reader import PackReader
from arrowpack.storage.packed_output import PackedOutput
from arrowpack.storage.target import Target
from arrowpack.util.arrays import offsets_of

TO_PACK_AGAIN = " To replace this output, also pass ", Arg("overwrite", True), "."
"""A finished job is refused with other options, so each of its warnings ends with this."""
_ALLOWED_EXCESS = 0.005
_MAX_ITEMS = 1 << 21  # a larger histogram is scaled down
_BASE = MAX_SEQ_LENGTH + 1


def warn_of_empty_split(folder: Target, holdout: float | None, sequences: int) -> None:
    warn(
        f"{folder} has no packs: ",
        Arg("holdout", holdout),
        f" gave it none of the {sequences:,} sequences. Choose another share.",
        *TO_PACK_AGAIN,
    )


def warn_of_windows(packed: PackedOutput, shards: int) -> None:
    """Warn if one plan for all rows would give clearly fewer packs than the windows gave."""
    settings = packed.settings
    options = settings.options
    report = packed.report
    if settings.window is None or report.lower_bound is not None:
        return
    packs = report.packs
    floor = report.tokens_out / options.seq_length
    if options.keeps_order or options.budgets or not _is_excess(packs, shards, floor):
        return
    fewest = _packs_in_one_plan(_histogram(packed), options)
    if _is_excess(packs, shards, fewest):
        warn(
            f"Planning a window at a time gave {packs:,} packs, {packs / fewest - 1:.1%} more than "
            f"the {fewest:,} of one plan for all rows. To get those, pass ",
            Arg("window", "all"),
            ".",
            *TO_PACK_AGAIN,
        )


def _is_excess(packs: int, shards: int, fewest: float) -> bool:
    # The last pack of each shard may be almost empty, whatever the window.
    return packs - fewest > max(_ALLOWED_EXCESS * fewest, shards)


def _histogram(packed: PackedOutput) -> Counter[int]:
    """How many items have each `size * _BASE + pieces`. An item is a piece or a group."""
    options = packed.settings.options
    key = options.group_by
    reader = PackReader.of(packed)
    counts = Counter[int]()
    for _, _, table in reader.batches(reader.units(), [key or SEQ_LENGTHS, SEQ_LENGTHS]):
        packs = Packs(table.select([SEQ_LENGTHS]))
        starts = np.ones(len(packs.lengths), np.bool_)
        if key is not None:
            starts = starts_group(keys_of(pa.table({key: pc.list_flatten(table[key])}), key))
            starts[packs.offsets[:-1]] = True
        edges = np.append(np.flatnonzero(starts), len(starts))
        sizes = np.diff(offsets_of(options.sizes(packs.lengths))[edges])
        codes, times = np.unique(sizes * _BASE + np.diff(edges), return_counts=True)
        counts.update(dict(zip(codes.tolist(), times.tolist(), strict=True)))
    return counts


def _packs_in_one_plan(histogram: Counter[int], options: Options) -> int:
    codes, counts = np.array(sorted(histogram.items()), np.int64).T
    scale = min(_MAX_ITEMS / counts.sum(), 1)
    ends = np.round(offsets_of(counts) * scale).astype(np.int64)
    sizes, pieces = np.divmod(np.repeat(codes, ends[1:] - ends[:-1]), _BASE)
    items = Items(sizes, options.capacity_units, options.max_pieces, pieces, quick=True)
    return round((len(STRATEGIES[options.strategy](items).offsets) - 1) / scale)
