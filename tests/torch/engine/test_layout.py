"""The layout of a batch and its buckets, against their naive definitions."""

from itertools import combinations, pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import need

torch, _ = need("torch"), need("transformers")

from arrowpack.torch.engine.buckets import Buckets, best_cuts  # noqa: E402
from arrowpack.torch.engine.layout import Layout, separate_places, shared_places  # noqa: E402
from arrowpack.torch.engine.sequences import padded_sequences  # noqa: E402

WIDTH = 14
ROW = st.tuples(st.lists(st.integers(0, 1), max_size=12), st.integers(0, 2), st.integers(0, 1))
BATCHES = st.lists(ROW, min_size=1, max_size=8).filter(lambda rows: any(row[0] for row in rows))
"""Each row is its tokens, the padding before them, and its first position."""


def laid_out(rows, share):
    ids, mask, positions = np.zeros((3, len(rows), WIDTH), np.int64)
    for number, (tokens, start, first) in enumerate(rows):
        at = number, slice(start, start + len(tokens))
        ids[at], mask[at], positions[at] = tokens, 1, first + np.arange(len(tokens))
    sequences = padded_sequences(mask, positions)
    places = shared_places(ids, sequences) if share else separate_places(ids.size, sequences)
    layout = Layout(ids.shape, sequences, places)
    return layout, *map(torch.tensor, (ids, mask, positions))


@given(BATCHES, st.booleans())
def test_each_distinct_prefix_has_one_place(rows, share):
    layout, ids, mask, positions = laid_out(rows, share)
    prefixes = {(row[2], *row[0][: end + 1]) for row in rows for end in range(len(row[0]))}
    assert layout.size == (len(prefixes) if share else mask.sum())
    assert torch.equal(layout.unpack(layout.pack(ids)[0]) * mask, ids)
    assert torch.equal(layout.unpack(torch.tensor(layout.arrays["positions"])) * mask, positions)


@given(BATCHES, st.booleans(), st.sampled_from([0, 1, 1e9]))
def test_buckets_hold_each_path_and_give_each_token_back(rows, attends, cost):
    layout, ids, *_ = laid_out(rows, share=True)
    buckets = Buckets(layout, torch.device("cpu"), cost, attends)
    places = torch.arange(layout.size)
    assert torch.equal(buckets.join(buckets.queries(places)), places)
    found = [
        tuple(path[: keys[-1] + 1].tolist())
        for bucket, paths in zip(buckets.buckets, buckets.paths(layout.pack(ids)[0]), strict=True)
        for keys, path in zip(bucket.keys, paths, strict=True)
    ]
    assert len(found) == len(layout.lengths)
    assert {*found} <= {tuple(row[0]) for row in rows}


@given(
    st.lists(st.tuples(st.integers(0, 7), st.integers(1, 9)), min_size=1, max_size=7),
    st.integers(0, 300),
)
def test_no_other_cuts_cost_less(sequences, call):
    powers, depths = np.array(sorted(sequences)).T
    lengths = 2**powers

    def cost(stops):
        parts = [slice(*edges) for edges in pairwise([0, *stops])]
        return sum(call + len(lengths[at]) * lengths[at].max() * depths[at].max() for at in parts)

    steps = np.flatnonzero(np.diff(lengths)) + 1
    choices = [chosen for count in range(len(steps) + 1) for chosen in combinations(steps, count)]
    assert cost(best_cuts(lengths, depths, call)) == min(
        cost([*own, len(lengths)]) for own in choices
    )
