"""Several tasks share a job, and give the bytes of one job. Their races are in test_task_races."""

import json
import os
import pickle
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from arrowpack.jobs.runner import Runner
from arrowpack.report import Report
from tests.helpers import CORPUS, SMALL, SMALL_FLAGS, all_contents, need
from tests.interrupted import at_step
from tests.remedies.advice import TINY, error_of, succeeds, write

pytestmark = pytest.mark.filterwarnings("ignore:Planning a window at a time")
CHATS = [
    [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "c " * (1 + number % 7)}]
    for number in range(60)
]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def pack(corpus, out):
    def run(task, source=corpus, to=out, seq_length=64, **how):
        return ap.pack_files(source, to, seq_length, task=task, **SMALL | how)

    return run


@pytest.fixture
def lines(tmp_path):
    rows = {"input_ids": CORPUS["input_ids"], "group": [row // 7 for row in range(600)]}
    return write(tmp_path / "rows.jsonl", rows)


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("order", [[0], [2, 0, 1], [1, 1, 0, 0], [*range(12)][::-1]])
@pytest.mark.parametrize(
    "how",
    [{}, {"row_index": "row"}, {"holdout": 0.2}, {"group_by": "id"}, {"share_prefixes": True}],
    ids=str,
)
def test_tasks_in_any_order_give_the_bytes_of_one_job(pack, out, tmp_path, order, how):
    whole = pack(None, to=tmp_path / "whole", **how)
    reports = {number: pack((number, max(order) + 1), **how) for number in order}
    assert all_contents(out) == all_contents(tmp_path / "whole")
    assert sum(reports.values(), Report(seq_length=64)) == whole


@pytest.mark.parametrize("kind", ["flat", "megatron", "packs"])
def test_tasks_read_token_files_and_packs(pack, out, tmp_path, kind):
    source = tmp_path / "packs"
    how = {"row_index": "row"}
    pack(None, to=source, columns=["input_ids"])
    if kind == "megatron":
        ap.export(source, tmp_path / "ids", "megatron", eod=0)
        source = tmp_path / "ids.bin"
    if kind == "flat":
        source = tmp_path / "ids.npy"
        np.save(source, np.arange(12_000, dtype=np.uint16) % 37)
        how["eos"] = 36
    pack(None, source, tmp_path / "whole", 128, **how)
    assert all(pack((number, 3), source, out, 128, **how).packs for number in (2, 0, 1))
    assert all_contents(out) == all_contents(tmp_path / "whole")


def test_readers_name_the_tasks_to_run(cli, corpus, out, tmp_path):
    command = "pack", corpus, out, "--seq-length", 64, *SMALL_FLAGS, "--task"
    assert succeeds(cli, *command, "1/5").endswith("must be run: 0,2-4\n")
    for reader in (
        ["inspect", out],
        ["unpack", out, tmp_path / "rows"],
        ["export", out, tmp_path / "mds", "--format", "mds"],
    ):
        assert error_of("isn't finished", cli, *reader).endswith(": 0,2-4\n")
    assert "0,2-4" in cli("verify", corpus, out).err
    with pytest.raises(ValueError, match=r": 0,2-4$"):
        ap.PackedDataset(out)
    with pytest.raises(ValueError, match="UNFINISHED"):
        pq.read_table(out)

    printed = [succeeds(cli, *command, f"{number}/5") for number in (0, 2, 3, 4)]
    assert ["is finished" in text for text in printed] == [False, False, False, True]
    succeeds(cli, "verify", corpus, out)


def test_a_reader_of_the_parent_sees_a_task_from_its_first_write(pack, lines, tmp_path):
    weeks = tmp_path / "weeks"
    pack(None, to=weeks / "1")
    errors = []

    def read():
        with pytest.raises(ValueError, match="isn't finished") as caught:
            ap.PackedDataset(weeks)
        errors.append(caught)

    with at_step(2, read):
        pack((0, 2), lines, weeks / "2")
    assert errors
    with pytest.raises(ValueError, match=r"must be run: 1$"):
        ap.PackedDataset(weeks)


def test_a_task_that_lacks_only_its_validation_parts_is_named(pack, out):
    for number in (0, 1):
        pack((number, 3), holdout=0.2)
    (out / "validation" / "part-00000.parquet").unlink()
    with pytest.raises(ValueError, match=r": 0,2$"):
        ap.PackedDataset(out / "train")


@pytest.mark.parametrize("done", [[0], [0, 1, 2]])
@pytest.mark.parametrize(
    ("how", "says"),
    [({"seq_length": 128}, "seq_length was 64"), ({"holdout": 0.2}, "no holdout")],
)
def test_a_task_of_another_job_changes_nothing(pack, corpus, out, done, how, says):
    for number in done:
        pack((number, 3))
    before = stamps(out)
    for task in ((1, 3), None):
        with pytest.raises(FileExistsError, match=says):
            pack(task, **how)
    with pytest.raises(FileExistsError, match=r"2\.parquet was among its inputs"):
        pack((1, 3), [corpus / "0.parquet", corpus / "1.parquet"])
    assert stamps(out) == before


def test_other_counts_and_kinds_of_job_are_refused(pack, tmp_path):
    pack((0, 3))
    with pytest.raises(FileExistsError, match="it has 3 tasks, not 4"):
        pack((1, 4))
    pack((0, 3), to=tmp_path / "splits", holdout=0.2)
    with pytest.raises(FileExistsError, match="a job with holdout"):
        pack((1, 3), to=tmp_path / "splits")


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--task", "3/3"], "counts from 0"),
        (["--task", "/3"], "as 0/8"),
        (["--task", "0/3", "--window", "all"], "--window all makes one plan"),
        (["--task", "0/3", "--overwrite"], "remove the parts of the others"),
    ],
)
def test_what_tasks_cannot_do_is_refused_at_once(cli, corpus, out, flags, says):
    error_of(says, cli, "pack", corpus, out, "--seq-length", 64, *flags)
    assert not out.exists()


def test_a_task_without_a_part_says_why(cli, corpus, out):
    first, second = (
        cli("pack", corpus, out, "--seq-length", 64, "--task", task) for task in ("0/2", "1/2")
    )
    assert "more tasks than parts" not in first.out
    assert "more tasks than parts" in second.out


def test_one_file_is_refused(pack, tmp_path):
    with pytest.raises(ValueError, match="needs a folder"):
        pack((0, 2), to=tmp_path / "out.parquet")


@pytest.mark.parametrize("holdout", [None, 0.2])
@pytest.mark.parametrize("how", [{}, {"overwrite": True, "seq_length": 128}], ids=str)
def test_one_process_finishes_or_replaces_the_job_of_tasks(pack, out, tmp_path, holdout, how):
    pack((1, 3), holdout=holdout)
    parts = {path: time for path, time in stamps(out).items() if path.match("part-*.parquet")}
    pack(None, holdout=holdout, **how)
    assert (stamps(out).items() > parts.items()) == (not how)
    pack(None, to=tmp_path / "whole", holdout=holdout, **how)
    assert all_contents(out) == all_contents(tmp_path / "whole")


def test_a_late_task_changes_nothing_and_notices_damage(pack, out):
    whole = pack(None)
    before = stamps(out)
    assert pack((0, 2)) + pack((1, 2)) == whole
    assert stamps(out) == before
    part = out / "part-00001.parquet"
    part.write_bytes(b"PAR1x" + part.read_bytes()[5:])
    with pytest.raises(ValueError, match="without task"):
        pack((1, 2))
    assert pack(None) == whole


def test_each_task_may_see_the_inputs_at_another_path(pack, lines, out, tmp_path):
    lines.write_text(lines.read_text() + "{\n")
    how = {"max_bad_rows": 1, "row_index": "row"}
    for number in range(3):
        (tmp_path / f"mount{number}").mkdir()
        pack((number, 3), shutil.copy2(lines, tmp_path / f"mount{number}"), **how)
    pack(None, lines, tmp_path / "whole", **how)
    assert all_contents(out) == all_contents(tmp_path / "whole")


def test_the_limit_of_bad_rows_is_for_all_tasks_together(pack, lines, out):
    lines.write_text("{\n" + lines.read_text() + "{\n")
    for number in range(1, 40):
        pack((number, 40), lines, max_bad_rows=1)
    with pytest.raises(ValueError, match=f"{lines}: .*row 601.*max_bad_rows=1"):
        pack((0, 40), lines, max_bad_rows=1)
    with pytest.raises(ValueError, match="All parts are there"):
        ap.PackedDataset(out)
    pack((5, 40), lines, max_bad_rows=2)
    assert json.loads((out / "_arrowpack.json").read_text())["report"]["rows_skipped"] == 2


def test_tasks_that_made_nothing_leave_the_folder_to_the_mended_command(pack, out):
    for number in (0, 1):
        with pytest.raises(ValueError, match="overflow"):
            pack((number, 2), seq_length=16)
    reports = [pack((number, 2), seq_length=16, overflow="split") for number in (0, 1)]
    assert len(ap.PackedDataset(out)) == reports[0].packs + reports[1].packs


def test_after_a_fix_to_an_input_one_process_keeps_the_other_parts(pack, corpus, out, tmp_path):
    pack((0, 2))
    first = (out / "part-00000.parquet").stat().st_mtime_ns
    os.utime(corpus / "2.parquet", (0, 0))
    with pytest.raises(FileExistsError, match=r"2\.parquet has changed.*without task"):
        pack((1, 2))
    assert pack(None) == pack(None, to=tmp_path / "whole")
    assert (out / "part-00000.parquet").stat().st_mtime_ns == first


def test_the_tasks_share_the_first_pass(pack, lines, out, tmp_path, monkeypatch):
    """After task 0, the functions that would read the rows for types or groups must not run."""
    lines.write_text(lines.read_text().replace("[1", "[1.0, 1", 1))
    pack(None, lines, tmp_path / "whole", seq_length=256, group_by="group")
    pack((0, 2), lines, seq_length=256, group_by="group")
    monkeypatch.setattr("arrowpack.sources.json.inference.map_lines", None)
    monkeypatch.setattr("arrowpack.jobs.reading.shards.ShardReader", None)
    pack((1, 2), lines, seq_length=256, group_by="group")
    assert all_contents(out) == all_contents(tmp_path / "whole")


def test_a_stored_survey_of_another_kind_is_not_used(pack, lines, out, tmp_path):
    pack((0, 2), lines)
    for path in (out / ".arrowpack.tasks" / "surveys").iterdir():
        path.write_bytes(pickle.dumps(Runner()))
    pack((1, 2), lines)
    pack(None, lines, tmp_path / "whole")
    assert all_contents(out) == all_contents(tmp_path / "whole")


def test_a_source_without_times_is_refused(pack):
    memory = need("fsspec").filesystem("memory")
    memory.pipe("/tasks/rows.jsonl", b'{"input_ids": [1]}\n')
    with pytest.raises(ValueError, match="no modification time"):
        pack((0, 2), "fsspec+memory://tasks/rows.jsonl")


@pytest.mark.slow
def test_tasks_of_prepare_share_a_tokenizer_and_a_date(out, tmp_path, monkeypatch):
    need("transformers")
    source = write(tmp_path / "chats.jsonl", {"messages": CHATS})
    dated = "{{ strftime_now('%d') }}" + (TINY / "chat_template.jinja").read_text()
    other = shutil.copytree(TINY, tmp_path / "other")
    (other / "chat_template.jinja").write_text(dated)

    def prepare(task, to=out, tokenizer=TINY, **how):
        how |= {"chat_template": dated, "holdout": 0.3, "shard_size": 300, "task": task}
        return ap.prepare(source, to, 256, tokenizer=tokenizer, **how)

    monkeypatch.setattr("arrowpack.text.encoder.today", lambda _: "2026-01-01")
    prepare(None, tmp_path / "whole")
    prepare((1, 2))
    monkeypatch.setattr("arrowpack.text.encoder.today", lambda _: "2026-01-02")
    with pytest.raises(FileExistsError, match="another tokenizer"):
        prepare((0, 2), tokenizer=other)
    with pytest.raises(ValueError, match="tokenise them all"):
        prepare((0, 2), tmp_path / "numbered", row_index="row")
    prepare((0, 2))
    assert all_contents(out) == all_contents(tmp_path / "whole")
