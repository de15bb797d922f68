"""The layout of a batch and its attention, against their naive definitions."""

from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import need

torch, _ = need("torch"), need("transformers")
from arrowpack.torch.model.attention import Layer, by_sequence  # noqa: E402
from arrowpack.torch.model.layout import Layout  # noqa: E402
from arrowpack.torch.model.sequences import padded_sequences  # noqa: E402

WIDTH = 14
ROW = st.tuples(st.lists(st.integers(0, 1), max_size=12), st.integers(0, 2), st.integers(0, 1))
BATCHES = st.lists(ROW, min_size=1, max_size=8).filter(lambda rows: any(row[0] for row in rows))
"""Each row is its tokens, the padding before them, and its first position."""


def laid_out(rows, share):
    ids, mask, positions = np.zeros((3, len(rows), WIDTH), np.int64)
    for number, (tokens, start, first) in enumerate(rows):
        at = number, slice(start, start + len(tokens))
        ids[at], mask[at], positions[at] = tokens, 1, first + np.arange(len(tokens))
    layout = Layout(ids, padded_sequences(mask, positions), share, torch.device("cpu"))
    return layout, *map(torch.tensor, (ids, mask, positions))


@given(BATCHES, st.booleans())
def test_each_distinct_prefix_has_one_place(rows, share):
    layout, ids, mask, positions = laid_out(rows, share)
    prefixes = {(row[2], *row[0][: end + 1]) for row in rows for end in range(len(row[0]))}
    assert layout.size == (len(prefixes) if share else mask.sum())
    assert torch.equal(layout.unpack(layout.pack(ids)[0]), ids)
    assert torch.equal(layout.unpack(layout.positions[0]), positions)


@given(BATCHES, st.booleans(), st.none() | st.integers(0, 12))
def test_attention_is_that_of_each_row_alone(rows, causal, reach):
    layout, _, mask, _ = laid_out(rows, causal)
    generator = torch.Generator().manual_seed(0)
    packed = [torch.randn(layout.size, heads, 4, generator=generator) for heads in (4, 2, 2)]
    layer = Layer(SimpleNamespace(num_key_value_groups=2), "sdpa", causal, reach, {})
    found = layout.unpack(by_sequence(layer, layout, *packed))
    for number, is_real in enumerate(mask == 1):
        q, k, v = (layout.unpack(one)[number, is_real].transpose(0, 1) for one in packed)
        distances = torch.arange(q.shape[1])[:, None] - torch.arange(q.shape[1])
        seen = (distances.abs() <= (WIDTH if reach is None else reach)) & (
            (distances >= 0) | (not causal)
        )
        scores = (q @ k.repeat_interleave(2, 0).mT / 2).where(seen, -torch.inf)
        expected = scores.softmax(-1) @ v.repeat_interleave(2, 0)
        torch.testing.assert_close(found[number, is_real], expected.transpose(0, 1))
