import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import arrowpack as ap
from tests.helpers import CORPUS

CALLS = [(size, name) for size in (40, 64, 99) for name in ("bfd", "ffd", "tight", "wrapped")]


def packed(call):
    size, strategy = call
    return ap.pack(CORPUS.select(["input_ids", "id" if size % 2 else "labels"]), size, strategy)


def test_calls_from_several_threads_at_once(small_blocks):
    expected = list(map(packed, CALLS))
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(packed, CALLS * 3, timeout=120)) == expected * 3


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_calls_after_a_fork_of_a_process_whose_threads_have_run(small_blocks, threads):
    threads(2)
    expected = list(map(packed, CALLS))
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        assert list(pool.map(packed, CALLS, timeout=120)) == expected
