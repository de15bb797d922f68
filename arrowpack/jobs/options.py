"""The options of jobs. `--help` loads this module, so it imports nothing slow."""

from __future__ import annotations

import os
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Literal

from arrowpack.options import COLUMNS, DEFAULT_WINDOW, PLANNING, parse_window
from arrowpack.util.checks import column_names, integer, share, token_count
from arrowpack.util.declare import declarations, option

ExportFormat = Literal["megatron", "bridge", "mds"]

DEFAULT_SHARD_SIZE = 1 << 25
MAX_DEFAULT_WORKERS = 8  # each worker holds a window in memory
JOB = "Job"


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """The options of a file job. Their checks and their flags are derived from these fields."""

    window: int | None = option(
        DEFAULT_WINDOW,
        parse_window,
        "How many tokens are planned at a time: 8M, or 'all'.",
        PLANNING,
        metavar="TOKENS",
    )
    columns: tuple[str, ...] | None = option(
        None, column_names, "The columns to keep: a,b.", COLUMNS, shown_default="all"
    )
    shard_size: int | None = option(
        None, token_count, "About how many tokens a part holds: 100M.", JOB, metavar="TOKENS"
    )
    workers: int | None = option(
        None,
        partial(integer, low=1),
        "How many shards are processed at a time.",
        JOB,
        shown_default=f"the cores, up to {MAX_DEFAULT_WORKERS}",
    )
    holdout: float | None = option(
        None,
        share,
        "Put this share (0.01 or 1%) in DESTINATION/validation, and the rest in /train.",
        JOB,
        metavar="SHARE",
    )
    max_bad_rows: int = option(
        0, partial(integer, low=0), "Skip up to this many rows that can't be used.", JOB
    )
    scratch: str | None = option(
        None,
        lambda _, value: os.fspath(value),
        "A folder or URI for temporary files.",
        JOB,
        metavar="FOLDER",
        shown_default="the destination",
    )
    overwrite: bool = option(
        False, lambda _, value: bool(value), "Replace what arrowpack wrote before.", JOB
    )
    executor: Executor | None = option(None, lambda _, value: value)
    progress: bool = option(False, lambda _, value: bool(value))


JOB_OPTIONS = declarations(JobOptions)
