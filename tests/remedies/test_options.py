"""Errors and warnings about options, and about rows that don't fit."""

from concurrent.futures import ThreadPoolExecutor

import datasets
import pyarrow as pa
import pytest

import arrowpack as ap
from tests.helpers import CORPUS, table_of
from tests.remedies.advice import A, advised, all_advised, message_of, pieces, write

LONG = {"input_ids": [[1, 2, 3, 4, 5, 6], [7]]}
GROUPS = {"input_ids": [[1, 2, 3], [4, 5, 6], [7]], "chat": [0, 0, 1]}
TORN = {"input_ids": [[1, 2], [], [7]], "chat": [0, 0, 1]}
STREAMS = {"input_ids": [[1, 2], [7]], "labels": [[1, 2, 3], [4]], "images": [3, 1]}
MASKED = {**LONG, "completion_mask": [[0, 0, 0, 0, 1, 1], [1]]}
ERROR = {"overflow": "error"}
BY_CHAT = {"group_by": "chat"}
LABELS = {"budgets": {"labels": 2}}
SPLIT = [[1, 2, 3, 4], [5, 6], [7]]
DROP = "overflow='drop'"
PAIRS = {
    "input_ids": [[1, 2, 3], [1, 2, 4], [5], [6]],
    "pair": [0, 0, 1, 1],
    "chosen": [True, False] * 2,
}


def pack(rows, seq_length=4, **options):
    return pieces(ap.pack(pa.table(rows), seq_length, **options))


def pack_file(rows, seq_length=4, **options):
    ap.pack_files(write("in.parquet", rows), "out", seq_length, **options)
    return pieces("out")


# The rows, the options, the advice, a value for it, and the sequences that are then packed.
UNFIT = [
    (LONG, {}, "overflow='split'", None, SPLIT),
    (LONG, {}, "overflow='truncate'", None, [[1, 2, 3, 4], [7]]),
    (LONG, ERROR, "overflow='split'", None, SPLIT),
    (LONG, ERROR, "overflow='truncate'", None, [[1, 2, 3, 4], [7]]),
    (LONG, ERROR, "overflow='truncate_left'", None, [[3, 4, 5, 6], [7]]),
    (LONG, ERROR, DROP, None, [[7]]),
    (LONG, ERROR, "seq_length", 6, LONG["input_ids"]),
    (GROUPS, BY_CHAT, DROP, None, [[7]]),
    (GROUPS, BY_CHAT, "overflow='truncate'", None, [[1, 2], [4, 5], [7]]),
    (GROUPS, BY_CHAT | ERROR, "overflow='truncate_left'", None, [[2, 3], [5, 6], [7]]),
    (GROUPS, BY_CHAT | {"max_sequences": 1}, DROP, None, [[7]]),
    (TORN, BY_CHAT, DROP, None, [[7]]),
    (STREAMS, LABELS, DROP, None, [[7]]),
    (STREAMS, LABELS, "overflow='truncate'", None, [[1, 2], [7]]),
    (STREAMS, {"budgets": {"labels": 4, "images": 2}}, DROP, None, [[7]]),
]


@pytest.mark.parametrize("call", [pack, pack_file])
@pytest.mark.parametrize(("rows", "options", "advice", "chosen", "packed"), UNFIT)
def test_each_choice_for_a_row_that_does_not_fit(call, rows, options, advice, chosen, packed):
    message = message_of(advice, call, rows, **options)
    assert call(rows, **options | advised(message, advice, chosen)) == packed


@pytest.mark.parametrize(
    ("rows", "options", "raised"),
    [
        (GROUPS, BY_CHAT | ERROR, {"seq_length": 6}),
        (STREAMS, LABELS | ERROR, {"budgets": {"labels": 3}}),
    ],
)
def test_a_higher_limit_keeps_every_token(rows, options, raised):
    message_of("aise that limit", pack, rows, **options)
    assert pack(rows, **options | raised) == rows["input_ids"]


@pytest.mark.parametrize("call", [pack, pack_file])
@pytest.mark.parametrize(
    ("rows", "options", "says", "packed"),
    [
        (MASKED, {"overflow": "split"}, "no trained token", [[7]]),
        (MASKED, {"strategy": "bfd_split"}, "no trained token", [[7]]),
        (MASKED, {"strategy": "wrapped"}, "no trained token", [[7]]),
        (PAIRS, {"group_by": "pair", "overflow": "truncate"}, "teaches nothing", [[5], [6]]),
    ],
)
def test_rows_that_cutting_spoils_are_left_out(call, rows, options, says, packed):
    """A job warns when its output is finished, so its advice must replace that too."""
    message = message_of(says, call, rows, **options)
    assert call(rows, **options | all_advised(message)) == packed


def test_one_plan_gives_the_packs_that_the_warning_promises():
    write("in.parquet", table_of([6] * 300 + [2] * 300))
    message = message_of("for all rows", ap.pack_files, "in.parquet", "out", 8, window=64)
    report = ap.pack_files("in.parquet", "out", 8, **all_advised(message))
    assert f"the {report.packs} of one plan" in str(message)


def test_a_larger_share_fills_an_empty_validation_set():
    job = write("in.parquet", CORPUS), "out", 64
    message = message_of("Choose another share", ap.pack_files, *job, holdout=1e-9)
    ap.pack_files(*job, **all_advised(message) | {"holdout": 0.1})
    assert 30 < len(pieces("out/validation")) == 600 - len(pieces("out/train")) < 90


def pack_stream(rows, **options):
    return pieces(pa.Table.from_batches(ap.pack_stream(pa.table(rows), 4, **options)))


def pack_iterable(rows, **options):
    dataset = datasets.Dataset.from_dict(rows).to_iterable_dataset()
    return pieces(pa.Table.from_pylist(list(ap.pack_dataset(dataset, 4, **options))))


@pytest.mark.parametrize(
    ("call", "options"),
    [
        (pack, {"multiple_of": 2}),
        (pack_file, {"strategy": "balanced"}),
        (pack_stream, {"strategy": "balanced"}),
        (pack_iterable, {"multiple_of": 2}),
    ],
)
def test_an_option_gets_the_other_that_it_needs(call, options):
    message = message_of(" needs ", call, {"input_ids": A}, **options)
    assert call({"input_ids": A}, **options | all_advised(message)) == A


def test_wrapped_with_a_limit_becomes_sequential():
    message = message_of("Use ", pack, LONG, strategy="wrapped", max_sequences=1)
    assert pack(LONG, **all_advised(message)) == SPLIT


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "wrapped", "overflow": "drop"},
        {"strategy": "bfd_split", "overflow": "truncate"},
        {"strategy": "wrapped", "group_by": "chat"},
        {"overflow": "split", "group_by": "chat"},
        {"overflow": "split", "budgets": {"chat": 1}},
        {"strategy": "balanced", "budgets": {"chat": 1}},
        {"strategy": "wrapped", "seed": 1, "row_index": "row"},
    ],
)
def test_each_option_of_a_conflict_can_be_left_out(options):
    rows = {"input_ids": [[1, 2], [3, 4]], "chat": [0, 1]}
    message_of("Leave one", pack, rows, **options)
    for name in options:
        others = {other: options[other] for other in options if other != name}
        assert pack(rows, **others) == rows["input_ids"]


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"strategy": "wrpped"}, lambda word: {"strategy": word}),
        ({"overflow": "splt"}, lambda word: {"overflow": word}),
        ({"overflw": "split"}, lambda word: {word: "split"}),
        ({"column": "inputids"}, lambda word: {"column": word, "overflow": "split"}),
    ],
)
def test_a_misspelled_name_is_corrected(options, remedy):
    meant = str(message_of("Did you mean", pack, LONG, **options)).split("'")[-2]
    assert pack(LONG, **remedy(meant)) == SPLIT


def test_balanced_gets_a_lower_multiple():
    message_of("choose a lower number", pack, {"input_ids": A}, strategy="balanced", multiple_of=3)
    assert pack({"input_ids": A}, strategy="balanced", multiple_of=2) == A


def plan(lengths=(3, 1), **options):
    """The number of packs."""
    return len(ap.plan(lengths, 4, **options))


@pytest.mark.parametrize(
    ("wrong", "says", "right"),
    [
        ({"strategy": "wrapped"}, "or strategy='sequential'", {"strategy": "sequential"}),
        ({"costs": [1, 1]}, "needs strategy='balanced'", {"costs": [1, 1], "strategy": "balanced"}),
        ({"lengths": [5, 0]}, "cut the lengths first", {"lengths": [3, 1]}),
    ],
)
def test_the_advice_of_plan(wrong, says, right):
    message_of(says, plan, **wrong)
    assert plan(**right) == 1


def test_a_job_with_one_file_as_its_destination_gets_a_folder():
    job = write("in.parquet", CORPUS), "out.parquet", 64
    message_of("Name a folder", ap.pack_files, *job, holdout=0.1)
    ap.pack_files("in.parquet", "out", 64, holdout=0.1)
    assert len(pieces("out/train") + pieces("out/validation")) == len(CORPUS)
    with ThreadPoolExecutor(1) as executor:
        message_of("a folder as its destination", ap.pack_files, *job, executor=executor)
        ap.pack_files("in.parquet", "parts", 64, executor=executor)
    assert len(pieces("parts")) == len(CORPUS)


@pytest.mark.parametrize(
    ("remedy", "packed"),
    [
        (lambda message: advised(message, "overflow='truncate'"), [[1, 2, 3, 4], [7]]),
        (
            lambda message: advised(message, "overwrite") | advised(message, "overflow", "split"),
            SPLIT,
        ),
    ],
)
def test_what_an_earlier_run_truncated_is_accepted_or_replaced(remedy, packed):
    job = write("in.parquet", LONG), "out", 4
    ap.pack_files(*job, overflow="truncate")
    ap.pack_files(*job, **remedy(message_of("An earlier run truncated", ap.pack_files, *job)))
    assert pieces("out") == packed
