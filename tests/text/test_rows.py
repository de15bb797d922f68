"""Slips in rows: empty prompts, and roles in capitals."""

import json

import pytest
from datasets import Dataset

import arrowpack as ap
from tests.helpers import read_packs
from tests.text.chats import CHAT, SMOL, answer, load, tokenised, user, write_rows

pytestmark = pytest.mark.slow
EMPTY = [
    {"prompt": "", "completion": "C"},
    {"prompt": " \n", "completion": "C"},
    {"prompt": [], "completion": [answer("C")]},
    {"prompt": [user("")], "completion": [answer("C")]},
    {"instruction": "", "input": "", "output": "O"},
    {"messages": [{"role": "system", "content": "S"}, user(""), answer("A")]},
    {"prompt": "", "chosen": "Yes", "rejected": "No"},
    {"prompt": None, "chosen": [answer("Yes")], "rejected": [answer("No")]},
]


@pytest.mark.parametrize("row", EMPTY)
def test_a_prompt_that_is_empty_in_every_row_is_refused(row):
    with pytest.raises(ValueError, match="prompt is empty in all 3 "):
        tokenised(row, row, row)


def test_a_job_whose_prompts_are_all_empty_can_be_run_again_as_advised(tmp_path, cli):
    source = write_rows(tmp_path / "rows.jsonl", [EMPTY[0] | {"q": "Q\n"}] * 3)
    command = "prepare", source, tmp_path / "out", "--tokenizer", SMOL, "--seq-length", 64
    refused = cli(*command)
    assert refused.code == 1
    assert "rows.jsonl" in refused.err
    assert "--prompt-column" in refused.err
    assert cli(*command, "--prompt-column", "q").code == 0
    [ids] = read_packs(tmp_path / "out")["input_ids"].to_pylist()
    assert load(SMOL).decode(ids) == "Q\nC<|im_end|>" * 3


def test_some_empty_prompts_pass_wherever_the_batches_end(tmp_path):
    rows = [EMPTY[0]] * 1500 + [{"prompt": "P", "completion": "C"}]
    assert len(ap.tokenize(Dataset.from_list(rows), load(SMOL))) == 1501
    source = write_rows(tmp_path / "rows.jsonl", rows)
    report = ap.prepare(source, tmp_path / "out", 64, tokenizer=SMOL)
    assert report.notes["rows with an empty prompt: completion"] == 1500


@pytest.mark.parametrize("spell", [str.upper, str.title, " {} ".format])
def test_a_role_is_read_in_any_case(spell):
    chat = [{"role": "system", "content": "S"}, *CHAT]
    spelled = [turn | {"role": spell(turn["role"])} for turn in chat]
    names = {"user": "human", "assistant": "gpt", "system": "system"}
    sharegpt = [{"from": spell(names[turn["role"]]), "value": turn["content"]} for turn in chat]
    expected = tokenised({"messages": chat})
    assert tokenised({"messages": spelled}) == tokenised({"conversations": sharegpt}) == expected


def test_messages_as_json_text_may_have_roles_in_capitals():
    row = {"prompt": CHAT[:1], "completion": CHAT[1:2]}
    texts = {
        name: json.dumps([row[name][0] | {"role": row[name][0]["role"].upper()}]) for name in row
    }
    assert tokenised(texts) == tokenised(row)
