import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from arrowpack.jobs.pack.holdout import is_held_out
from arrowpack.text.encoder import Encoder
from tests.helpers import CORPUS, SMALL, SMALL_FLAGS, contents, lists, read_packs
from tests.text.chats import GPT2, load, write_rows

SPLITS = "train", "validation"


def rows_of(folder):
    return [
        ap.unpack(read_packs(folder / name), row_index="row", keep_index=True) for name in SPLITS
    ]


@pytest.mark.filterwarnings("ignore:Planning a window")
@pytest.mark.parametrize("window", [700, "all"])
@pytest.mark.parametrize(
    "options",
    [
        {"seq_length": 16, "overflow": "split"},
        {"seq_length": 16, "strategy": "wrapped"},
        {"seq_length": 256, "group_by": "group", "align": 4, "pad_values": {"input_ids": 0}},
    ],
)
def test_each_row_is_whole_on_one_side_with_its_duplicates(cli, tmp_path, window, options):
    once = CORPUS.append_column("group", pa.array(np.arange(600) // 3))
    table, source, out = pa.concat_tables([once, once]), tmp_path / "in.parquet", tmp_path / "out"
    pq.write_table(table, source, row_group_size=50)
    given = {**SMALL, "window": window, **options}
    report = ap.pack_files(source, out, holdout=0.2, row_index="row", **given)
    assert (report.sequences, report.sequences_empty, report.tokens_dropped) == (1200, 0, 0)

    train, validation = rows_of(out)
    assert pa.concat_tables([train, validation]).sort_by("row").drop_columns("row") == table
    assert 180 < len(validation) < 300
    key = options.get("group_by", "id")
    assert not set(train[key].to_pylist()) & set(validation[key].to_pylist())
    assert (
        len(ap.PackedDataset(out / "train")) + len(ap.PackedDataset(out / "validation"))
        == report.packs
    )
    for folder in (out, out / "train", out / "validation"):
        assert cli("verify", source, folder).code == 0


def test_the_choice_depends_only_on_the_ids_and_never_changes():
    ids = np.arange(40_000, 60_000)
    [held, *others] = (
        is_held_out(pa.chunked_array([lists([1] * len(ids), ids.astype(dtype))]), None, 0.1)
        for dtype in (np.int64, np.int32, np.uint16)
    )
    assert all((held == one).all() for one in others)
    assert 0.09 < held.mean() < 0.11
    assert np.flatnonzero(held)[:6].tolist() == [0, 14, 24, 29, 30, 40]


def test_resuming_and_replacing(cli, corpus, tmp_path):
    out = tmp_path / "out"
    command = ["pack", corpus, out, "--seq-length", 64, *SMALL_FLAGS]
    assert "validation: " in cli(*command, "--holdout", 0.1).out
    before = [contents(out / name) for name in SPLITS]
    shutil.copytree(out / "validation", tmp_path / "old")
    shutil.rmtree(out / "validation")
    assert "isn't finished" in cli("verify", corpus, out).err
    assert cli(*command, "--holdout", 0.1).code == 0
    assert [contents(out / name) for name in SPLITS] == before

    assert "holdout was 0.1, and is now 0.2" in cli(*command, "--holdout", 0.2).err
    assert "a job with --holdout" in cli(*command, "--overwrite").err
    assert "Name the folder of one" in cli("unpack", out, tmp_path / "rows").err
    assert cli(*command, "--holdout", 0.05, "--overwrite").code == 0
    shutil.rmtree(out / "validation")
    shutil.copytree(tmp_path / "old", out / "validation")
    assert "from another job" in cli("verify", corpus, out).err


def test_wrong_shares(corpus, tmp_path):
    for share in (0, 1, 5, "a tenth", float("nan")):
        with pytest.raises(ValueError, match="between 0 and 1"):
            ap.pack_files(corpus, tmp_path / "out", 64, holdout=share)
    with pytest.raises(ValueError, match="two folders"):
        ap.pack_files(corpus, tmp_path / "out.parquet", 64, holdout=0.1)
    with pytest.warns(ap.ArrowpackWarning, match="validation has no packs"):
        ap.pack_files(corpus, tmp_path / "out", 64, holdout=1e-9)


def test_a_bad_row_on_either_side_stops_the_job_before_one_is_finished(tmp_path):
    rows = [{"input_ids": [row, row], "labels": [row] * (1 + (row != 7))} for row in range(9)]
    source = write_rows(tmp_path / "in.jsonl", rows)
    for share in (0.001, 0.999):
        with pytest.raises(ValueError, match=r"in\.jsonl.*in row 7"):
            ap.pack_files(source, tmp_path / "out", 64, holdout=share)
        assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("window", [700, "all"])
@pytest.mark.parametrize("pairs", [False, True])
def test_text_is_tokenised_once(cli, tmp_path, monkeypatch, window, pairs):
    rows = [
        {"prompt": f"Q {n}", "chosen": " yes", "rejected": " no"} if pairs else {"text": f"A {n}"}
        for n in range(900)
    ]
    source, out, seen = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out", []
    encode = Encoder.encode
    monkeypatch.setattr(
        Encoder,
        "encode",
        lambda self, some, *rest: (seen.extend(some), encode(self, some, *rest))[1],
    )
    options = {
        **SMALL,
        "window": window,
        "tokenizer": load(GPT2),
        "holdout": 0.3,
        "row_index": "row",
    }
    assert ap.prepare(source, out, 32, **options).sequences == 900 * (1 + pairs)
    assert len(seen) == 900
    assert cli("verify", source, out).code == 0
    if pairs:
        assert all(sum(side["chosen"].to_pylist()) * 2 == len(side) for side in rows_of(out))
    else:
        assert "Train with" in cli("export", out / "train", tmp_path / "m", "--format=megatron").out

    before = contents(out / "validation")  # which a resumed job makes from the source
    shutil.rmtree(out / "validation")
    ap.prepare(source, out, 32, **options)
    assert contents(out / "validation") == before
