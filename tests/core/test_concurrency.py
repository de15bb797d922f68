import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import arrowpack as ap
from tests.helpers import CORPUS, python

CALLS = [(size, name) for size in (40, 64, 99) for name in ("bfd", "ffd", "tight", "wrapped")]

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def packed(call):
    size, strategy = call
    return ap.pack(CORPUS.select(["input_ids", "id" if size % 2 else "labels"]), size, strategy)


@pytest.mark.slow
def test_calls_from_several_threads_at_once(small_blocks):
    expected = list(map(packed, CALLS))
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(packed, CALLS * 3, timeout=120)) == expected * 3


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_calls_after_a_fork_of_a_process_whose_threads_have_run(small_blocks, threads):
    threads(2)
    expected = list(map(packed, CALLS))
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        assert list(pool.map(packed, CALLS, timeout=120)) == expected


FORK_WHILE_COMPILING = """
import os, signal, threading, time
from numba.core.compiler_lock import global_compiler_lock
import arrowpack as ap

def compile_for_long():
    with global_compiler_lock:
        started.set()
        time.sleep(0.2)

started = threading.Event()
threading.Thread(target=compile_for_long).start()
started.wait()
if not os.fork():
    signal.alarm(60)
    os._exit(len(ap.plan([3, 3, 1], 4)))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


FORK_WHILE_IMPORTING = """
import os, signal, sys, threading, time
import arrowpack as ap

threading.Thread(target=lambda: ap.plan).start()
while "numpy" not in sys.modules:
    time.sleep(0.001)
if not os.fork():
    signal.alarm(60)
    os._exit(len(ap.plan([3, 3, 1], 4)))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@needs_fork
@pytest.mark.parametrize(
    "code", [FORK_WHILE_COMPILING, FORK_WHILE_IMPORTING], ids=["jit", "import"]
)
def test_a_fork_while_another_thread_loads_code(code):
    result = python("-c", code)
    assert result.stdout == "2\n", result.stderr
