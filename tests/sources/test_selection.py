"""Which files of a folder or glob are read."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from arrowpack.sources.listing import find_files, parse_sources
from arrowpack.text.options import TextOptions
from arrowpack.text.rows import FORMATS

CHAPTERS = [f"ch{number:03}.md" for number in range(112)]
CHAT = {"messages": [{"role": "user", "content": "a"}]}


@pytest.fixture
def folder(tmp_path):
    """Writes files, and returns their folder. Keywords are `.json` files with their content."""

    def write(*names, **objects):
        for name in names:
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if name.endswith(".parquet"):
                pq.write_table(pa.table({"text": ["a"]}), path)
            else:
                path.write_text("text\na\n" if name.endswith(".csv") else '{"text": "a"}\n' * 2)
        for stem, content in objects.items():
            (tmp_path / f"{stem}.json").write_text(json.dumps(content, indent=2))
        return tmp_path

    return write


@pytest.fixture
def read(tmp_path):
    def names(source, as_text=True):
        files = find_files(parse_sources(source), as_text)
        return [file.path.removeprefix(f"{tmp_path}/") for file in files]

    return names


@pytest.fixture
def offered(tmp_path, read):
    """The names of the files that the sources in a refusal give."""

    def names(source, message, as_text=True):
        with pytest.raises(ap.ArrowpackError, match=message) as caught:
            read(source, as_text)
        sources = re.findall(f"'({re.escape(str(tmp_path))}[^']*)'", str(caught.value))
        return [read(source, as_text) for source in sources]

    return names


@pytest.mark.parametrize("pattern", ["", "/**"])
@pytest.mark.parametrize(
    "kinds",
    [
        [["data.csv"], ["NOTES.md"]],
        [["a.jsonl"], CHAPTERS],
        [["0.parquet", "1.parquet"], ["rows.json"]],
        [["a/0.parquet", "b/1.parquet"], ["a/x.csv", "b/y.csv"], ["a/notes.txt"]],
    ],
    ids=["notes", "chapters", "json", "nested"],
)
def test_several_kinds_of_data_are_refused_with_a_source_for_each(folder, offered, kinds, pattern):
    source = folder("README.md", *(name for names in kinds for name in names))
    assert offered(f"{source}{pattern}", "several kinds") == kinds


@pytest.mark.parametrize(
    ("copies", "kept"),
    [
        (["a.jsonl"], ["a.parquet"]),
        (["x/a.jsonl", "x/b.jsonl"], ["x/a.jsonl.zst", "x/b.jsonl.zst"]),
        (["a.csv"], ["a.tsv"]),
        (["a.txt"], ["a.txt.GZ"]),
    ],
)
def test_one_name_in_two_forms_is_not_read_twice(folder, offered, read, copies, kept):
    source = folder(*copies, *kept)
    assert offered(source, "may hold the same rows") == [kept]
    assert read([source / name for name in copies + kept]) == copies + kept


@pytest.mark.parametrize(
    "names", [["a.md", "a.txt"], ["a.1.jsonl", "a.2.jsonl"], ["x/a.jsonl", "y/a.parquet"]]
)
def test_similar_names_are_no_copies(folder, read, names):
    assert read(folder(*names)) == names


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("other", ["c.jsonl.xz", "c.xlsx", "c.zip", "part-00000", "README.zip"])
def test_a_file_that_may_hold_data_is_not_skipped(folder, offered, other, as_text):
    source = folder("a.jsonl", "b.jsonl", other)
    assert offered(source, f"can't read: {other}", as_text) == [["a.jsonl", "b.jsonl"]]


@pytest.mark.parametrize("data", [["a.parquet", "b.jsonl"], ["a.csv"], ["a.json"], CHAPTERS])
def test_descriptions_are_skipped(folder, read, data):
    source = folder(
        *data,
        *["README.md", "readme.txt", "README.zh-CN.md", "LICENSE", "LICENSE-2.0.txt"],
        *["CHANGELOG.md", "requirements.txt", "make.py", "run.sh", "book.toml", "config.yaml"],
        *["run.log", "run.log.1", "SHA256SUMS", "a.parquet.sha256", "img/test.png"],
        dataset_info={"description": "a", "features": {"text": {"dtype": "string"}}},
        stats={"rows": 2, "text": 512, "shards": [{"file": "a"}]},
        tokenizer={"model": {"vocab": {str(number): number for number in range(9999)}}},
    )
    assert read(source) == read(f"{source}/**") == data


def test_prose_is_skipped_beside_token_ids(folder, read):
    assert read(folder("a.parquet", "NOTES.md", "how.txt", "paper.pdf"), False) == ["a.parquet"]


def test_a_readme_is_read_only_if_it_is_named(folder, read):
    source = folder("README.md")
    assert read(source / "README.md") == ["README.md"]
    with pytest.raises(FileNotFoundError, match="no data file"):
        read(source)


def test_a_description_is_not_offered_in_place_of_unreadable_data(folder, read):
    with pytest.raises(FileNotFoundError, match="no data file"):
        read(folder("a.xlsx", "en/README.md", config={"seed": 1}))


def test_a_chapter_may_have_the_name_of_a_description(folder, read):
    chapters = ["authors.md", "license-to-kill.txt", "notes.md", "setup/README.md"]
    assert read(folder("README.md", *chapters)) == chapters


def test_a_readme_in_a_subfolder_describes_rows(folder, read):
    assert read(folder("en/README.md", "en/a.jsonl")) == ["en/a.jsonl"]


@pytest.mark.parametrize(
    "content",
    [CHAT, [CHAT], {"version": 1, "data": [CHAT]}, {"id7": CHAT}, {"text": {"0": "a"}}],
    ids=["object", "array", "wrapped", "by id", "by column"],
)
def test_json_that_holds_rows_is_no_description(folder, offered, content):
    assert offered(folder("a.parquet", b=content), "several") == [["a.parquet"], ["b.json"]]


def test_files_of_one_object_each_are_rows(folder, read):
    assert read(folder(a=CHAT, b=CHAT, config={"seed": 1})) == ["a.json", "b.json"]


@pytest.mark.parametrize("first", [{"body": "a"}, [{"body": "a", "id": 1}]])
def test_an_object_with_the_columns_of_the_data_is_a_row(folder, read, first):
    assert read(folder(a=first, b={"body": "b", "url": "c"})) == ["a.json", "b.json"]


@pytest.mark.parametrize("row_format", FORMATS)
def test_an_object_of_each_row_format_is_known_as_a_row(folder, read, row_format):
    row = dict.fromkeys(row_format(TextOptions()).required, "a")
    assert read(folder(a=row, info={"version": "1"})) == ["a.json"]


@pytest.mark.parametrize("pattern", ["", "/**"])
@pytest.mark.parametrize(
    ("wanted", "others"),
    [
        (["train.jsonl"], ["test.jsonl"]),
        (["data.jsonl"], ["test.jsonl"]),
        (["data-0.jsonl", "data-1.jsonl"], ["Data_Eval.jsonl"]),
        (["training.csv"], ["testset.csv"]),
        (["a_train.jsonl", "b_train.jsonl"], ["a_dev.jsonl"]),
        (["train/a.jsonl", "train/b.jsonl"], ["validation/a.jsonl"]),
        (["de/train/0.parquet", "en/train/0.parquet"], ["en/test/0.parquet"]),
        (["split=train/0.parquet"], ["split=test/0.parquet"]),
        (["test.jsonl"], ["validation.jsonl"]),
        (["wiki.train.txt"], ["wiki.valid.txt"]),
        (["book.txt"], ["test.txt"]),
        (["train/a.md"], ["test/b.md"]),
    ],
)
def test_mixed_splits_are_refused_with_a_source_for_one(folder, offered, wanted, others, pattern):
    assert offered(f"{folder(*wanted, *others)}{pattern}", "shouldn't be mixed") == [wanted]


@pytest.mark.parametrize(
    "names",
    [
        ["ch01.md", "ch11-03-test-organization.md", "ch12-train-a-model.md"],
        ["dev/setup.md", "intro.md", "testing.md"],
        ["the-last-train.txt", "the-test-of-time.txt"],
        ["extra.jsonl", "train.jsonl"],
        ["test-0.jsonl", "test-1.jsonl"],
        ["contest.jsonl", "latest.jsonl", "values.jsonl"],
    ],
)
def test_files_of_one_split_or_of_none_are_read(folder, read, names):
    assert read(folder(*names)) == names


def test_splits_that_are_named_one_by_one_are_read(folder, read):
    source = folder("train.jsonl", "test.jsonl")
    assert read([source / "train.jsonl", f"{source}/test*"]) == ["train.jsonl", "test.jsonl"]


@pytest.mark.parametrize("source", ["", "out", "out/part-*", "out/UNFINISHED.parquet"])
def test_an_unfinished_folder_is_refused(folder, read, source):
    root = folder("out/part-00000.parquet", "out/UNFINISHED.parquet")
    with pytest.raises(ap.ArrowpackError, match=r"job that writes .*/out isn't finished"):
        read(f"{root}/{source}")


def test_an_unfinished_folder_that_a_glob_leaves_out_does_not_matter(folder, read):
    root = folder("in/a.jsonl", "out/UNFINISHED.parquet")
    assert read(f"{root}/*/*.jsonl") == ["in/a.jsonl"]
