"""`plan`, `pack` and `pack_dataset` against TRL, LightBinPack and a plain copy."""

import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import datasets
import lightbinpack
import numpy as np
import pyarrow as pa
import trl

import arrowpack as ap
from benchmarks.measure import (
    CORES,
    best,
    best_in_turns,
    heading,
    in_new_process,
    ms,
    on_cores,
    require,
    row,
    target,
)
from benchmarks.shapes import LIKE_TRL, SHAPES, Shape, batches_of

BUFFER_BYTES = 256 << 20  # Arrow's allocator reuses the pages of a buffer of this size
COPY_TARGETS = {"short": (1.8, 1.2), "chat": (1.3, 1.2), "long": (1.2, 1.2)}


def run(scale: float) -> None:
    datasets.disable_progress_bars()
    heading(
        "Against a copy",
        *("Shape", "Cores", "Copy", "`pack`", "Times the copy", "With `position_ids`"),
        "Both into new pages",
    )
    for shape in SHAPES:
        against_a_copy(shape, shape.table(scale))
    heading(
        "Against `trl.pack_dataset`",
        *("Shape", "Dataset", "Cores", "TRL", "`map(ap.pack)`", "Faster by"),
        *("`ap.pack_dataset`", "Faster by"),
    )
    for shape in SHAPES:
        against_trl(shape, pa.concat_tables(batches_of(shape.table(scale))))
    heading("Against LightBinPack", "Shape", "`obfd`", "`plan`", "Faster by")
    for shape in SHAPES:
        against_lightbinpack(shape, np.minimum(shape.lengths(scale), shape.seq_length))
    heading("Memory and scaling", "Shape", "Output", "Peak above input", "10× the rows")
    for shape in SHAPES:
        memory_and_scaling(shape, scale)
    start_up()


def copier(size: int, pool: ThreadPoolExecutor, threads: int) -> Callable[[], Any]:
    """Copies `size` bytes into a new buffer from Arrow's allocator, as `pack` does."""
    shares = np.array_split(np.ones(size, np.uint8), threads)

    def copy(share: np.ndarray) -> list[pa.Buffer]:
        buffers = []
        for start in range(0, len(share), BUFFER_BYTES):
            part = share[start : start + BUFFER_BYTES]
            buffers.append(pa.allocate_buffer(len(part)))
            np.copyto(np.frombuffer(buffers[-1], np.uint8), part)
        return buffers

    return lambda: copy(shares[0]) if threads == 1 else list(pool.map(copy, shares))


def against_a_copy(shape: Shape, table: pa.Table) -> None:
    pack = partial(ap.pack, table, shape.seq_length, **LIKE_TRL)
    kept_bytes = 12 * int(np.minimum(lengths_in(table), shape.seq_length).sum())
    release = pa.default_memory_pool().release_unused
    for cores in CORES:
        with on_cores(cores), ThreadPoolExecutor(cores) as pool:
            copy = copier(kept_bytes, pool, cores)
            plain, ours, full = best_in_turns(copy, pack, partial(pack, position_ids=True))
            fresh = best(pack, before=release) / best(copy, before=release)
        ratio = ours / plain
        if cores == 1:
            target(f"copy, {shape.name}", *(ratio <= most for most in COPY_TARGETS[shape.name]))
        ratios = (f"{times:.1f}×" for times in (ratio, full / plain, fresh))
        row(shape.name, cores, ms(plain), ms(ours), *ratios)


def lengths_in(table: pa.Table) -> np.ndarray:
    return table["input_ids"].combine_chunks().value_lengths().to_numpy()


def against_trl(shape: Shape, table: pa.Table) -> None:
    with tempfile.TemporaryDirectory() as folder:
        in_memory = datasets.Dataset(table, fingerprint="benchmark")
        in_memory.save_to_disk(f"{folder}/rows")
        on_files = datasets.load_from_disk(f"{folder}/rows")
        compare_public_calls(shape, "in memory", in_memory, (15, 40))
        compare_public_calls(shape, "on files", on_files, (3, 10))


def compare_public_calls(
    shape: Shape, where: str, dataset: datasets.Dataset, targets: tuple[int, int]
) -> None:
    size, anew = shape.seq_length, {"load_from_cache_file": False}
    settings = {"seq_length": size, **LIKE_TRL}

    def theirs(**how: int) -> datasets.Dataset:
        return trl.pack_dataset(dataset, size, "bfd", anew | how)

    def mapped(**how: int) -> datasets.Dataset:
        return dataset.map(ap.pack, batched=True, fn_kwargs=settings, **anew, **how)

    whole = partial(ap.pack_dataset, dataset, size, "bfd", anew, **LIKE_TRL)
    what = f"{shape.name}, {where}"
    require(theirs().data.table.equals(mapped().data.table), f"map, {what}")
    require(whole().data.table.equals(ap.pack(dataset.data.table, **settings)), what)
    # As in a first run. Over an old cache file, ext4 would wait for the disk.
    timed = partial(best, runs=3, budget=5, before=dataset.cleanup_cache_files)
    peer = by_map = math.inf
    for cores in CORES:
        with on_cores(cores):
            # More processes are used only where they help.
            how = {"num_proc": cores} if cores > 1 else {}
            peer = min(peer, timed(partial(theirs, **how)))
            by_map = min(by_map, timed(partial(mapped, **how)))
            ours = timed(whole, runs=7)
        if cores == 1:
            target(f"pack_dataset, {what}", *(peer >= times * ours for times in targets))
        cells = (
            cell for seconds in (by_map, ours) for cell in (ms(seconds), f"{peer / seconds:.1f}×")
        )
        row(shape.name, where, cores, ms(peer), *cells)


def against_lightbinpack(shape: Shape, lengths: np.ndarray) -> None:
    as_list = lengths.tolist()  # the peer's own input form, made outside its time
    theirs = partial(lightbinpack.obfd, as_list, shape.seq_length)
    ours = partial(ap.plan, lengths, shape.seq_length)
    # It breaks ties between equally full packs differently, so the fills are equal, not the rows.
    plan = ours()
    fills = np.add.reduceat(lengths[plan.order], plan.offsets[:-1])
    require(sorted(fills) == sorted(lengths[pack].sum() for pack in theirs()), "plan")
    peer, seconds = best(theirs), best(ours, runs=15)
    target(f"plan, {shape.name}", peer >= 8 * seconds, peer >= 15 * seconds)
    row(shape.name, ms(peer), ms(seconds), f"{peer / seconds:.1f}×")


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
print(memory("VmHWM") - before, packed.nbytes)
"""


def memory_and_scaling(shape: Shape, scale: float) -> None:
    peak, output = map(float, in_new_process(PEAK.format(shape=shape, scale=scale)).split())
    # Both sizes are well past the processor's caches.
    tables = [shape.table(scale * share) for share in (0.4, 4)]
    small, large = best_in_turns(
        *(partial(ap.pack, table, shape.seq_length, **LIKE_TRL) for table in tables)
    )
    target(f"memory, {shape.name}", peak <= 1.3 * output + 64 * shape.rows * scale)
    target(f"scaling, {shape.name}", large <= 12 * small)
    sizes = (f"{size / 2**20:,.0f} MiB" for size in (output, peak))
    row(shape.name, *sizes, f"{large / small:.1f}× the time")


FIRST_CALL = """
import time
started = time.perf_counter()
from arrowpack import pack
imported = time.perf_counter()
import pyarrow as pa
table = pa.table({"input_ids": [[1, 2], [3]], "mask": [[True, False], [True]], "id": ["a", "b"]})
ready = time.perf_counter()
pack(table, 4)
print(imported - started, time.perf_counter() - ready)
"""


def start_up() -> None:
    with tempfile.TemporaryDirectory() as cache:
        env = {**os.environ, "NUMBA_CACHE_DIR": cache}
        runs = [tuple(map(float, in_new_process(FIRST_CALL, env=env).split())) for _ in range(4)]
    cold = runs[0][1]
    warm = (ms(min(times)) for times in zip(*runs[1:], strict=True))
    answers = [best(partial(command, *args)) for args in (["--help"], ["--seq-length", "0"])]
    heading(
        "Start-up",
        *("Importing `pack`", "First call, warm cache", "Cold cache", "`--help`", "A bad flag"),
    )
    target("cold start", cold <= 4, cold <= 2)
    target("help, and a bad flag", max(answers) <= 0.4, max(answers) <= 0.2)
    row(*warm, ms(cold), *map(ms, answers))


def command(*args: str) -> None:
    whole = [sys.executable, "-m", "arrowpack", "pack", "in", "out", *args]
    result = subprocess.run(whole, capture_output=True, text=True, check=False)
    require("--seq-length" in result.stdout + result.stderr, f"the answer to {args}")
