"""The recipes in docs/guides/score.md give the scores that they give without arrowpack."""

import json
from functools import partial

import numpy as np
import pytest

from tests.helpers import ONLY_OURS, examples, need, shared
from tests.text.chats import SMOL, read_rows

need("torch")
transformers = need("transformers")
from arrowpack.torch import packing_report  # noqa: E402
from tests.torch.families import tiny_model  # noqa: E402
from tests.torch.padded import distinct  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(*ONLY_OURS)]


@pytest.fixture(scope="module")
def problems():
    return read_rows(shared("text/gsm8k_1000.jsonl"))[:4]


@pytest.fixture
def texts(problems):
    return {"query": problems[0]["question"], "documents": [row["answer"] for row in problems]}


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    """The folder of a tiny model with SmolLM2's tokenizer. The benchmark runs the real one."""
    folder = tmp_path_factory.mktemp("model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    model = tiny_model("llama", vocab_size=len(tokenizer), max_position_embeddings=512)
    for part in (tokenizer, model):
        part.save_pretrained(folder)
    return str(folder)


def with_and_without(code, **given):
    """The variables after the recipe, and after the recipe without arrowpack."""
    plain = code.replace("enable_packing(", "(").replace("packing_report(", "id(")
    scopes = dict(given), dict(given)
    for version, scope in zip((code, plain), scopes, strict=True):
        exec(version, scope)
    return scopes


def test_a_causal_reranker(texts, small_model):
    [code] = examples("docs/guides/score.md", "A causal reranker or judge")
    ours, plain = with_and_without(code.replace(SMOL, small_model), **texts)
    np.testing.assert_allclose(ours["scores"], plain["scores"], atol=1e-4)
    rows = ours["tokenizer"](ours["rows"]).input_ids
    assert packing_report(ours["model"]).computed == distinct(rows)


@pytest.mark.parametrize(("number", "result"), [(0, "scores"), (1, "embeddings")])
def test_sentence_transformers(texts, number, result):
    need("sentence_transformers")
    code = examples("docs/guides/score.md", "sentence-transformers")[number]
    ours, plain = with_and_without(code, **texts)
    np.testing.assert_allclose(ours[result], plain[result], atol=1e-4)
    report = packing_report(ours["model"])
    assert report.computed == report.tokens < report.cells


def test_the_evaluation_harness(problems, small_model, tmp_path, monkeypatch):
    need("lm_eval")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    # An index of the harness's own tasks would take most of the time.
    manager = partial(need("lm_eval.tasks").TaskManager, include_defaults=False)
    monkeypatch.setattr("lm_eval.evaluator.TaskManager", manager)
    choices = [row["answer"].rpartition("#### ")[2] for row in problems]
    rows = [row | {"choices": choices, "label": at} for at, row in enumerate(problems)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "sums.yaml").write_text(json.dumps(task))

    [code] = examples("docs/guides/score.md", "lm-evaluation-harness")
    given = {"name": small_model, "task": str(tmp_path / "sums.yaml"), "device": "cpu"}
    ours, plain = with_and_without(code, **given)
    found, expected = (
        [sample["filtered_resps"] for sample in scope["results"]["samples"]["sums"]]
        for scope in (ours, plain)
    )
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert ours["results"]["results"] == plain["results"]["results"]
    report = packing_report(ours["model"])
    assert 0 < report.computed < report.cells / 2
