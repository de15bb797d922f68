"""Tree packs in files: the jobs that write them, and all that reads them."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from tests.helpers import contents, need, read_packs
from tests.text.chats import SMOL, answer, template, user
from tests.trees import chats

ROWS = pa.table(chats(120))
TREES = {"seq_length": 96, "share_prefixes": True}
PLANS = {
    "one window": {},
    "windows": {"window": 700, "shard_size": 2500},
    "all": {"window": "all", "shard_size": 2500},
}
OPTIONS = {
    "default": {},
    "groups": {"group_by": "chat"},
    "padded": {"pad": True, "pad_values": {"input_ids": 0}, "max_sequences": 9},
    "split": {"seq_length": 40, "overflow": "split"},
}


@pytest.fixture
def source(tmp_path):
    pq.write_table(ROWS, tmp_path / "rows.parquet", row_group_size=40)
    return tmp_path / "rows.parquet"


@pytest.fixture
def packed(source, tmp_path):
    ap.pack_files(source, tmp_path / "packed", **TREES)
    return tmp_path / "packed"


@pytest.mark.filterwarnings("ignore:Splitting left packs")
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
def test_a_job_is_verified_and_unpacked_exactly(cli, source, tmp_path, plan, options):
    out, back = tmp_path / "out", tmp_path / "back.parquet"
    report = ap.pack_files(source, out, row_index="row", **TREES | plan | options)
    shared = sum(map(sum, read_packs(out)["prefix_lengths"].to_pylist()))
    assert report.tokens_shared == shared > report.tokens_out / 3
    assert cli("verify", source, out).out.startswith("Verified")
    assert cli("unpack", out, back, "--row-index", "row").code == 0
    assert pq.read_table(back).to_pydict() == ROWS.to_pydict()


def test_one_plan_finds_the_prefixes_of_shuffled_files(tmp_path):
    shuffled = ROWS.take(sorted(range(len(ROWS)), key=lambda row: row * 37 % len(ROWS)))
    pq.write_table(shuffled, tmp_path / "rows.parquet", row_group_size=40)
    for workers in (1, 2):
        out = tmp_path / f"out-{workers}"
        ap.pack_files(tmp_path / "rows.parquet", out, workers=workers, **TREES | PLANS["all"])
    assert contents(tmp_path / "out-1") == contents(out)
    assert read_packs(out).to_pydict() == ap.pack(shuffled, seed=0, **TREES).to_pydict()


def test_only_tree_packs_have_format_3(source, packed, tmp_path):
    ap.pack_files(source, tmp_path / "plain", 96)
    for folder, version in ((packed, 3), (tmp_path / "plain", 1)):
        assert json.loads((folder / "_arrowpack.json").read_text())["format_version"] == version
        metadata = read_packs(folder).schema.metadata
        for key in (b"arrowpack", b"arrowpack.job"):
            assert json.loads(metadata[key])["format_version"] == version


def rewrite(path, **columns):
    """Replace columns of a file, and keep its footer."""
    table, metadata = pq.read_table(path), pq.read_metadata(path).metadata
    for name, values in columns.items():
        field = table.field(name)
        table = table.set_column(table.column_names.index(name), field, [values])
    with pq.ParquetWriter(path, table.schema) as writer:
        writer.write_table(table.cast(writer.schema))
        writer.add_key_value_metadata({"arrowpack.report": metadata[b"arrowpack.report"]})


@pytest.mark.parametrize(
    ("columns", "problem"),
    [
        ({"prefix_lengths": [[0, 1]]}, "isn't in the source"),
        ({"position_ids": [[0, 1, 2, 3, 0, 1]]}, "has wrong position_ids"),
        (
            {
                "tree_input_ids": [[1, 2, 3, 4, 5]],
                "loss_mask": [[0, 0, 0, 1, 1]],
                "position_ids": [[0, 1, 2, 3, 3]],
                "seq_lengths": [[4, 1]],
                "prefix_lengths": [[0, 3]],
            },
            "shares the token before a piece's first target",
        ),
    ],
)
def test_verify_finds_a_changed_tree(cli, tmp_path, columns, problem):
    source, out = tmp_path / "rows.parquet", tmp_path / "out.parquet"
    rows = {"input_ids": [[1, 2, 3, 4], [1, 2, 3, 5]], "loss_mask": [[0, 0, 0, 1]] * 2}
    pq.write_table(pa.table(rows), source)
    ap.pack_files(source, out, seed=None, **TREES)
    types = pq.read_schema(out)
    rewrite(out, **{name: pa.array(rows, types.field(name).type) for name, rows in columns.items()})
    result = cli("verify", source, out)
    assert result.code == 1
    assert problem in result.err


@pytest.mark.parametrize("name", ["megatron", "bridge", "mds"])
def test_no_export_takes_trees(packed, tmp_path, name):
    with pytest.raises(ap.ArrowpackError, match=r"has tree packs.*without share_prefixes"):
        ap.export(packed, tmp_path / "export", name)
    assert not list(tmp_path.glob("*export*"))


def as_lists(packs):
    return sorted(json.dumps({name: one.tolist() for name, one in p.items()}) for p in packs)


def test_the_loaders_give_the_stored_packs(packed):
    expected = sorted(map(json.dumps, read_packs(packed).to_pylist()))
    assert as_lists(ap.PackedDataset(packed)) == expected
    mix = ap.Mix({"chats": packed}, [(len(expected), {"chats": 1})])
    assert as_lists(mix) == expected
    narrow = ap.Mix({"chats": packed}, [(1, {"chats": 1})], columns=["tree_input_ids"])
    assert set(narrow[0]) == {"tree_input_ids", "completion_mask", "seq_lengths", "prefix_lengths"}


def test_a_share_counts_whole_sequences(packed, tmp_path):
    text = tmp_path / "text.parquet"
    pq.write_table(pa.table({"input_ids": [[100] * 48] * 50, "chat": [-1] * 50}), text)
    stages = [(600, {"chats": 1, "text": 1})]
    ap.pack_files(text, tmp_path / "text", 96)
    with pytest.raises(ap.ArrowpackError, match=r"differ in share_prefixes.*the same options"):
        ap.Mix({"chats": packed, "text": tmp_path / "text"}, stages)

    ap.pack_files(text, tmp_path / "text", overwrite=True, **TREES)
    tokens = {True: 0, False: 0}
    for pack in ap.Mix({"chats": packed, "text": tmp_path / "text"}, stages):
        is_text = bool(pack["chat"][0] == -1)
        assert pack["completion_mask"].all() == is_text
        tokens[is_text] += pack["seq_lengths"].sum() + pack["prefix_lengths"].sum()
    assert tokens[True] == pytest.approx(tokens[False], rel=0.05)


def test_inspect_shows_what_sharing_saves(cli, source):
    reports = []
    ap.pack(ROWS, on_report=reports.append, **TREES)
    assert "of the tokens repeat another's prefix" in cli("inspect", source).out
    flags = ["--seq-length", 96, "--share-prefixes"]
    assert f"{reports[0].tokens_shared:,} tokens shared" in cli("inspect", source, *flags).out
    tree, plain, *_ = json.loads(cli("inspect", source, *flags, "--json").out)["outcomes"]
    for name in ("packs", "lower_bound", "tokens_shared", "efficiency"):
        assert tree[name] == getattr(reports[0], name)
    assert (plain["strategy"], plain["packs"]) == ("bfd", len(ap.pack(ROWS, 96)))


def test_inspect_gives_no_hint_where_nothing_repeats(cli, corpus):
    result = cli("inspect", corpus)
    assert result.code == 0
    assert "--share-prefixes" not in result.out


def write_lines(path, rows):
    need("transformers")
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.slow
@pytest.mark.parametrize("window", ["8M", "all"])
def test_from_reasoning_chats_to_trees(cli, tmp_path, window):
    turns = [user("Where to?"), answer("Rome.", reasoning_content="Hm"), user("When?")]
    rows = [{"messages": [*turns, answer(day, reasoning_content="So")]} for day in ("Mo", "Tu")]
    source = write_lines(tmp_path / "chats.jsonl", rows)
    (tmp_path / "qwen3.jinja").write_text(template("qwen3"))
    flags = ["--tokenizer", SMOL, "--chat-template", tmp_path / "qwen3.jinja", "--seq-length", 256]
    flags += ["--window", window]
    assert "pass --share-prefixes" in cli("prepare", source, tmp_path / "plain", *flags).out
    summary = cli("prepare", source, tmp_path / "trees", *flags, "--share-prefixes").out
    assert "Tokens shared" in summary
    assert "pass --share-prefixes" not in summary
    assert cli("verify", source, tmp_path / "trees").code == 0
    shown = cli("show", tmp_path / "trees").out
    assert shown.count("│ Where to?") == 1
    assert shown.count("┆ Starts as piece") == 3
    assert shown.count("⟦") == 1 + 4  # the legend, and each sequence's answer


@pytest.mark.slow
def test_a_pair_fits_if_its_prompt_fits_once(tmp_path):
    rows = [{"prompt": "Say it again. " * 10, "chosen": " Yes.", "rejected": " No."}]
    source = write_lines(tmp_path / "pairs.jsonl", rows)
    with pytest.raises(ap.ArrowpackError, match="Can't pack"):
        ap.prepare(source, tmp_path / "plain", 64, tokenizer=SMOL)
    report = ap.prepare(source, tmp_path / "trees", 64, tokenizer=SMOL, share_prefixes=True)
    assert (report.packs, report.tokens_dropped) == (1, 0)
    assert read_packs(tmp_path / "trees")["chosen"].to_pylist() == [[True, False]]
