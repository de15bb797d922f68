import re
import shutil

import pyarrow.parquet as pq
import pytest

from tests.helpers import CORPUS, ROOT, examples, need, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


# The other examples run beside Spark and beside real models.
@pytest.mark.parametrize(
    "page",
    [
        "docs/reference/packing.md",
        "docs/reference/trees.md",
        "docs/concepts.md",
        "docs/reference/budgets.md",
        "docs/reference/layouts.md",
        pytest.param("docs/reference/text.md", marks=pytest.mark.slow),
    ],
)
def test_the_examples_run(page):
    code = "\n".join(one for one in examples(page) if "Trainer(" not in one)
    assert "assert " in code
    exec(code, {})


def test_the_first_example_of_the_readme_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(examples("README.md")[0], {})
    assert pq.read_metadata("tokens.parquet").num_rows == 3


@pytest.mark.slow
@pytest.mark.skipif("sys.platform != 'linux'", reason="reads the peak memory from /proc")
def test_the_readme_leads_from_chats_to_training(tmp_path):
    need("accelerate")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    [command] = re.findall("^arrowpack prepare examples/chats.*", readme, re.MULTILINE)
    training = examples("README.md")[-1] + "print(open('/proc/self/status').read())"
    for args in (["-m", *command.split()], ["-c", training]):
        result = python(*args, cwd=tmp_path, env={"HF_DATASETS_CACHE": "cache"})
        assert result.returncode == 0, result.stderr
    assert "train_loss" in result.stdout
    assert int(re.search(r"VmHWM:\s*(\d+) kB", result.stdout)[1]) < 4 << 20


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
