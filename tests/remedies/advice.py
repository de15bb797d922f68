"""Catching a message, reading its advice, and reading the data that the advice leads to.

Each test in this folder causes an error or a warning, does what it says, and checks the data.
Values are taken from the message, so a test fails when the advice changes for the worse.
"""

import json
import re
import shlex
import warnings
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from arrowpack.errors import Arg, Placeholder
from tests.helpers import ROOT, read_packs

TINY = ROOT / "tests" / "storage" / "release-0.2" / "text" / "tokenizer"
"""A tokenizer with the EOS token <E>, and no pad token."""
A = [[1, 2, 3], [4, 5]]
B = [[6], [7, 8]]


def message_of(says, call, *args, **options):
    """The error or the warning of a call. It must hold the text `says`."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", ap.ArrowpackWarning)
        with pytest.raises((ap.ArrowpackError, ap.ArrowpackWarning)) as caught:
            call(*args, **options)
    assert says in str(caught.value), caught.value
    return caught.value


def advised(message, start, chosen=None):
    """As a keyword, the last option of a message that starts like this, such as "overflow='s".

    `chosen` is the value, where the message leaves that to the user.
    """
    args = [part for part in message.parts if isinstance(part, Arg)]
    *_, (name, value) = (arg for arg in args if str(arg).startswith(start))
    if isinstance(value, dict):
        return {name: {key: _or_chosen(item, chosen) for key, item in value.items()}}
    return {name: _or_chosen(value, chosen)}


def all_advised(message):
    """As keywords, the options that have a value. Of two values, the later one is the advice."""
    args = [part for part in message.parts if isinstance(part, Arg)]
    return {name: value for name, value in args if value not in (None, ...)}


def _or_chosen(value, chosen):
    if isinstance(value, Placeholder) and chosen is None:
        return json.loads(value.replace("None", "null"))
    return chosen if value in (None, ...) or isinstance(value, Placeholder) else value


def error_of(says, cli, *args):
    """What a command prints when it fails. It must hold the text `says`."""
    result = cli(*args)
    assert result.code == 1, result
    assert says in result.err, result.err
    return result.err


def succeeds(cli, *args):
    """What a command prints when it gives no error and no warning."""
    result = cli(*args)
    assert result.code == 0, result.err
    assert "Warning" not in result.err, result.err
    return result.out


def flag_in(printed, flag):
    """The last use of a flag with a value in a command's message, as a shell would read it."""
    *_, found = re.findall(rf"{flag} (?:'[^']*'|\S*[^\s.,])", printed)
    return shlex.split(found)


def paths_in(message):
    """The paths and globs that a message offers."""
    return re.findall("'(/[^']*)'", str(message))


def write(path, content):
    """Text, bytes, or rows in the format of the path. A list holds the ids of each row."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = {"input_ids": content} if isinstance(content, list) else content
    if isinstance(content, str | bytes):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    elif path.suffix == ".parquet":
        pq.write_table(pa.table(columns), path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in pa.table(columns).to_pylist()))
    return path


def write_all(files):
    for name, content in files.items():
        write(name, content)


def pieces(packed, column="input_ids"):
    """The sorted sequences of packs, which are a table, a dict, or the path of a job's output."""
    packs = read_packs(Path(packed)) if isinstance(packed, str | Path) else pa.table(packed)
    return sorted(ap.unpack(packs)[column].to_pylist())
