"""The options of jobs. `--help` loads this module, so it imports nothing slow."""

from __future__ import annotations

import os
import re
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from arrowpack.errors import Arg, InvalidValueError
from arrowpack.options import COLUMNS, DEFAULT_WINDOW, PLANNING, parse_window
from arrowpack.util.checks import NOT_UTF8, column_names, integer, one_of, share, token_count
from arrowpack.util.declare import declarations, option

ExportFormat = Literal["megatron", "bridge", "mds"]

DEFAULT_SHARD_SIZE = 1 << 25
MAX_DEFAULT_WORKERS = 8  # each worker holds a window in memory
JOB = "Job"
_ID_FILES = "Flat files of ids"
_ID_TYPES = ("uint16", "uint32", "uint64", "uint8", "int16", "int32", "int64", "int8")


class ArrayTask(NamedTuple):
    """One of the processes that share a job, such as a task of a SLURM array."""

    number: int
    total: int

    @classmethod
    def parse(cls, name: str, value: Any) -> ArrayTask:
        """From `(3, 8)` or `"3/8"`."""
        if isinstance(value, str) and re.fullmatch("[0-9]{1,9}/[0-9]{1,9}", value):
            value = [int(text) for text in value.split("/")]
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise InvalidValueError(
                Arg(name), f" takes a task's number and the count of tasks, as 0/8, not {value!r}."
            )
        task = cls(integer(name, value[0], 0), integer(name, value[1], 1))
        if task.number >= task.total:
            raise InvalidValueError(
                Arg(name), f" counts from 0, so the last of {task.total} is {task.total - 1}."
            )
        return task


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
    task: ArrayTask | None = option(
        None, ArrayTask.parse, "Do one of N shares of the job. I counts from 0.", JOB, metavar="I/N"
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


def _integer_type(name: str, value: Any) -> str:
    """The name of a type of NumPy, from that name or from the type."""
    return str(one_of(name, getattr(value, "__name__", str(value)), _ID_TYPES))


def _separator(name: str, value: Any) -> str:
    """The text with its line ends as a file's are read."""
    if not isinstance(value, str) or not value or NOT_UTF8.search(value):
        raise InvalidValueError(
            Arg(name), f" takes the text between two documents, in UTF-8, not {value!r}."
        )
    return re.sub("\r\n?", "\n", value)


@dataclass(frozen=True, kw_only=True)
class IdFileOptions:
    """How `pack` finds the documents in a flat file of ids."""

    eos: int | None = option(
        None, partial(integer, low=0), "The id that ends each document.", _ID_FILES, metavar="ID"
    )
    bos: int | None = option(
        None, partial(integer, low=0), "The id that starts each document.", _ID_FILES, metavar="ID"
    )
    dtype: str | None = option(
        None, _integer_type, "The type of the ids, if the file doesn't say it: uint16.", _ID_FILES
    )


@dataclass(frozen=True, kw_only=True)
class TextFileOptions:
    """How `prepare` finds the documents in a text file."""

    separator: str | None = option(
        None,
        _separator,
        "The text between the documents of a file: '\\n' for one on each line.",
        "Text files",
        metavar="TEXT",
    )


JOB_OPTIONS = declarations(JobOptions)
ID_FILE_OPTIONS = declarations(IdFileOptions)
TEXT_FILE_OPTIONS = declarations(TextFileOptions)
