"""`plan`, `pack` and `pack_dataset` against TRL, LightBinPack and a plain copy."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import datasets
import lightbinpack
import numpy as np
import pyarrow as pa
import trl
from trl.data_utils import _pack_bfd

import arrowpack as ap
from benchmarks.measure import (
    best,
    best_in_turns,
    heading,
    headline,
    in_new_process,
    ms,
    require,
    row,
    verdict,
)
from benchmarks.shapes import LIKE_TRL, SHAPES, Shape, batches_of


def run(scale: float) -> None:
    datasets.disable_progress_bars()
    heading(
        "Against a one-thread NumPy copy",
        *("Shape", "Copy", "`pack`", "Ratio", "Must, aim", "", "With `position_ids`"),
        "Into fresh pages",
    )
    for shape in SHAPES:
        against_a_copy(shape, shape.table(scale))
    heading(
        "Against the peers",
        *(
            "Work",
            "Shape",
            "Peer",
            "arrowpack",
            "Faster by",
            "Must, aim",
            "",
            "With `position_ids`",
        ),
    )
    for shape in SHAPES:
        against_trl(shape, shape.table(scale))
        against_lightbinpack(shape, np.minimum(shape.lengths(scale), shape.seq_length))
    heading("Memory and scaling", "Shape", "Peak above input", "Allowed", "", "10× the rows", "")
    for shape in SHAPES:
        memory_and_scaling(shape, scale)
    start_up()


def against_a_copy(shape: Shape, table: pa.Table) -> None:
    columns = [column.chunk(0).values.to_numpy() for column in table.columns]
    pack = partial(ap.pack, table, shape.seq_length, **LIKE_TRL)
    copy, ours, full = best_in_turns(
        lambda: [column.copy() for column in columns], pack, partial(pack, position_ids=True)
    )
    # Arrow keeps freed memory for the next call, and NumPy doesn't. A first call has none.
    fresh = best(pack, runs=15, before=pa.default_memory_pool().release_unused)
    headline["NumPy copy", shape.name] = copy
    ratio, must = ours / copy, 3.5 if shape.name == "short" else 2
    result = verdict(f"copy, {shape.name}", ratio <= must, ratio <= 1.2)
    others = (f"{ms(seconds)}, {seconds / copy:.2f}×" for seconds in (full, fresh))
    row(shape.name, ms(copy), ms(ours), f"{ratio:.2f}×", f"{must}×, 1.2×", result, *others)


def against_trl(shape: Shape, table: pa.Table) -> None:
    size = shape.seq_length

    def compare(
        work: str, theirs: Callable[[], Any], ours: Callable[..., Any], *targets: int
    ) -> None:
        require(as_table(theirs()).equals(as_table(ours(**LIKE_TRL))), f"{work}, {shape.name}")
        full = best(partial(ours, overflow="truncate"))
        report(
            work, shape, best(theirs, runs=3), best(partial(ours, **LIKE_TRL)), *targets, ms(full)
        )

    compare("`pack`", partial(_pack_bfd, table, size), partial(ap.pack, table, size), 30, 60)

    batches = batches_of(table)
    chunked = pa.concat_tables(batches)
    theirs, ours = partial(_pack_bfd, chunked, size), partial(ap.pack, chunked, size)
    compare("`pack`, in chunks", theirs, ours, 30, 60)
    compare(
        "`pack`, batch by batch",
        lambda: [_pack_bfd(batch, size) for batch in batches],
        lambda **options: [ap.pack(batch, size, **options) for batch in batches],
        *(20, 40),
    )

    with tempfile.TemporaryDirectory() as folder:
        in_memory = datasets.Dataset(chunked, fingerprint="benchmark")
        in_memory.save_to_disk(f"{folder}/rows")
        on_disk = datasets.load_from_disk(f"{folder}/rows")
        anew = {"load_from_cache_file": False}
        for work, dataset, targets in [
            ("`pack_dataset`, in memory", in_memory, (15, 40)),
            ("`pack_dataset`, on files", on_disk, (3, 10)),
        ]:
            # Each is timed as users call it. For equal packs, ours must plan TRL's batches.
            theirs = partial(trl.pack_dataset, dataset, size, "bfd", anew)
            ours = partial(ap.pack_dataset, dataset, size, "bfd", anew)
            batched = ap.pack_dataset(dataset, size, "bfd", {"batch_size": 1000}, **LIKE_TRL)
            require(as_table(theirs()).equals(as_table(batched)), f"{work}, {shape.name}")
            del batched
            require(as_table(ours(**LIKE_TRL)).equals(ap.pack(table, size, **LIKE_TRL)), work)
            # As in a first run. Over an old cache file, ext4 would wait for the disk.
            timed = partial(best, before=dataset.cleanup_cache_files)
            full = timed(partial(ours, overflow="truncate"), runs=3)
            times = timed(theirs, runs=3), timed(partial(ours, **LIKE_TRL))
            report(work, shape, *times, *targets, ms(full))


def against_lightbinpack(shape: Shape, lengths: np.ndarray) -> None:
    as_list = lengths.tolist()  # the peer's own input form, made outside its time
    theirs = partial(lightbinpack.obfd, as_list, shape.seq_length)
    ours = partial(ap.plan, lengths, shape.seq_length)
    # It breaks ties between equally full packs otherwise, so the fills are equal, not the rows.
    plan = ours()
    fills = np.add.reduceat(lengths[plan.order], plan.offsets[:-1])
    require(sorted(fills) == sorted(lengths[pack].sum() for pack in theirs()), "plan")
    report("`plan`", shape, best(theirs), best(ours, runs=15), 8, 15, "")


def as_table(result: Any) -> pa.Table:
    if isinstance(result, list):
        return pa.concat_tables(result)
    return result.data.table if isinstance(result, datasets.Dataset) else result


def report(
    work: str, shape: Shape, peer: float, ours: float, must: int, aim: int, full: str
) -> None:
    if work == "`pack`":
        headline["TRL", shape.name], headline["arrowpack", shape.name] = peer, ours
    ratio = peer / ours
    result = verdict(f"{work}, {shape.name}", ratio >= must, ratio >= aim)
    row(work, shape.name, ms(peer), ms(ours), f"{ratio:.1f}×", f"{must}×, {aim}×", result, full)


PEAK = """
from pathlib import Path
import pyarrow as pa, arrowpack as ap
from benchmarks.measure import memory
from benchmarks.shapes import Shape
shape = {shape!r}
ap.pack(shape.table(0.001), shape.seq_length, overflow="truncate")
table = shape.table({scale})
pa.default_memory_pool().release_unused()
Path("/proc/self/clear_refs").write_text("5")  # resets the peak
before = memory("VmRSS")
packed = ap.pack(table, shape.seq_length, overflow="truncate")
print(memory("VmHWM") - before, 1.3 * packed.nbytes + 64 * len(table))
"""


def memory_and_scaling(shape: Shape, scale: float) -> None:
    peak, allowed = map(float, in_new_process(PEAK.format(shape=shape, scale=scale)).split())
    # Both sizes are well past the processor's caches.
    tables = [shape.table(scale * share) for share in (0.4, 4)]
    small, large = best_in_turns(
        *(partial(ap.pack, table, shape.seq_length, **LIKE_TRL) for table in tables)
    )
    row(
        shape.name,
        f"{peak / 2**20:,.0f} MiB",
        f"{allowed / 2**20:,.0f} MiB",
        verdict(f"memory, {shape.name}", peak <= allowed),
        f"{large / small:.1f}× the time",
        verdict(f"scaling, {shape.name}", large <= 12 * small),
    )


FIRST_CALL = """
import time
started = time.perf_counter()
import arrowpack as ap
imported = time.perf_counter()
import pyarrow as pa
table = pa.table({"input_ids": [[1, 2], [3]], "mask": [[True, False], [True]], "id": ["a", "b"]})
ready = time.perf_counter()
ap.pack(table, 4)
print(imported - started, time.perf_counter() - ready)
"""


def start_up() -> None:
    with tempfile.TemporaryDirectory() as cache:
        env = {**os.environ, "NUMBA_CACHE_DIR": cache}
        runs = [tuple(map(float, in_new_process(FIRST_CALL, env=env).split())) for _ in range(4)]
    cold = runs[0][1]
    heading("Start-up", "`import arrowpack`", "First call, warm cache", "Cold cache", "Under 10 s")
    warm = (ms(min(times)) for times in zip(*runs[1:], strict=True))
    row(*warm, ms(cold), verdict("cold start", cold < 10))
