import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arrowpack as ap
from tests.helpers import CORPUS, ROOT, examples, need, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


# The other examples run beside Spark and beside real models.
@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/guide.md",
        "docs/budgets.md",
        "docs/trees.md",
        "docs/layouts.md",
        pytest.param("docs/text.md", marks=pytest.mark.slow),
    ],
)
def test_the_examples_run(page):
    code = "\n".join(one for one in examples(page) if "Trainer(" not in one)
    assert "assert " in code
    exec(code, {})


@pytest.mark.slow
@pytest.mark.skipif("sys.platform != 'linux'", reason="reads the peak memory from /proc")
@pytest.mark.parametrize("page", ["README.md", "docs/trees.md"])
def test_a_page_leads_from_chats_to_training(tmp_path, page):
    need("accelerate")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    commands = re.findall("^arrowpack .*", (ROOT / page).read_text(encoding="utf-8"), re.MULTILINE)
    training = examples(page)[0] + "print(open('/proc/self/status').read())"
    for args in (*(["-m", *command.split()] for command in commands), ["-c", training]):
        result = python(*args, cwd=tmp_path, env={"HF_DATASETS_CACHE": "cache"})
        assert result.returncode == 0, result.stderr
    assert "train_loss" in result.stdout
    assert int(re.search(r"VmHWM:\s*(\d+) kB", result.stdout)[1]) < 4 << 20


SBATCH = """
sbatch() {
  for task in $(seq $(echo "${1#--array=}" | tr - ' ')); do
    SLURM_ARRAY_TASK_ID=$task bash -c "${@: -1}"
  done
}
"""
"""Runs the tasks of `sbatch --array=A-B ... --wrap COMMAND` one after the other."""


@pytest.mark.slow
def test_the_guide_to_a_corpus_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lengths = np.random.default_rng(0).integers(1, 6000, 40)
    documents = [[*range(length - 1), 50256] for length in lengths]
    Path("tokens/new").mkdir(parents=True)
    np.concatenate(documents[20:]).astype(np.uint16).tofile("tokens/new/train.bin")
    pq.write_table(pa.table({"input_ids": documents[:20]}), "web.parquet")
    ap.pack_files("web.parquet", "web", 8192)
    ap.export("web", "tokens/web/0", "megatron", eod=50256)

    page = (ROOT / "docs" / "corpus.md").read_text(encoding="utf-8")
    script = SBATCH + "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    result = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    exec(examples("docs/corpus.md")[0], {})
    assert sum(len(pack["input_ids"]) for pack in ap.PackedDataset("16k")) == lengths.sum()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]+)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists()
        if anchor:
            text = (page.parent / target).read_text(encoding="utf-8")
            headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]


def test_the_demo_packs_a_file(tmp_path):
    pq.write_table(CORPUS, tmp_path / "in.parquet")
    result = python(ROOT / "scripts" / "demo.py", tmp_path / "in.parquet")
    assert re.search(r"Padded +600 .*\n +Packed +25 ", result.stdout), result.stdout + result.stderr
