"""The recipes in docs/guides/score.md run as typed, and give the scores of the unchanged model."""

from functools import partial

import numpy as np
import pytest

from tests.helpers import ONLY_OURS, ROOT, examples, need

need("torch")
need("transformers")
from arrowpack.torch import packing_report  # noqa: E402
from tests.torch.padded import distinct  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(*ONLY_OURS)]
GUIDE = "docs/guides/score.md"
RERANKER = examples(GUIDE, "A causal reranker or judge")


def with_and_without(*blocks):
    """The variables after the recipe, and after the recipe without arrowpack."""
    code = "".join(blocks)
    plain = code.replace("enable_packing(", "(").replace("packing_report(", "id(")
    scopes = {}, {}
    for version, scope in zip((code, plain), scopes, strict=True):
        exec(version, scope)
    return scopes


def test_a_causal_reranker():
    ours, plain = with_and_without(*RERANKER)
    np.testing.assert_allclose(ours["scores"], plain["scores"], atol=1e-4)
    rows = ours["tokenizer"](ours["rows"]).input_ids
    assert packing_report(ours["model"]).computed == distinct(rows)


@pytest.mark.parametrize(("number", "result"), [(0, "scores"), (1, "embeddings")])
def test_sentence_transformers(number, result):
    need("sentence_transformers")
    [texts] = (code for code in RERANKER if "documents = " in code)
    ours, plain = with_and_without(texts, examples(GUIDE, "sentence-transformers")[number])
    np.testing.assert_allclose(ours[result], plain[result], atol=1e-4)
    report = packing_report(ours["model"])
    assert report.computed == report.tokens < report.cells


def test_the_evaluation_harness(tmp_path, monkeypatch):
    need("lm_eval")
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    # An index of the harness's own tasks would take most of the time.
    manager = partial(need("lm_eval.tasks").TaskManager, include_defaults=False)
    monkeypatch.setattr("lm_eval.evaluator.TaskManager", manager)

    ours, plain = with_and_without(*examples(GUIDE, "lm-evaluation-harness"))
    found, expected = (
        [sample["filtered_resps"] for sample in scope["results"]["samples"]["quiz"]]
        for scope in (ours, plain)
    )
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert ours["results"]["results"] == plain["results"]["results"]
    report = packing_report(ours["model"])
    assert 0 < report.computed < report.cells / 2
