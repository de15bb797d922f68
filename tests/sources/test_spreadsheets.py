"""A spreadsheet, as people save it, gives the clean file's result or an error with the cause."""

import gzip
import json

import pandas as pd
import pytest

import arrowpack as ap
from tests.helpers import ROOT, read_packs
from tests.text.chats import write_rows

pytestmark = pytest.mark.slow
TOKENIZER = str(ROOT / "tests/storage/release-0.2/text/tokenizer")
ROWS = [{"prompt": "q1", "completion": "a, b; c"}, {"prompt": "q2", "completion": "d"}]
BODY = 'q1,"a, b; c"\nq2,d\n'


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(TOKENIZER)


@pytest.fixture
def prepare(tmp_path, tokenizer):
    """The packs of a file with this text, or of JSON Lines with these rows."""

    def run(content, name="a.csv", **options):
        source, out = tmp_path / name, tmp_path / "out.parquet"
        if isinstance(content, str):
            data = content.encode()
            source.write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        else:
            source = write_rows(tmp_path / "a.jsonl", content)
        ap.prepare(source, out, 256, tokenizer=tokenizer, overwrite=True, **options)
        return read_packs(out).to_pylist()

    return run


def texts(*values):
    return [{"text": value} for value in values]


SAVED = {
    "capitals": f"PROMPT,COMPLETION\n{BODY}",
    "header spaces": f" prompt ,Completion\xa0\n{BODY}",
    "spaces after commas": 'prompt, completion\nq1, "a, b; c"\nq2,  d\n',
    "spaces around quotes": 'prompt,completion\nq1, "a, b; c" \nq2,d\n',
    "semicolons": 'prompt;completion\nq1;"a, b; c"\nq2;d\n',
    "tabs": "prompt\tcompletion\nq1\ta, b; c\nq2\td",
    "bars": "prompt|completion\nq1|a, b; c\nq2|d",
    "sep line": '\ufeffsep=;\r\nprompt;completion\r\nq1;"a, b; c"\r\nq2;d\r\n',
    "title": f"My data\n\nprompt,completion\n{BODY}",
    "padded title": f"My data,\n,\nprompt,completion\n{BODY}",
    "wide title": f"Exported,2024,by me\nprompt,completion\n{BODY}",
    "title and semicolons": 'Data, v2\nPrompt;Completion\nq1;"a, b; c"\nq2;d\n',
    "empty rows": '\nprompt,completion\n,\nq1,"a, b; c"\n \n\n"",""\nq2,d\n,,,\n',
    "empty columns": 'prompt,completion,,\nq1,"a, b; c",,\nq2,d\n',
    "index column": ',prompt,completion\n0,q1,"a, b; c"\n1,q2,d\n',
    "old line ends": 'prompt,completion\rq1,"a, b; c"\rq2,d\r',
}


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.csv.gz"])
@pytest.mark.parametrize("form", SAVED)
def test_a_saved_sheet_gives_the_packs_of_its_rows(prepare, form, name):
    assert prepare(SAVED[form], name, row_index="row") == prepare(ROWS, row_index="row")


@pytest.mark.parametrize(
    "header", ["instruction,Input,output,System", "INSTRUCTION,INPUT,OUTPUT,System Prompt"]
)
def test_an_optional_column_in_another_case_is_read(prepare, header):
    row = {"instruction": "a", "input": "b", "output": "c", "system": "d"}
    assert prepare(f"{header}\na,b,c,d\n") == prepare([row])


def test_messages_as_json_text_below_a_title(prepare):
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    cell = json.dumps(chat).replace('"', '""')
    assert prepare(f'Chats\nMessages\n"{cell}"\n') == prepare([{"messages": chat}])


def test_a_space_that_starts_a_completion_is_text(prepare):
    assert prepare("prompt,completion\nq, a\n") == prepare([{"prompt": "q", "completion": " a"}])


@pytest.mark.parametrize(
    "options",
    [{"keep": ["id"]}, {"carry": ["id"]}, {"group_by": "id"}, {"columns": ["body", "id"]}],
)
def test_the_names_that_the_user_gives_find_the_header(prepare, options):
    options = {"text_column": "body", **options}
    expected = prepare([{"body": "a", "id": "1"}], **options)
    assert prepare("Title\nID;Body\n1;a\n", **options) == expected


@pytest.mark.parametrize(("name", "text"), [("Text", "a"), ("text", "b")])
def test_a_name_that_is_given_exactly_wins(prepare, name, text):
    assert prepare("Text,text\na,b\n", text_column=name) == prepare(texts(text))


def test_one_column_with_bare_commas_is_read_once_the_separator_is_named(prepare):
    content = 'text\nTwo, with a comma\n"a; b"\n'
    with pytest.raises(ap.ArrowpackError, match=r"row 0: .*start the file with the line 'sep=;'"):
        prepare(content)
    assert prepare(f"sep=;\n{content}") == prepare(texts("Two, with a comma", "a; b"))


def test_a_value_that_spells_a_column_name_is_data(prepare):
    assert prepare("text\na\ntext\nmessages\n") == prepare(texts("a", "text", "messages"))
    with pytest.raises(ap.ArrowpackError, match=r"columns \['kind', 'body'\]"):
        prepare("kind,body\ntext,a\ntext,b\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Text,text\na,b\n", "columns 'Text' and 'text', which both mean 'text'"),
        ("instruction,Input,input ,output\na,b,c,d\n", "'Input' and 'input '"),
        ("text,a;text\n1,2;3\n", r"could be \['text', 'a;text'\] or \['text,a', 'text'\]"),
        ("Text\nprompt;completion\na;b\n", r"could be \['Text'\] or \['prompt', 'completion'\]"),
        ("Ask;Reply\na;b\n", r"columns \['Ask', 'Reply'\]"),
        ("```csv\ntext\na\n```\n", "Markdown code block"),
        ('"text\na\n', "a quote in its first row never closes"),
        ("", "it is empty"),
    ],
)
def test_an_unclear_header_is_refused_with_the_cause(prepare, content, message):
    with pytest.raises(ap.ArrowpackError, match=rf"a\.csv.*{message}"):
        prepare(content)


@pytest.mark.parametrize("block", [7, 1 << 22])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('prompt,completion\nq1,"a1\nq2,a2\nq3,a3', "row 0: .*never closes.* line 2"),
        ('prompt\tcompletion\nq\ta\nq1\t"a1\nq2\ta2\n', "row 1: .*never closes.* line 3"),
        ('Title\r\n\r\ntext\r\n"a\r\nb"\r\n\r\n"c', "row 1: .*never closes.* line 7"),
        ('prompt,completion\nq,a\nq1,"a1\nq2,"a2"\n', "row 1: .*a later line.* line 3"),
        ('text\n"open\nsecond\n5" nail\n', "row 0: .*a later line.* line 2"),
    ],
)
def test_an_unclosed_quote_is_refused_even_if_bad_rows_are_skipped(
    prepare, monkeypatch, block, content, message
):
    monkeypatch.setattr("arrowpack.sources.csv._BLOCK_LENGTH", block)
    with pytest.raises(ap.ArrowpackError, match=rf"a\.csv: .*{message}"):
        prepare(content, max_bad_rows=9)


def test_an_unclosed_quote_does_not_load_the_rest_of_a_large_file(prepare):
    with pytest.raises(ap.ArrowpackError, match=r"row 1: it has over 4,194,304 bytes.* line 3"):
        prepare('text\na\n"b\n' + "more\n" * 2_000_000)


def test_text_after_a_closing_quote_is_one_bad_row(prepare):
    content = 'text\n5" nail\n"Hello" she said.\nlast\n'
    with pytest.raises(ap.ArrowpackError, match=r"row 1: text follows the closing quote.* line 3"):
        prepare(content)
    assert prepare(content, max_bad_rows=1) == prepare(texts('5" nail', "last"))


@pytest.mark.parametrize(
    "lines", [['"open', "second", '5" nail'], ['"Hello," she said.'], ['"Yes"', 'He said "no".']]
)
def test_a_tsv_without_quoting_keeps_its_quotes(prepare, lines):
    assert prepare("\n".join(["text", *lines]), "a.tsv") == prepare(texts(*lines))


def test_a_tsv_may_have_its_first_quote_late(prepare, monkeypatch):
    monkeypatch.setattr("arrowpack.sources.csv._BLOCK_LENGTH", 40)
    lines = ["plain"] * 20 + ['"Hello," she said.']
    assert prepare("\n".join(["text", *lines]), "a.tsv") == prepare(texts(*lines))


@pytest.mark.parametrize("quoting", [0, 1])
def test_a_tsv_that_pandas_quoted_is_read(prepare, quoting):
    rows = texts('"open', "a\tb\nc", '5" nail', '"Hello," she said.', "", "plain")
    content = pd.DataFrame(rows).to_csv(sep="\t", index=False, quoting=quoting)
    assert prepare(content, "a.tsv", row_index="row") == prepare(rows, row_index="row")


@pytest.mark.parametrize("start", ['text\n"a\nb"', '"text"\n"a"'])
def test_a_tsv_with_both_kinds_of_quotes_is_refused(prepare, start):
    with pytest.raises(ap.ArrowpackError, match=r"row 1: .* bare quote"):
        prepare(f'{start}\n5" nail\n', "a.tsv")


def test_verify_and_inspect_find_the_same_header(prepare, cli, tmp_path):
    prepare(SAVED["title and semicolons"])
    assert cli("verify", tmp_path / "a.csv", tmp_path / "out.parquet").code == 0
    assert cli("inspect", tmp_path / "a.csv", "--tokenizer", TOKENIZER).code == 0
