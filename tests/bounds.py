"""The bounds check for the copy kernels, whose raw addresses numba's own doesn't see."""

import functools

import numpy as np

from arrowpack.columns import gather
from arrowpack.columns.kernels import INDEX_BITS, INDEX_MASK
from arrowpack.layouts import marked, padded, ragged


def require_within(sizes, locations, lengths):
    assert len(locations) == len(lengths)
    assert (lengths >= 0).all()
    starts, lengths = locations[lengths > 0], lengths[lengths > 0]
    assert (starts >= 0).all()
    assert ((starts & INDEX_MASK) + lengths <= np.array(sizes, int)[starts >> INDEX_BITS]).all()


def check_gather(source, runs):
    require_within([len(chunk) for chunk in source.chunks], runs.locations, runs.lengths)
    assert runs.lengths.sum() == runs.total


def check_copy(source, locations, lengths, buffers, places):
    require_within([len(chunk) for chunk in source.chunks], locations, lengths)
    if len(places):
        require_within([data.size // source.width for data in buffers], places, lengths)


def check_arrays(arrays, locations, lengths):
    require_within([len(array) for array in arrays], locations, lengths)


def checked(function, check):
    @functools.wraps(function)
    def call(*args):
        check(*args)
        return function(*args)

    return call


def check_every_run():
    for source in vars(gather).values():
        if isinstance(source, type) and "gather" in vars(source):
            source.gather = checked(source.gather, check_gather)
    gather.FixedWidth.copy = checked(gather.FixedWidth.copy, check_copy)
    copy_runs = checked(ragged.copy_runs, check_arrays)
    for module in (marked, padded):
        module.copy_runs = copy_runs
