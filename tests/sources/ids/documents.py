"""Documents of ids, and a check that a source gives them back."""

import numpy as np

import arrowpack as ap
from arrowpack.jobs.runner import Runner
from arrowpack.jobs.verify.check import verify
from tests.helpers import SMALL, read_packs

MARKER = 7


def documents(count=200, seed=0):
    """Each ends with `MARKER`. Two are longer than a unit of `SMALL`, and one than a shard."""
    random = np.random.default_rng(seed)
    sizes = random.integers(0, 40, count)
    sizes[count // 3] = 700
    sizes[count // 2] = 5000
    return [[*random.integers(10, 60_000, size).tolist(), MARKER] for size in sizes]


DOCUMENTS = documents()


def rows_of(source, out, **options):
    """The rows that a job finds in the source, in order. The job is verified."""
    options = {**SMALL, "overflow": "split", "row_index": "row", "overwrite": True, **options}
    ap.pack_files(source, out, 64, **options)
    assert verify([source], out, Runner()).problems == []
    return ap.unpack(read_packs(out), row_index="row").to_pydict()
