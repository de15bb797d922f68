"""The options of jobs. `--help` loads this module, so it imports nothing slow."""

from __future__ import annotations

import os
import re
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from arrowpack.errors import Arg, InvalidValueError
from arrowpack.options import COLUMNS, WINDOW
from arrowpack.text.options import TEXT
from arrowpack.util.checks import NOT_UTF8, integer, one_of, share, token_count
from arrowpack.util.declare import declarations, option

ExportFormat = Literal["megatron", "bridge", "mds"]

DEFAULT_SHARD_SIZE = 1 << 25
MAX_DEFAULT_WORKERS = 8  # each worker holds a window in memory
OUTPUT = "Output"
JOB = "Running the job"
ID_FILES = "Flat files of ids"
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

    window: int | None = WINDOW.as_field()
    columns: tuple[str, ...] | None = COLUMNS.as_field()
    shard_size: int | None = option(
        None,
        token_count,
        OUTPUT,
        'About how many tokens go into each part (one Parquet file), such as `"100M"`.',
        metavar="TOKENS",
        shown_default=f"{DEFAULT_SHARD_SIZE:,}, or four windows if that is more",
    )
    workers: int | None = option(
        None,
        partial(integer, low=1),
        JOB,
        "How many parts are processed at a time. Each needs its own memory.",
        details="The output is the same for any number.",
        shown_default=f"the number of cores, up to {MAX_DEFAULT_WORKERS}",
    )
    task: ArrayTask | None = option(
        None,
        ArrayTask.parse,
        JOB,
        'Do only one share of the job, as a task of an array job does. `task="0/8"` is the first '
        "of 8 shares.",
        details="The folder is finished when all tasks have run, in any processes and any order. "
        "Each task reports only its share. In Python, a pair such as `(0, 8)` works too.",
        metavar="I/N",
    )
    holdout: float | None = option(
        None,
        share,
        OUTPUT,
        'Put this share of the sequences, such as `0.01` or `"1%"`, into the subfolder '
        "`validation`, and the rest into `train`.",
        details="The report covers both.",
        metavar="SHARE",
    )
    max_bad_rows: int = option(
        0,
        partial(integer, low=0),
        JOB,
        "Skip up to this many rows that can't be used. The report lists them.",
    )
    scratch: str | None = option(
        None,
        lambda _, value: os.fspath(value),
        JOB,
        "A folder or URI for temporary files.",
        metavar="FOLDER",
        shown_default="the destination",
    )
    overwrite: bool = option(
        False,
        lambda _, value: bool(value),
        OUTPUT,
        "Replace what arrowpack wrote to the destination before.",
    )
    executor: Executor | None = option(
        None,
        lambda _, value: value,
        JOB,
        "A `concurrent.futures.Executor` that makes the parts. Its workers must see the source and "
        "the destination under the same names.",
        shown_default="threads of this process",
        has_flag=False,
    )
    progress: bool = option(
        False, lambda _, value: bool(value), JOB, "Show the progress on stderr.", has_flag=False
    )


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
        None,
        partial(integer, low=0),
        ID_FILES,
        "In a flat file of ids, the id that ends each document.",
        metavar="ID",
    )
    bos: int | None = option(
        None,
        partial(integer, low=0),
        ID_FILES,
        "In place of `eos`, the id that starts each document.",
        metavar="ID",
    )
    dtype: str | None = option(
        None,
        _integer_type,
        ID_FILES,
        'The type of the ids in a flat file, such as `"uint16"`.',
        shown_default="the type in the file's header",
    )


@dataclass(frozen=True, kw_only=True)
class TextFileOptions:
    """How `prepare` finds the documents in a text file."""

    separator: str | None = option(
        None,
        _separator,
        TEXT,
        'The text between the documents of a `.txt` or `.md` file. `separator="\\n"` makes each '
        "line a document.",
        metavar="TEXT",
        shown_default="each file is one document",
    )


JOB_OPTIONS = declarations(JobOptions)
ID_FILE_OPTIONS = declarations(IdFileOptions)
TEXT_FILE_OPTIONS = declarations(TextFileOptions)
