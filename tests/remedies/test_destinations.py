"""Errors about where a job writes, and about output that is unfinished or damaged."""

import shutil
from pathlib import Path

import pytest

import arrowpack as ap
from arrowpack.storage.claim import claimed
from arrowpack.storage.target import Target
from tests.helpers import CORPUS, contents
from tests.remedies.advice import A, B, advised, error_of, message_of, pieces, succeeds, write

ROWS = sorted(CORPUS["input_ids"].to_pylist())
PART = "out/part-00000.parquet"


def pack(destination="out", source="in/a.parquet", seq_length=4, **options):
    return ap.pack_files(source, destination, seq_length, **options)


@pytest.fixture(autouse=True)
def _sources():
    write("in/a.parquet", A)
    write("b.parquet", B)


@pytest.mark.parametrize("destination", ["out", "out.parquet"])
@pytest.mark.parametrize(
    ("earlier", "says"),
    [
        ({"seq_length": 8}, "seq_length was 8"),
        ({"source": "b.parquet"}, "its inputs"),
        ({"seed": 5}, "in another order"),
    ],
)
def test_overwrite_replaces_another_job(destination, earlier, says):
    pack(destination, **earlier)
    pack(destination, **advised(message_of(says, pack, destination), "overwrite"))
    assert pieces(destination) == A


@pytest.mark.parametrize("seed", [None, 5])
def test_the_earlier_order_keeps_the_finished_work(seed):
    pack(seed=seed)
    written = Path(PART).stat().st_mtime_ns
    pack(**advised(message_of("to keep that order", pack), "seed"))
    assert (pieces("out"), Path(PART).stat().st_mtime_ns) == (A, written)


def test_overwrite_replaces_a_job_without_a_holdout():
    options = {"source": write("c.parquet", CORPUS), "seq_length": 64, "holdout": 0.1}
    pack()
    pack(**options, **advised(message_of("had no holdout", pack, **options), "overwrite"))
    assert sorted(pieces("out/train") + pieces("out/validation")) == ROWS


@pytest.mark.parametrize("text", ["{", "{}", '{"format_version": 1}'])
def test_overwrite_replaces_a_folder_whose_manifest_is_damaged(text):
    pack()
    write("out/_arrowpack.json", text)
    pack(**advised(message_of("is damaged", ap.PackedDataset, "out"), "overwrite"))
    assert pieces("out") == A


@pytest.mark.parametrize(
    ("file", "destination", "says"),
    [
        ("out/notes.jsonl", "out", "notes.jsonl. Move them"),
        ("out/mine.parquet", "out", "mine.parquet. Move them"),
        ("out.parquet", "out.parquet", "Move it"),
    ],
)
def test_a_file_of_the_user_is_moved_away(file, destination, says):
    write(file, B if file.endswith(".parquet") else "mine")
    message_of(says, pack, destination)
    Path(file).rename("moved")
    pack(destination)
    assert pieces(destination) == A


def test_the_output_of_a_holdout_is_removed():
    pack(source=write("c.parquet", CORPUS), seq_length=64, holdout=0.1)
    message_of("Remove it", pack, overwrite=True)
    shutil.rmtree("out")
    pack()
    assert pieces("out") == A


@pytest.mark.parametrize(
    ("destination", "says"),
    [
        ("in/out", "Choose a destination outside it"),
        (".", "Choose a destination of its own"),
        ("file", "Choose another destination"),
        ("folder.parquet", "Choose another destination"),
    ],
)
def test_another_destination_is_chosen(destination, says):
    write("file", "")
    Path("folder.parquet").mkdir()
    message_of(says, pack, destination, "in")
    pack("out", "in")
    assert pieces("out") == A


def test_a_second_job_waits_for_the_first():
    with claimed(Target.of("out", None), inside=True):
        message_of("Wait for it", pack)
    pack()
    assert pieces("out") == A


def test_a_job_that_could_not_write_is_run_again():
    write("parent", "")
    message_of("Fix that, and run the same job again", pack, "parent/out")
    Path("parent").unlink()
    pack("parent/out")
    assert pieces("parent/out") == A


READERS = {
    "unpack": ("unpack", "out", "rows.parquet"),
    "export": ("export", "out", "mds", "--format", "mds"),
    "verify": ("verify", "in.jsonl", "out"),
    "inspect": ("inspect", "out"),
}


@pytest.mark.parametrize("reader", READERS)
def test_the_command_of_an_unfinished_job_finishes_it(cli, reader):
    whole = write("in.jsonl", CORPUS).read_text()
    job = "pack", "in.jsonl", "out", "--seq-length", 64, "--shard-size", 4000, "--workers", 1
    write("in.jsonl", whole + "{")
    error_of("after the fix, run the same command again", cli, *job)
    error_of("run its command again", cli, *READERS[reader])
    write("in.jsonl", whole)
    succeeds(cli, *job)
    succeeds(cli, *READERS[reader])
    assert pieces("out") == ROWS


def flip_a_bit(part):
    data = bytearray(part.read_bytes())
    data[30] ^= 1
    part.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "source"), [(Path.unlink, "out"), (flip_a_bit, "out"), (flip_a_bit, PART)]
)
def test_the_command_that_packed_a_damaged_part_mends_it(cli, damage, source):
    pack()
    before = contents(Path("out"))
    damage(Path(PART))
    error_of("Run the command that packed it again", cli, "unpack", source, "rows.parquet")
    pack()
    assert contents(Path("out")) == before


def test_one_split_of_a_holdout_is_named():
    pack(source=write("c.parquet", CORPUS), seq_length=64, holdout=0.1)
    message_of("train and validation. Name the folder of one", ap.PackedDataset, "out")
    packs = [*ap.PackedDataset("out/train"), *ap.PackedDataset("out/validation")]
    assert sum(len(pack["seq_lengths"]) for pack in packs) == len(ROWS)
