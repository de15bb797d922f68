"""The CPU time of a job that is split into tasks, beside that of one job."""

import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq

import arrowpack as ap
from benchmarks.files import write_corpus
from benchmarks.measure import best, heading, least_in_turns, ms, require, row, target
from benchmarks.shapes import CHAT

TASKS = 8
PARTS = 16


def run(scale: float) -> None:
    heading(
        f"{TASKS} tasks, one after the other in one process: CPU time",
        *("Source", "Tokens", "Parts", "One job", f"{TASKS} tasks", "Ratio"),
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_corpus(folder / "large", CHAT, 6e7 * scale)
        compare("Parquet", folder / "large", 6e7 * scale, folder)

        write_corpus(folder / "small", CHAT, 2e7 * scale)
        write_lines(folder / "small", folder / "rows.jsonl")
        compare("JSON Lines", folder / "rows.jsonl", 2e7 * scale, folder)


def write_lines(source: Path, path: Path) -> None:
    with path.open("w") as file:
        for ids in pq.read_table(source, columns=["input_ids"])["input_ids"].to_numpy():
            file.write(f'{{"input_ids": {ids.tolist()}}}\n')


def compare(name: str, source: Path, tokens: float, folder: Path) -> None:
    pack = partial(ap.pack_files, overflow="split", shard_size=int(tokens / PARTS), workers=1)
    outputs = {"one": [None], "tasks": [(number, TASKS) for number in range(TASKS)]}

    def seconds(output: str) -> float:
        def work() -> None:
            for task in outputs[output]:
                pack(source, folder / output, CHAT.seq_length, task=task)

        clear = partial(shutil.rmtree, folder / output, True)
        return best(work, 1, before=clear, clock=time.process_time)

    one, tasks = least_in_turns(seconds, outputs, turns=3)
    manifests = {(folder / output / "_arrowpack.json").read_bytes() for output in outputs}
    require(len(manifests) == 1, f"the checksums of the parts from {name}")
    target(f"tasks: {name}", tasks <= 1.15 * one, tasks <= one)
    parts = len(list((folder / "one").glob("part-*")))
    row(name, f"{tokens / 1e6:,.0f}M", parts, ms(one), ms(tasks), f"{tasks / one:.2f}×")
