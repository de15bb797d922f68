"""`Mix` at the sizes of pre-training. Large sources are links to a few real parts."""

import json
import shutil
import tempfile
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import arrowpack as ap
from arrowpack.torch import PackedLoader
from benchmarks.files import write_corpus
from benchmarks.measure import (
    best_in_turns,
    heading,
    in_new_process,
    on_cores,
    require,
    row,
    target,
)
from benchmarks.shapes import CHAT

UNEVEN = {"max_sequences": 4}
RANK = """
import arrowpack as ap
from arrowpack.torch import PackedLoader
from benchmarks.measure import bytes_read, memory
ap.PackedDataset({part!r})[0]  # loads the kernel
resident, read = memory("VmRSS"), bytes_read()
sources = {sources!r}
mix = ap.Mix(sources, [({packs}, dict(zip(sources, range(1, 99))))], lanes={lanes})
for batch in PackedLoader(mix, max({ranks}, 64), rank={ranks} - 1, world_size={ranks}):
    pass
print(bytes_read() - read, memory("VmHWM") - resident)
"""
OPENING = """
import time
from arrowpack import Mix
started = time.perf_counter()
mix = Mix({{"a": {folder!r}}}, [({packs}, {{"a": 1}})])
mix[-1]
print(time.perf_counter() - started)
"""


def run(scale: float) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for path, options in (("full", {}), ("uneven", UNEVEN), ("shuffled", UNEVEN | {"seed": 0})):
            write_corpus(folder / "rows", CHAT, 1e8 * scale)
            ap.pack_files(
                folder / "rows", folder / path, CHAT.seq_length, overflow="split", **options
            )
            shutil.rmtree(folder / "rows")
        heading("`Mix`", "Measure", "Result")
        ranks(folder)
        opening(folder)
        shares(folder)
        input_files(folder, scale)
        speed(folder / "full")


def linked(real: Path, name: str, count: int) -> str:
    """A folder of `count` parts."""
    (folder := real.with_name(name)).mkdir()
    manifest = json.loads((real / "_arrowpack.json").read_text())
    parts, report = list(islice(cycle(manifest["parts"]), count)), manifest["report"]
    manifest["parts"] = [part | {"name": f"part-{n:06d}.parquet"} for n, part in enumerate(parts)]
    for part, link in zip(parts, manifest["parts"], strict=True):
        (folder / link["name"]).symlink_to(real / part["name"])
    packs = sum(part["packs"] for part in parts)
    report.update(packs=packs, tokens_out=report["tokens_out"] * packs // report["packs"])
    (folder / "_arrowpack.json").write_text(json.dumps(manifest, indent=1))
    return str(folder)


def ranks(folder: Path) -> None:
    real, part = folder / "full", str(folder / "full/part-00000.parquet")
    per_pack = sum(path.stat().st_size for path in real.iterdir()) / len(ap.PackedDataset(real))
    sources = {f"{number}": linked(real, f"source{number}", 300) for number in range(20)}
    for count, ranks, lanes, own in (
        (12, 64, 192, 8000),
        (20, 512, 512, 8000),
        (1, 1, 192, 30_000),
        (20, 1, 192, 30_000),
    ):
        some, packs = dict(islice(sources.items(), count)), own * ranks
        code = RANK.format(part=part, sources=some, packs=packs, lanes=lanes, ranks=ranks)
        read, peak = map(int, in_new_process(code).split())
        times, what = read / own / per_pack, f"ranks {ranks}, sources {count}"
        target(f"mix: memory, {what}", peak <= 512 << 20, peak <= 256 << 20)
        row(f"Memory of one rank: {what}", f"{peak / 2**20:,.0f} MiB")
        if ranks > 1:
            target(f"mix: bytes, {what}", times <= 2.5, times <= 1.2)
            row(f"Bytes that it reads, over its share, with {lanes} lanes", f"{times:.2f}×")


def opening(folder: Path) -> None:
    large = linked(folder / "full", "large", 400_000)
    report = json.loads(Path(large, "_arrowpack.json").read_text())["report"]
    code = OPENING.format(folder=large, packs=report["packs"])
    seconds = min(float(in_new_process(code)) for _ in range(3))
    target("mix: opening", seconds <= 5, seconds <= 1)
    row(
        f"Opening {report['tokens_out'] / 1e12:.0f} trillion tokens, and reading the last pack",
        f"{seconds:.1f} s",
    )


def stored(mix: ap.Mix, indices: range, column: str) -> tuple[np.ndarray, np.ndarray]:
    """The source of each pack, and a column's sum in it."""
    sums: dict[Path, np.ndarray] = {}
    origins, real = list(map(mix.origin, indices)), {}
    for part in {origin.part for origin in origins}:
        if (path := real.setdefault(part, Path(part).resolve())) not in sums:
            lists = pq.read_table(path, columns=[column])[column]
            sums[path] = np.bincount(pc.list_parent_indices(lists), pc.list_flatten(lists))
    values = [sums[real[origin.part]][origin.row] for origin in origins]
    return np.array([origin.source for origin in origins]), np.array(values)


def shares(folder: Path) -> None:
    kinds = {"full packs": "full", "packs from full to nearly empty": "uneven"}
    kinds["those, packed with `seed`"] = "shuffled"
    for what, name in kinds.items():
        sources = {"a": str(folder / "source0"), "b": linked(folder / name, f"{name}-linked", 300)}
        mix = ap.Mix(sources, [(600_000, {"a": 0.7, "b": 0.3})])
        names, tokens = stored(mix, range(len(mix)), "seq_lengths")
        own, both = (np.cumsum(counts) for counts in (tokens * (names == "a"), tokens))
        error = np.abs(
            (own[20_000:] - own[:-20_000]) / (both[20_000:] - both[:-20_000]) - 0.7
        ).max()
        target(f"mix: shares, {what}", error <= 0.01, error <= 0.002)
        row(
            f"Largest error of a share in any 20,000 packs; 30% have {what}",
            f"{100 * error:.2f} points",
        )
    mix = ap.Mix({"a": sources["a"], "b": sources["a"]}, [(2_000_000, {"a": 0.75, "b": 0.25})])
    is_first = np.array([mix.origin(index).source == "a" for index in range(len(mix))])
    errors = [np.abs(is_first.reshape(-1, ranks).mean(0) - 0.75).max() for ranks in (8, 64)]
    target("mix: each rank's share", max(errors) <= 0.03)
    row(
        "Largest error of a rank's share over 2 million packs: 8 ranks; 64",
        "; ".join(f"{100 * error:.1f}" for error in errors) + " points",
    )


def input_files(folder: Path, scale: float) -> None:
    (rows := folder / "files").mkdir()
    for number in range(40):
        table = CHAT.table(0.03 * scale, number).select(["input_ids"])
        pq.write_table(
            table.append_column("file", pa.repeat(number, len(table))), rows / f"{number}.parquet"
        )
    ap.pack_files(rows, folder / "web", CHAT.seq_length, overflow="split", window=1 << 20)
    ap.pack_files(rows / "0.parquet", folder / "tiny", CHAT.seq_length, overflow="split")
    for tiny in (0, 9):
        sources = {"web": folder / "web", **{f"{n}": folder / "tiny" for n in range(tiny)}}
        mix = ap.Mix(sources, [(512 * 40, dict.fromkeys(sources, 0.0001) | {"web": 1})])
        least = min(len({pack["file"][0] for pack in step}) for step in PackedLoader(mix, 512))
        target(f"mix: input files, {tiny} tiny sources", least >= 30, least == 40)
        row(f"Fewest input files, of 40, in a step of 512 packs, beside {tiny} tiny sources", least)


def speed(folder: Path) -> None:
    def tokens(dataset: ap.Mix | ap.PackedDataset) -> int:
        loader = PackedLoader(dataset, 64, drop_last=False)
        return sum(len(pack["input_ids"]) for batch in loader for pack in batch)

    packs = len(ap.PackedDataset(folder))
    works = (
        lambda: tokens(ap.Mix({"a": folder}, [(packs, {"a": 1})])),
        lambda: tokens(ap.PackedDataset(folder, seed=0)),
    )
    with on_cores(1):
        require((total := works[0]()) == works[1](), "the tokens of a pass")
        ours, other = best_in_turns(*works, turns=2, budget=1)
    target("mix: speed", ours <= other, 2 * ours <= other)
    row(
        "Tokens per second on one core; those of `PackedDataset`",
        f"{total / ours / 1e6:.1f}M; {total / other / 1e6:.1f}M",
    )
