"""Every reader takes a list, a glob or a parent folder, and refuses what must not be joined."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from arrowpack.sources.listing import parse_sources
from arrowpack.storage.claim import claimed
from arrowpack.storage.outputs import find_outputs
from arrowpack.storage.target import Target
from tests.helpers import CORPUS, read_packs, table_of
from tests.remedies.advice import TINY, advised, message_of, paths_in, succeeds, write

ROWS = CORPUS.drop_columns("labels")
WEEKS = ["all/1", "all/2.parquet", "all/more/3"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("arrowpack.jobs.pack.parts.PACKS_ROW_GROUP_BYTES", 2000)
    monkeypatch.setattr("arrowpack.jobs.export._TOKENS_PER_RUN", 2000)


def pack_week(number, destination, rows=ROWS, seq_length=64, **options):
    """Packs the rows with the ids from `200 * number` on."""
    pq.write_table(rows.slice(200 * number, 200), "in.parquet", row_group_size=50)
    ap.pack_files("in.parquet", destination, seq_length, window="all", shard_size=2000, **options)


@pytest.fixture
def weeks():
    for number in (2, 0, 1):
        pack_week(number, WEEKS[number])


def ids_in(packs):
    return sorted(int(row) for pack in packs for row in pack["id"])


def mix_of(source, packs):
    return ap.Mix({"web": source}, [(packs, {"web": 1})])


def exported(source, **options):
    """The token ids of each pack in an export."""
    Path("export.parquet").unlink(missing_ok=True)
    ap.export(source, "export.parquet", "bridge", **options)
    return pq.read_table("export.parquet")["input_ids"].to_pylist()


def refusal(says, source):
    """The error of `PackedDataset`, which a `Mix` and an export must give too."""
    message_of(says, mix_of, source, 1)
    message_of(says, exported, source)
    return message_of(says, ap.PackedDataset, source)


@pytest.mark.parametrize("source", [WEEKS, ["all"], ["all/*"], ["all/**"], ["all/**/*.parquet"]])
def test_every_reader_gives_each_pack_of_each_output_once(weeks, cli, source):
    write("all/README.md", "Web data.")
    write("all/logs/1.out", "Done.")
    write("all/report.json", json.dumps({"packs": 3}))
    stored = pa.concat_tables(read_packs(Path(week)) for week in WEEKS)
    tokens = stored["input_ids"].to_pylist()

    in_order = ap.PackedDataset(source, seed=None)
    assert [pack["input_ids"].tolist() for pack in in_order] == tokens
    assert ids_in(ap.PackedDataset(source)) == list(range(600))
    assert ids_in(mix_of(source, len(stored))) == list(range(600))
    assert exported(source, seed=None) == tokens
    succeeds(cli, "unpack", *source, "rows.parquet")
    assert pq.read_table("rows.parquet").equals(ap.unpack(stored))
    jobs = map(json.loads, succeeds(cli, "inspect", *source, "--json").splitlines())
    assert [job["path"] for job in jobs] == [Path(week).absolute().as_posix() for week in WEEKS]
    assert f"In all 3 outputs: {len(stored)} packs" in succeeds(cli, "inspect", *source)


def test_a_list_keeps_its_order(weeks):
    outputs = find_outputs(parse_sources(WEEKS[::-1]))
    assert [packed.source.name for packed in outputs] == ["3", "2.parquet", "1"]


def test_rows_that_are_not_packed_are_no_outputs(corpus):
    assert find_outputs(parse_sources(corpus)) == []
    refusal("has no folder with _arrowpack.json", corpus)
    refusal("isn't packs", corpus / "0.parquet")
    with_lengths = write("rows.parquet", {"input_ids": [[1, 2]], "seq_lengths": [2]})
    assert find_outputs(parse_sources(with_lengths)) == []


def test_the_outputs_are_shuffled_together(weeks):
    first_tokens = [ids[0] for ids in ROWS["input_ids"].to_pylist()[::200]]
    dataset = [pack["input_ids"] for pack in ap.PackedDataset("all")]
    for packs in (dataset, exported("all")):
        week = np.searchsorted(first_tokens, [ids[0] for ids in packs], "right")
        assert set(week[: len(week) // 3]) == set(week[-len(week) // 3 :]) == {1, 2, 3}


def test_a_mix_opens_a_parent_folder_from_its_manifests_alone():
    for number in range(2):
        pack_week(number, f"all/{number}")
    origin = mix_of(["all/0", "all/1"], 100).origin(70)
    for part in Path("all").glob("*/part-*"):
        part.unlink()
    assert mix_of("all", 100).origin(70) == origin


@pytest.mark.parametrize("open_", [ap.PackedDataset, lambda source: mix_of(source, 100)])
@pytest.mark.parametrize("new", ["all/2", "all/2.parquet"])
def test_a_state_is_refused_after_the_parent_folder_gains_an_output(open_, new):
    for number in range(2):
        pack_week(number, f"all/{number}")
    before = open_("all")
    before.__getitems__(range(10))
    state = before.state_dict()
    pack_week(2, new)
    message_of("name the earlier ones in a list", open_("all").load_state_dict, state)
    resumed = open_(["all/0", "all/1"])
    resumed.load_state_dict(state)
    assert resumed[10]["id"].tolist() == before[10]["id"].tolist()


@pytest.mark.parametrize("source", ["all", "all/*", "all/*/part-*.parquet"])
def test_an_unfinished_job_is_never_skipped(cli, source):
    pack_week(0, "all/1")
    pq.write_table(table_of([30] * 200 + [65]), "in.parquet", row_group_size=50)
    with pytest.raises(ap.ArrowpackError, match="finished parts are kept"):
        ap.pack_files("in.parquet", "all/2", 64, shard_size=2000, workers=1)
    refusal("all/2 isn't finished", source)
    assert "isn't finished" in cli("unpack", source, "rows").err
    assert "isn't finished" in cli("inspect", source).err


@pytest.mark.parametrize("name", ["all/2", "all/2.parquet"])
def test_a_job_that_has_only_claimed_its_destination_is_unfinished(name):
    pack_week(0, "all/1")
    destination = Target.of(name, None)
    write("all/2/job.log", "Started.")
    with claimed(destination, inside=not destination.is_one_file):
        refusal(f"{name} isn't finished", "all")
        assert ids_in(ap.PackedDataset("all/1*")) == list(range(200))


@pytest.mark.parametrize("second", [{"holdout": 0.2}, {}])
@pytest.mark.parametrize("source", ["all", "all/*", "all/**/*.parquet"])
def test_validation_data_stays_out_of_training(cli, source, second):
    pack_week(0, "all/1", holdout=0.2)
    pack_week(1, "all/2", **second)
    held_out = [row for path in Path("all").glob("*/validation") for row in ap.PackedDataset(path)]
    training = paths_in(refusal("has validation data", source))
    assert ids_in(ap.PackedDataset(training)) == sorted({*range(400)} - {*ids_in(held_out)})
    assert "has validation data" in cli("unpack", source, "rows").err
    assert "1/validation" in succeeds(cli, "inspect", source)
    message_of("is validation data", ap.PackedDataset, ["all/1/train", "all/1/validation"])


def test_splits_that_were_packed_apart_are_known_by_their_names():
    pack_week(0, "all/web-train")
    pack_week(1, "all/web-test")
    training = paths_in(refusal("splits test and train", "all"))
    assert ids_in(ap.PackedDataset(training)) == list(range(200))


@pytest.mark.parametrize("name", ["all/0.parquet", "all/raw/new.parquet", "all/new.jsonl"])
def test_other_data_in_a_parent_folder_is_refused(name):
    for number in range(2):
        pack_week(number, f"all/week-{number}")
    write(name, [[1, 2], [3]])
    sources = paths_in(refusal("data files that aren't packs", "all"))
    assert ids_in(ap.PackedDataset(sources)) == list(range(400))


def test_parts_without_their_manifest_must_be_asked_for():
    for number in range(2):
        pack_week(number, f"all/{number}")
    Path("all/1/_arrowpack.json").unlink()
    sources = paths_in(refusal("no _arrowpack.json, so some may be missing", "all"))
    assert ids_in(ap.PackedDataset(sources)) == list(range(200, 400))


def test_a_glob_of_parts_does_not_hide_a_missing_part():
    pack_week(0, "out")
    Path("out/part-00001.parquet").unlink()
    refusal("part-00001.parquet is missing", "out/*.parquet")


@pytest.mark.parametrize("again", ["all/1", "all/../all/1/", "all/1/part-00000.parquet", "all/*"])
def test_an_output_that_is_named_twice_is_refused(weeks, again):
    refusal("twice. Name it once", ["all", again])


@pytest.mark.parametrize(("copy", "name"), [(shutil.copytree, "1"), (shutil.copy, "2.parquet")])
def test_a_copy_of_an_output_is_refused(weeks, copy, name):
    copy(f"all/{name}", f"all/old-{name}")
    refusal("hold the same packs", "all")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("seq_length", {"seq_length": 128}),
        ("position_start", {"position_start": 2}),
        ("padding", {"pad": True, "pad_values": {"input_ids": 0}}),
        ("column", {"row_index": "row"}),
    ],
)
def test_outputs_with_other_options_are_refused(name, options):
    pack_week(0, "all/1")
    pack_week(1, "all/2", **options)
    assert "differ in" in str(refusal(name, "all"))


def test_tree_packs_are_read_only_with_tree_packs():
    pack_week(0, "all/1", CORPUS, share_prefixes=True)
    pack_week(1, "all/2", CORPUS, share_prefixes=True)
    assert ids_in(ap.PackedDataset("all")) == list(range(400))
    pack_week(2, "all/0", CORPUS)
    message_of("differ in share_prefixes", ap.PackedDataset, "all")
    message_of("has tree packs", exported, "all")


def test_other_tokenizers_are_refused_and_each_pack_is_shown_with_its_own(cli):
    shutil.copytree(TINY, "other")
    stored = json.loads(Path("other/tokenizer.json").read_text(encoding="utf-8"))
    write("other/tokenizer.json", json.dumps(stored | {"normalizer": {"type": "Lowercase"}}))
    for name, tokenizer in (("1", TINY), ("2", "other")):
        ap.prepare(write("in.txt", f"Week {name}"), f"all/{name}", 32, tokenizer=tokenizer)
    refusal("differ in the tokenizer", "all")
    assert "differ in the tokenizer" in cli("unpack", "all", "rows").err
    assert "week 2" in succeeds(cli, "show", "all", "--pack", 1)


def test_a_loss_mask_of_one_output_is_never_lost():
    pack_week(0, "all/1")
    pack_week(1, "all/2", CORPUS)
    for pack in ap.PackedDataset("all"):
        ids = pack["input_ids"]
        assert pack["labels"].tolist() == (ids if pack["id"][0] < 200 else -ids - 100).tolist()
    message = message_of("differ in the column 'labels'", exported, "all")
    assert "drop" not in str(message)


def test_an_export_joins_other_widths_and_drops_what_one_output_lacks():
    wide = ROWS.cast(pa.schema({"id": pa.int64(), "input_ids": pa.list_(pa.int64())}))
    pack_week(0, "all/1")
    pack_week(1, "all/2", wide.select(["input_ids", "id"]), row_index="row")
    drop = advised(message_of("differ in the column 'row'", exported, "all"), "drop")
    tokens = [token for ids in exported("all", **drop) for token in ids]
    assert sorted(tokens) == ROWS["input_ids"][:400].combine_chunks().flatten().to_pylist()


def test_an_export_is_not_written_among_its_sources(weeks):
    message_of("is inside", ap.export, "all", "all/export.parquet", "bridge")


@pytest.mark.parametrize("suffix", ["", ".parquet"])
def test_new_data_goes_beside_the_old(suffix):
    pack_week(0, f"all/1{suffix}")
    message_of("beside this one", pack_week, 1, f"all/1{suffix}")
    pack_week(1, f"all/2{suffix}")
    assert ids_in(ap.PackedDataset("all")) == list(range(400))


@pytest.mark.parametrize("name", ["new", "new.parquet"])
def test_new_data_is_not_written_inside_the_old(name):
    pack_week(0, "all/1")
    message_of("Choose a destination beside", pack_week, 1, f"all/1/{name}")
    assert not Path("all/1", name).exists()
