"""The usual calls with their default options, on the token ids of real text, against TRL.

So arrowpack also makes `position_ids`, which TRL doesn't. Both sides truncate long rows.
"""

import shutil
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import trl

import arrowpack as ap
from benchmarks.files import fingerprint
from benchmarks.measure import best, heading, least_in_turns, ms, on_cores, require, row, target
from benchmarks.real_ids import corpora, with_labels
from benchmarks.shapes import batches_of
from benchmarks.text import SEQ_LENGTH

TOKENS = 4e7
ANEW = {"load_from_cache_file": False}


def run(scale: float) -> None:
    datasets.disable_progress_bars()
    tables = {name: drawn(ids, TOKENS * scale) for name, ids in corpora(scale / 5).items()}
    with on_cores(1), warnings.catch_warnings():
        warnings.simplefilter("ignore", ap.ArrowpackWarning)  # each is still made
        heading(
            "Default options on real ids: CPU time on one core",
            *("Text", "Rows", "Dataset", "`trl.pack_dataset`", "`map(ap.pack)`", "Faster by"),
            *("`ap.pack_dataset`", "Faster by", "`map` with the packs made before", "Faster by"),
        )
        for name, table in tables.items():
            on_datasets(name, table)
        heading(
            "The same, from Parquet to Parquet, without start-up",
            *("Text", "`datasets`, TRL, `to_parquet`", "`pack_files`", "Faster by", "Output size"),
        )
        for name, table in tables.items():
            on_parquet(name, table)


def drawn(ids: pa.ChunkedArray, tokens: float) -> pa.Table:
    """Random rows of a text, with about this many tokens, in the chunks that `datasets` writes."""
    rows = len(ids) * tokens / len(ids.combine_chunks().flatten())
    chosen = np.random.default_rng(0).integers(len(ids), size=max(int(rows), 1))
    return pa.concat_tables(batches_of(with_labels(ids).take(chosen).combine_chunks()))


def on_datasets(name: str, table: pa.Table) -> None:
    with tempfile.TemporaryDirectory() as folder:
        in_memory = datasets.Dataset(table, fingerprint="benchmark")
        in_memory.save_to_disk(f"{folder}/rows")
        compare(name, "in memory", in_memory)
        faster_by = compare(name, "on files", datasets.load_from_disk(f"{folder}/rows"))
        target(f"map with default options, on files, {name}", faster_by >= 6, faster_by >= 10)


def compare(name: str, where: str, dataset: datasets.Dataset) -> float:
    """Returns how much faster `map(ap.pack)` is."""
    theirs = partial(trl.pack_dataset, dataset, SEQ_LENGTH, map_kwargs=ANEW)
    settings = {"seq_length": SEQ_LENGTH}
    mapped = partial(dataset.map, ap.pack, batched=True, fn_kwargs=settings, **ANEW)
    whole = partial(ap.pack_dataset, dataset, SEQ_LENGTH, map_kwargs=ANEW)
    made = [ap.pack(batch, SEQ_LENGTH) for batch in dataset.with_format("arrow").iter(1000)]

    def only_stored() -> datasets.Dataset:
        """What `map` itself takes to store these packs. No function in `map` can be faster."""
        ready = iter(made)
        return dataset.map(lambda _: next(ready), batched=True, new_fingerprint="made", **ANEW)

    packs = mapped().data.table
    require(packs.drop_columns("position_ids").equals(theirs().data.table), f"map, {name}, {where}")
    require(packs.equals(only_stored().data.table), f"the packs made before, {name}, {where}")
    require(whole().data.table.equals(ap.pack(dataset.data.table, SEQ_LENGTH)), f"{name}, {where}")
    del packs

    # As in a first run. Over an old cache file, ext4 would wait for the disk.
    seconds = partial(best, runs=2, before=dataset.cleanup_cache_files, clock=time.process_time)
    peer, *ours = least_in_turns(seconds, [theirs, mapped, whole, only_stored], turns=2)
    cells = (cell for own in ours for cell in (ms(own), f"{peer / own:.1f}×"))
    row(name, f"{len(dataset):,}", where, ms(peer), *cells)
    return peer / ours[0]


def on_parquet(name: str, table: pa.Table) -> None:
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder) / "rows.parquet", Path(folder) / "out"
        datasets.Dataset(table, fingerprint="benchmark").to_parquet(source)

        def theirs() -> None:
            rows = datasets.Dataset.from_parquet(str(source), cache_dir=out / "cache")
            trl.pack_dataset(rows, SEQ_LENGTH).to_parquet(out / "packed")

        def ours() -> None:
            ap.pack_files(source, out / "packed", SEQ_LENGTH, overflow="truncate")

        def clear() -> None:
            shutil.rmtree(out, ignore_errors=True)

        sequences, sizes = [], []
        for work in (theirs, ours):
            clear()
            work()
            sequences.append(fingerprint(out / "packed"))
            files = [out / "packed", *(out / "packed").glob("*.parquet")]
            sizes.append(sum(path.stat().st_size for path in files if path.is_file()))
        require(sequences[0] == sequences[1], f"the job on {name}")
        seconds = partial(best, runs=1, before=clear, clock=time.process_time)
        peer, own = least_in_turns(seconds, [theirs, ours], turns=3)
    row(name, ms(peer), ms(own), f"{peer / own:.1f}×", f"{sizes[1] / sizes[0]:.2f}×")
