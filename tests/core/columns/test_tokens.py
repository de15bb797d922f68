"""The planned column holds tokens, through every entry point."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset

import arrowpack as ap
from tests.helpers import read_packs

NAN = float("nan")


@pytest.fixture(params=["pack", "map", "pack_dataset", "iterable", "stream", "files", "one plan"])
def pack(request, tmp_path):
    """Packs a dict of columns at 8 tokens, and gives a dict of columns."""

    def run(columns, **options):
        table = pa.table(columns)
        options |= {"seq_length": 8, "seed": None}
        match request.param:
            case "pack":
                return ap.pack(table, **options).to_pydict()
            case "map":
                return Dataset(table).map(ap.pack, batched=True, fn_kwargs=options)[:]
            case "pack_dataset":
                return ap.pack_dataset(Dataset(table), **options)[:]
            case "iterable":
                packs = ap.pack_dataset(Dataset(table).to_iterable_dataset(), **options)
                return pa.Table.from_pylist(list(packs)).to_pydict()
            case "stream":
                batches = ap.pack_stream(table.to_batches(1), **options)
                return pa.Table.from_batches(batches).to_pydict()
        if request.param == "one plan":
            options["window"] = "all"
        pq.write_table(table, tmp_path / "in.parquet")
        ap.pack_files(tmp_path / "in.parquet", tmp_path / "out", **options)
        return read_packs(tmp_path / "out").to_pydict()

    return run


@pytest.mark.parametrize(
    "other",
    [[["MIT"]], [[0.5, 0.25]], [[[0, 4]]], [[True]], [[{"role": "user", "content": "Hi"}]]],
    ids=["strings", "an embedding", "spans", "flags", "messages"],
)
def test_a_list_beside_text_is_packed_only_if_it_is_named(pack, other):
    rows = {"content": ["def f(): pass"] * 2, "other": [other[0] * 2] * 2}
    with pytest.raises(TypeError, match=r"Tokenise the text first.*column='other'"):
        pack(rows)
    assert pack(rows, column="other")["other"] == [other[0] * 4]


def test_the_classes_of_a_text_are_not_its_tokens(pack):
    with pytest.raises(TypeError, match="No column is a list of token ids"):
        pack({"text": ["good"], "labels": [[3, 7]]})


@pytest.mark.parametrize("values", [[0.5, NAN], [[1, 2], [3, 4]]], ids=["floats", "frames"])
def test_other_numbers_are_packed_in_a_table_without_text(pack, values):
    assert pack({"id": [1, 2], "steps": [values, values]})["seq_lengths"] == [[2, 2]]


def test_the_advice_for_tags_beside_ids_packs_the_ids(pack):
    rows = {"tags": [["a"], ["b"]], "tokens": [[1, 2, 3], [4, 5]]}
    with pytest.raises(ValueError, match=r"column='tokens' and carry=\['tags'\]") as caught:
        pack(rows)
    assert "carry=['tokens']" not in str(caught.value)
    assert pack(rows, column="tokens", carry=["tags"])["tokens"] == [[1, 2, 3, 4, 5]]


def test_of_two_lists_of_integers_either_may_be_the_tokens(pack):
    with pytest.raises(ValueError, match=r"column='tokens' and carry=\['stars'\]"):
        pack({"stars": [[5], [4]], "tokens": [[1, 2, 3], [4, 5]]})


@pytest.mark.parametrize("name", ["input_ids", "tokens"])
def test_a_batch_dimension_is_refused(pack, name):
    with pytest.raises(ValueError, match=f"{name!r} holds one list.*batch dimension"):
        pack({name: [[[1, 2, 3]], [], [[4, 5, 6]]]})


def test_a_batch_dimension_of_arrays_is_refused():
    with pytest.raises(ValueError, match="batch dimension"):
        ap.pack({"input_ids": np.ones((4, 1, 3), int)}, 8)


def test_a_row_of_one_frame_is_packed_among_longer_ones(pack):
    frames = [[[1, 2]], [[3, 4], [5, 6]], [[7, 8]]]
    assert pack({"input_ids": frames})["seq_lengths"] == [[2, 1, 1]]


@pytest.mark.parametrize(
    ("rows", "name"),
    [
        ({"input_ids": [[1], [], [1, None, 3]]}, "input_ids"),
        ({"input_ids": [[1.0], [], [1.0, NAN]]}, "input_ids"),
        ({"input_ids": [[[1, 2]], [], [[1, 2], [3, None]]]}, "input_ids"),
        ({"tokens": [[1], None, [None]]}, "tokens"),
        ({"input_ids": [[1], [2], [3, 4]], "labels": [[1.0], [2.0], [NAN, 4.0]]}, "labels"),
        ({"input_ids": [[1], [2], [3, 4]], "loss_mask": [[1], [1], [1, None]]}, "loss_mask"),
    ],
)
def test_a_missing_id_or_label_is_refused(pack, rows, name):
    with pytest.raises(ValueError, match=f"{name!r} has a null or NaN in row 2"):
        pack(rows)


def test_nulls_that_are_not_packed_do_no_harm():
    table = pa.table({"input_ids": [[None], [1, 2], [3, None]]})
    assert ap.pack(table.slice(1, 1), 4)["input_ids"].to_pylist() == [[1, 2]]
    assert ap.pack_dataset(Dataset(table).select([1, 1]), 4)[0]["input_ids"] == [1, 2, 1, 2]
    padded = {"input_ids": [[3, None]], "attention_mask": [[1, 0]], "score": [[None, 1.0]]}
    assert ap.pack(padded, 4)["input_ids"] == [[3]]


def test_a_job_can_skip_a_row_with_a_null(tmp_path):
    (tmp_path / "in.jsonl").write_text('{"input_ids": [1, null]}\n{"input_ids": [2]}\n')
    report = ap.pack_files(tmp_path / "in.jsonl", tmp_path / "out", 4, max_bad_rows=1)
    assert ([bad.row for bad in report.bad_rows], report.tokens_out) == ([0], 1)


def test_a_job_names_its_column_and_its_readers_use_it(cli, tmp_path):
    source, out = tmp_path / "in.parquet", tmp_path / "out"
    pq.write_table(pa.table({"words": [["a", "b"]], "ids": [[7, 8]]}), source)
    assert "The tokens are the column 'ids'" in cli("pack", source, out, "--seq-length", 4).out
    assert cli("verify", source, out).code == 0
    ap.export(out, tmp_path / "corpus", "megatron", eod=8, drop=["words"])
    assert np.fromfile(tmp_path / "corpus.bin", np.uint16).tolist() == [7, 8]
