"""Scoring real text with real models, as the guide does: CPU time, one thread, float32."""

import contextlib
import copy
import io
import json
import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import lm_eval
import numpy as np
import torch
import transformers
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from sentence_transformers import CrossEncoder, SentenceTransformer

from arrowpack.torch import enable_packing, packing_report
from benchmarks.measure import heading, require, row, target
from benchmarks.text import SMOL
from benchmarks.tight import DATA

Problem = dict[str, str]
Score = Callable[[Any], Any]
"""It scores one input with the model that it is given."""


def run(scale: float) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    lines = (DATA / "text/gsm8k_1000.jsonl").read_text(encoding="utf-8").splitlines()
    problems = list(map(json.loads, lines))
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    with torch.no_grad():
        judge(tokenizer, problems)
        recipes(tokenizer, problems)
    torch.set_num_threads(threads)


def judge(tokenizer: Any, problems: list[Problem]) -> None:
    """Eight solved problems, and then one of 16 questions. The share doesn't depend on depth."""
    prompt = "".join(f"Question: {one['question']}\n{one['answer']}\n" for one in problems[:8])
    rows = [f"{prompt}Question: {one['question']}\nIs it harder?" for one in problems[8:24]]
    batch = tokenizer(rows, padding=True, return_tensors="pt")
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(
        SMOL, num_hidden_layers=1, pad_token_id=tokenizer.pad_token_id
    )
    model = transformers.AutoModelForSequenceClassification.from_config(config, dtype="float32")
    expected = model.eval()(**batch).logits
    found = enable_packing(model)(**batch).logits
    require(torch.allclose(found, expected, atol=1e-3), "the judge's scores")

    report = packing_report(model)
    distinct = count_distinct(tokenizer(rows).input_ids)
    share = report.computed / report.cells
    target("scoring: a left-padded judge", share <= 0.25, report.computed == distinct)
    columns = "Cells", "Real tokens", "Distinct tokens", "Computed", "Share of the cells"
    heading("A judge: 16 left-padded rows with one long prompt, default arguments", *columns)
    counts = report.cells, report.tokens, distinct, report.computed
    row(*(f"{count:,}" for count in counts), f"{share:.0%}")


def count_distinct(rows: list[list[int]]) -> int:
    """The nodes of the rows' trie."""
    nodes: dict[tuple[int, int], int] = {}
    for ids in rows:
        node = -1
        for token in ids:
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)


def recipes(tokenizer: Any, problems: list[Problem]) -> None:
    columns = "Work", "Unchanged", "With `enable_packing`", "Faster by", "Cells computed"
    heading("Scoring GSM8K", *columns, "Largest gap of a score")
    query = problems[0]["question"]
    answers = [one["answer"] for one in problems]
    causal = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    with tempfile.TemporaryDirectory() as folder:
        score = harness(tokenizer, problems[:8], Path(folder))
        compare("lm-evaluation-harness, SmolLM2-135M: 8 questions with 4 choices", causal, score)
    score = reranker(tokenizer, query, answers[:8])
    compare("A causal reranker, SmolLM2-135M: 8 documents", causal, score)
    compare(
        "`CrossEncoder`, MiniLM-L6: 96 documents",
        CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu"),
        lambda model: model.predict([(query, answer) for answer in answers[:96]]),
    )
    compare(
        "`SentenceTransformer`, MiniLM-L6: 128 documents",
        SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu"),
        lambda model: model.encode(answers[:128]),
    )


def compare(name: str, plain: Any, score: Score) -> None:
    """Ours runs first, so it pays for all that a first run loads. Its proof is not timed."""
    packing = enable_packing(copy.deepcopy(plain))
    seconds, scores = [], []
    for model in (packing, plain):
        started = time.process_time()
        scores.append(np.asarray(score(model)))
        seconds.append(time.process_time() - started)
    gap = np.abs(scores[0] - scores[1]).max()
    require(gap < 1e-3, f"the scores of {name}")
    report = packing_report(packing)
    ours, unchanged = seconds
    times = f"{unchanged:.1f} s", f"{ours:.1f} s", f"{unchanged / ours:.2f}×"
    row(name, *times, f"{report.computed / report.cells:.0%}", f"{gap:.0e}")


def reranker(tokenizer: Any, query: str, documents: list[str]) -> Score:
    prompt = f"Does the document answer the query? Say yes or no.\nQuery: {query}\nDocument: "
    rows = [f"{prompt}{document}\nAnswer:" for document in documents]
    [no], [yes] = tokenizer([" no", " yes"]).input_ids

    def score(model: Any) -> torch.Tensor:
        batch = tokenizer(rows, padding=True, return_tensors="pt")
        logits = model(**batch, logits_to_keep=1).logits[:, -1]
        return logits[:, yes] - logits[:, no]

    return score


def harness(tokenizer: Any, problems: list[Problem], folder: Path) -> Score:
    """Each question's choices are its own result and those of the next three."""
    results = [one["answer"].rpartition("#### ")[2] for one in problems] * 2
    rows = [one | {"choices": results[at : at + 4]} for at, one in enumerate(problems)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    files = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder)}
    task = {
        "task": "results",
        "dataset_path": "json",
        "dataset_kwargs": files,
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    manager = TaskManager(include_defaults=False)

    def score(model: Any) -> list[list[float]]:
        wrapped = HFLM(model, tokenizer=tokenizer, batch_size=16)
        without_bars = contextlib.redirect_stderr(io.StringIO())
        with mock.patch("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False), without_bars:
            found = lm_eval.simple_evaluate(wrapped, tasks=[dict(task)], task_manager=manager)
        samples = found["samples"]["results"]
        return [[value for value, _ in sample["filtered_resps"]] for sample in samples]

    return score
