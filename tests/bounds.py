"""The bounds check for the copy kernels, whose raw addresses numba's own doesn't see."""

import functools

import numpy as np

from arrowpack.core.columns import prefix_search
from arrowpack.core.columns.copying import gather
from arrowpack.core.columns.copying.kernels import INDEX_BITS, INDEX_MASK
from arrowpack.layouts import marked, padded, ragged


def require_within(sizes, locations, lengths):
    assert len(locations) == len(lengths)
    assert (lengths >= 0).all()
    starts, lengths = locations[lengths > 0], lengths[lengths > 0]
    assert (starts >= 0).all()
    assert ((starts & INDEX_MASK) + lengths <= np.array(sizes, int)[starts >> INDEX_BITS]).all()


def check_gather(gatherer, runs):
    require_within([len(chunk) for chunk in gatherer.chunks], runs.locations, runs.lengths)
    assert runs.lengths.sum() == runs.total


def check_copy(gatherer, locations, lengths, buffers, places):
    require_within([len(chunk) for chunk in gatherer.chunks], locations, lengths)
    if len(places):
        require_within([data.size // gatherer.width for data in buffers], places, lengths)


def check_match(column, rows, other, others, starts, stops):
    for (values, locations), which in ((column, rows), (other, others)):
        require_within(list(map(len, values.chunks)), locations[which] + starts, stops - starts)
    assert column.values.width == other.values.width


def check_arrays(arrays, locations, lengths):
    require_within([len(array) for array in arrays], locations, lengths)


def checked(function, check):
    @functools.wraps(function)
    def call(*args):
        check(*args)
        return function(*args)

    return call


def check_every_run():
    for gatherer in vars(gather).values():
        if isinstance(gatherer, type) and "gather" in vars(gatherer):
            gatherer.gather = checked(gatherer.gather, check_gather)
    gather.FixedWidth.copy = checked(gather.FixedWidth.copy, check_copy)
    prefix_search._Comparable.match = checked(prefix_search._Comparable.match, check_match)
    copy_runs = checked(ragged.copy_runs, check_arrays)
    for module in (marked, padded):
        module.copy_runs = copy_runs
