"""Paths and names that aren't UTF-8."""

import os
import sys
from pathlib import Path

import pytest

import arrowpack as ap
from tests.remedies.advice import A, B, error_of, message_of, pieces, succeeds, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux allows such names")
BAD = os.fsdecode(b"x\xff")


@pytest.mark.parametrize(
    ("file", "source", "name"),
    [
        ("in/{}.jsonl", "in/{}.jsonl", "{}.jsonl"),
        ("in/{}.jsonl", "in", "{}.jsonl"),
        ("in/{}.jsonl", "in/*.jsonl", "{}.jsonl"),
        ("in/{}/a.jsonl", "in", "{}"),
        ("in/{}/a.jsonl", "in/{}/a.jsonl", "{}"),
    ],
)
def test_the_file_or_folder_to_rename_is_named(cli, file, source, name):
    write(file.format(BAD), A)
    shown = name.format(r"x\xff")
    flags = "out", "--seq-length", 4
    error_of(f"Give {shown} another name.", cli, "pack", source.format(BAD), *flags)
    Path("in", name.format(BAD)).rename(Path("in", name.format("x")))
    succeeds(cli, "pack", source.format("x"), *flags)
    assert pieces("out") == A


@pytest.mark.parametrize(
    "command",
    [
        "pack in.jsonl {} --seq-length 4",
        "pack in.jsonl {}.parquet --seq-length 4",
        "pack in.jsonl new --seq-length 4 --scratch {}",
        "pack in.jsonl new --seq-length 4 --row-index {}",
        "pack in.jsonl holds --seq-length 4",
        "inspect {}.jsonl",
        "verify {}.jsonl out",
        "verify in.jsonl {}",
        "show {}",
        "unpack out {}",
        "export out {} --format mds",
    ],
)
def test_no_command_fails_with_a_traceback(cli, command):
    ap.pack_files(write("in.jsonl", A), "out", 4)
    write(f"{BAD}.jsonl", B)
    write(f"holds/{BAD}", "")
    error_of("UTF-8", cli, *command.format(BAD).split())


def test_the_current_folder_is_part_of_the_path(monkeypatch):
    monkeypatch.chdir(write(f"{BAD}/in.jsonl", A).parent)
    message_of(r"Give x\xff another name", ap.pack_files, "in.jsonl", "out", 4)


@pytest.mark.parametrize(
    ("path", "as_destination", "as_source"),
    [
        (None, "not NoneType", "not None"),
        (b"out", "not bytes", "not b'out'"),
        ("a\0", "null", "null"),
    ],
)
def test_what_is_no_path_is_refused(path, as_destination, as_source):
    message_of(as_destination, ap.pack_files, write("in.jsonl", A), path, 4)
    message_of(as_source, ap.export, path, "out", "mds")


def test_any_name_in_utf8_is_read():
    ap.pack_files(write("caf\xe9 \u4e2d/\U0001f600 100%.jsonl", A).parent, "\xe9", 4)
    assert pieces("\xe9") == A
