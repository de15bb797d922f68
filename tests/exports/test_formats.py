import json
import os
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from tests.exports.readers import READERS
from tests.helpers import ROOT, contents, need, python, read_packs

EOD, LENGTH = 7, 32
PADDED = {"align": 4, "pad": True, "pad_values": {"input_ids": 1}}


def read_with(reader, path):
    need("torch")
    if not READERS.exists() and not os.environ.get("ARROWPACK_ALL_TESTS"):
        pytest.skip("the readers come with ./scripts/test --all")
    result = python(ROOT / "tests" / "exports" / "readers.py", reader, path, LENGTH, EOD)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def documents(count=200, longest=50, high=60_000):
    random = np.random.default_rng(0)
    sizes = random.integers(1, longest, count)
    return [[*random.integers(10, high, size).tolist(), EOD] for size in sizes]


@pytest.fixture
def packed(tmp_path):
    def make(columns, seq_length=LENGTH, **options):
        pq.write_table(pa.table(columns), tmp_path / "in.parquet", row_group_size=50)
        options = {"overflow": "split", "window": "all", "shard_size": 1500, **options}
        ap.pack_files(
            tmp_path / "in.parquet", tmp_path / "packed", seq_length, overwrite=True, **options
        )
        return tmp_path / "packed"

    return make


def pieces_of(folder):
    """For each pack, its pieces as rows."""
    table = read_packs(folder)
    return [ap.unpack(table.slice(row, 1)).to_pylist() for row in range(len(table))]


@pytest.mark.parametrize(("last_id", "dtype"), [(65_535, "<u2"), (65_536, "<i4")])
def test_the_largest_id_decides_the_width(packed, tmp_path, monkeypatch, last_id, dtype):
    monkeypatch.setattr("arrowpack.jobs.export._TOKENS_PER_RUN", 100)
    rows = [*documents(), [last_id, EOD]]
    folder = packed({"input_ids": rows}, strategy="sequential")
    ap.export(folder, tmp_path / "out", "megatron", eod=EOD, seed=None)
    assert np.fromfile(tmp_path / "out.bin", dtype).tolist() == np.concatenate(rows).tolist()


@pytest.mark.slow
def test_megatron_gives_its_kernels_the_boundaries_of_our_sequences(packed, tmp_path):
    ids = [[1000 + row, EOD, *[9] * (row % 20), EOD] for row in range(100)]
    flags = ap.export(packed({"input_ids": ids}, **PADDED), tmp_path / "out", "megatron", eod=EOD)
    assert flags.endswith("--seq-length 32 --dataloader-inter-document-masking")
    samples = read_with("megatron_sequences", tmp_path / "out")
    assert len(samples) == (sum(map(len, ids)) - 1) // LENGTH
    for one in samples:
        starts = [at for at, token in enumerate(one["tokens"]) if token >= 1000]
        assert set(one["cu_seqlens"]) == {0, *starts, LENGTH}
        for start, stop in pairwise(starts):
            assert one["tokens"][start:stop] in ids


@pytest.mark.slow
def test_with_the_printed_flags_megatron_trains_on_no_other_documents_token(packed, tmp_path):
    ids = [[1000 + row] * (2 + row % 20) + [EOD] for row in range(100)]
    flags = ap.export(packed({"input_ids": ids}), tmp_path / "out", "megatron", eod=EOD)
    (tmp_path / "flags").write_text(flags)
    samples = read_with("megatron_flags", tmp_path / "flags")
    assert len(samples) == (sum(map(len, ids)) - 1) // LENGTH  # nothing is held out
    for one in samples:
        pairs = zip(one["tokens"], one["labels"], strict=True)
        assert one["loss_mask"] == [target in (token, EOD) for token, target in pairs]
        starts = [at + 1 for at, token in enumerate(one["tokens"]) if token == EOD]
        assert set(one["cu_seqlens"]) == {0, *starts, LENGTH}


@pytest.mark.parametrize(
    ("last", "masks_loss"),
    [([3, EOD], True), ([3, 4], True), ([3, EOD, 4, EOD], False), ([EOD, 3, EOD], False)],
)
def test_the_loss_is_masked_if_the_eod_only_ends_sequences(packed, tmp_path, last, masks_loss):
    folder = packed({"input_ids": [*documents(), last]})
    flags = ap.export(folder, tmp_path / "x", "megatron", eod=EOD)
    assert ("--eod-mask-loss" in flags) == masks_loss


KILLED = """
import os, pathlib, sys, arrowpack as ap
rename = pathlib.Path.replace
pathlib.Path.replace = lambda old, new: os._exit(9) if new.name == sys.argv[3] else rename(old, new)
ap.export(sys.argv[1], sys.argv[2], "megatron", eod=7)
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["x.bin", "x.idx"])
def test_a_killed_export_is_finished_by_the_same_command(packed, tmp_path, name):
    folder = packed({"input_ids": documents()})
    assert python("-c", KILLED, folder, tmp_path / "killed/x", name).returncode == 9
    for place in ("killed", "whole"):
        ap.export(folder, tmp_path / place / "x", "megatron", eod=EOD)
    assert contents(tmp_path / "killed") == contents(tmp_path / "whole")


def test_another_file_is_never_replaced(packed, tmp_path):
    (tmp_path / "to").mkdir()
    (tmp_path / "to/x.bin").write_bytes(b"other")
    with pytest.raises(FileExistsError, match=r"x\.bin exists"):
        ap.export(packed({"input_ids": documents()}), tmp_path / "to/x", "megatron", eod=EOD)
    assert contents(tmp_path / "to") == {"x.bin": b"other"}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), [("out", {}), ("out.parquet", PADDED)])
def test_bridge_trains_on_our_targets(packed, tmp_path, name, options):
    ids = documents(longest=20)
    masks = [[one % 3 > 0 for one in row] for row in ids]
    labels = [[one if one % 5 else -100 for one in row] for row in ids]
    folder = packed({"input_ids": ids, "completion_mask": masks, "labels": labels}, **options)
    ap.export(folder, tmp_path / name, "bridge")
    for sample, pack in zip(read_with("bridge", tmp_path / name), pieces_of(folder), strict=True):
        columns = (sample[one] for one in ("tokens", "labels", "position_ids", "loss_mask"))
        found = [row[:3] for row in zip(*columns, strict=True) if row[3]]
        assert found == [
            (piece["input_ids"][at], target, at)
            for piece in pack
            for at, target in enumerate(piece["input_ids"][1:])
            if target % 3 and target % 5
        ]


@pytest.mark.slow
def test_mds_holds_every_column(packed, tmp_path, monkeypatch):
    monkeypatch.setattr("arrowpack.exports.mds._SIZE_LIMIT", 20_000)
    ids = [*documents(), [9] * 300, [9] * 70_000]
    columns = {"input_ids": ids, "mask": [[one % 2 > 0 for one in row] for row in ids]}
    columns |= {"name": [f"é{row}" if row else None for row in range(202)], "score": [0.5] * 202}
    folder = packed(columns, 70_000, max_sequences=5)
    ap.export(folder, tmp_path / "out", "mds", tokens_as="tokens")
    expected = read_packs(folder).rename_columns({"input_ids": "tokens"}).to_pylist()
    assert read_with("mds", tmp_path / "out") == expected
    assert len(contents(tmp_path / "out")) > 3


@pytest.mark.parametrize("name", ["megatron", "bridge", "mds"])
def test_the_bytes_do_not_depend_on_threads(packed, tmp_path, threads, name):
    folder = packed({"input_ids": documents()})
    for count in (1, 3):
        threads(count)
        ap.export(folder, tmp_path / f"{count}/x", name, eod=EOD if name == "megatron" else None)
    one, other = (tmp_path / f"{count}" / ("" if name == "megatron" else "x") for count in (1, 3))
    assert contents(one) == contents(other)
    with pytest.raises(FileExistsError, match="exists"):
        ap.export(folder, tmp_path / "1/x", name, eod=EOD if name == "megatron" else None)
    assert contents(one) == contents(other)


IDS = [[1, 2, EOD], [3, 4, EOD]]


@pytest.mark.parametrize(
    ("name", "columns", "message", "drop"),
    [
        ("megatron", {"assistant_masks": [[1, 1, 1], [1, 0, 1]]}, "loss mask", "assistant_masks"),
        ("megatron", {"labels": [[1, 2, EOD], [3, -100, EOD]]}, "loss mask", "labels"),
        ("megatron", {"input_ids": [[1, 2, EOD], [1 << 31, EOD]]}, "2147483648", "large_ids"),
        ("bridge", {"input_ids": [[1, 2, EOD], [-1, EOD]]}, "the id -1", "large_ids"),
        ("bridge", {"labels": [[1, 2, EOD], [4, EOD, 0]]}, "of its own", "labels"),
        ("mds", {"score": [1, None]}, "a null", "score"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(cli, packed, tmp_path, name, columns, message, drop):
    folder = packed({"input_ids": IDS, **columns}, 4, seed=None)
    command = ["export", folder, tmp_path / "to" / "out", "--format", name]
    command += ["--eod", EOD] * (name == "megatron")
    result = cli(*command)
    assert result.code == 1
    for text in ("part-00000.parquet", message, "in row 1", f"--drop {drop}"):
        assert text in result.err
    assert not (tmp_path / "to").exists()
    result = cli(*command, "--drop", drop)
    assert "Train with" in result.out
    assert ("Packs left out" in result.err) == (drop == "large_ids")


def test_columns_that_add_nothing_need_no_drop(packed, tmp_path):
    columns = {"labels": [[-100, *row[1:]] for row in IDS], "attention_mask": [[1] * 3] * 2}
    metadata = dict.fromkeys(["id", "score", "source", "image_id", "reward_model_name"], (0, 1))
    folder = packed({"input_ids": IDS, **metadata, **columns}, 8, seed=None)
    ap.export(folder, tmp_path / "out", "megatron", eod=EOD)
    assert np.fromfile(tmp_path / "out.bin", "<u2").tolist() == [*IDS[0], *IDS[1]]


@pytest.mark.parametrize("name", ["megatron", "bridge"])
@pytest.mark.parametrize(
    "column", ["chosen", "sample_weight", "advantages", "label", "images", "ref_logps"]
)
def test_a_carried_column_that_changes_training_is_refused(packed, tmp_path, name, column):
    folder = packed({"input_ids": IDS, "id": [0, 1], column: [1, 0]})
    eod = EOD if name == "megatron" else None
    with pytest.raises(ap.ArrowpackError, match=rf"drop=\['{column}'\]"):
        ap.export(folder, tmp_path / "to/out", name, eod=eod)
    assert not (tmp_path / "to").exists()
    assert "to/out" in ap.export(folder, tmp_path / "to/out", name, eod=eod, drop=[column])


def test_wrong_arguments_and_damage(packed, tmp_path):
    folder = packed({"input_ids": IDS, "text": [b"a", b"b"]})
    for name, options, message in [
        ("megatron", {}, "Pass eod="),
        ("mds", {"eod": 0}, "only to format='megatron'"),
        ("mds", {"drop": ["texts"]}, "Did you mean 'text'"),
        ("mds", {}, r"binary.*drop=\['text'\]"),
        ("mds", {"tokens_as": "text"}, "another column"),
        ("mdx", {}, "format"),
    ]:
        with pytest.raises(ap.ArrowpackError, match=message):
            ap.export(folder, tmp_path / "out", name, **options)
    part = folder / "part-00000.parquet"
    whole = part.read_bytes()
    for damaged in (whole.replace(b"input_ids", b"input_idz"), whole[:4] + b"x" + whole[5:]):
        part.write_bytes(damaged)
        with pytest.raises(ap.ArrowpackError, match="has changed"):
            ap.export(folder, tmp_path / "out", "mds", drop=["text"])
    assert not (tmp_path / "out").exists()
