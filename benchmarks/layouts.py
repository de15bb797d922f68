"""The other layouts, against torch and against plain Python."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.nn.utils import rnn

import arrowpack as ap
from arrowpack.torch import from_packed_sequence, to_packed_sequence
from benchmarks.measure import best, heading, ms, require, row, target


def compare(
    work: str,
    peer: str,
    must: int,
    theirs: Callable[[], Any],
    ours: Callable[[], Any],
    same: Callable[[Any, Any], bool],
) -> None:
    require(same(theirs(), ours()), work)
    slow, fast = best(theirs, runs=3), best(ours)
    target(work, slow >= must * fast)
    row(work, peer, ms(slow), ms(fast), f"{slow / fast:.1f}×")


def run(scale: float) -> None:
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 129, int(100_000 * scale))
    offsets = np.concatenate([[0], lengths.cumsum()])
    values = rng.integers(2, 50_000, offsets[-1])
    sequences = pa.ListArray.from_arrays(offsets, values)
    tensors = list(torch.from_numpy(values).split(lengths.tolist()))
    heading(
        f"{len(lengths):,} sequences of 1 to 128 int64 tokens",
        *("Work", "Against", "Peer", "arrowpack", "Faster by"),
    )
    compare(
        *("`pad`", "`pad_sequence`", 5),
        lambda: rnn.pad_sequence(tensors, batch_first=True),
        lambda: ap.pad(sequences)[0],
        np.array_equal,
    )
    padded, sizes = torch.from_numpy(ap.pad(sequences)[0]), torch.from_numpy(lengths)
    compare(
        *("`unpad`", "`unpad_sequence`", 5),
        lambda: rnn.unpad_sequence(padded, sizes, batch_first=True),
        lambda: ap.unpad(padded, lengths),
        lambda theirs, ours: np.array_equal(torch.cat(theirs), ours.values),
    )
    compare(
        *("`to_packed_sequence`", "`pack_sequence`", 5),
        lambda: rnn.pack_sequence(tensors, enforce_sorted=False),
        lambda: to_packed_sequence(sequences),
        lambda theirs, ours: from_packed_sequence(theirs).equals(from_packed_sequence(ours)),
    )

    stream = np.concatenate([[0, *steps.tolist(), 1] for steps in tensors[: len(tensors) // 10]])
    as_list = stream.tolist()
    compare(
        *("`pack_marked`, a tenth of them", "First fit in Python", 100),
        lambda: first_fit(as_list, 512),
        lambda: ap.pack_marked(stream, 512, 0, 1, pad_value=0)[0],
        np.array_equal,
    )

    alphabet = "abcdefghijklmnopqrstuvwxyz é"
    text = "".join(np.array(list(alphabet))[values % len(alphabet)])
    texts = [text[start:stop] for start, stop in pairwise(offsets)]
    vocabulary = ap.Vocabulary(alphabet)
    ids = {symbol: number for number, symbol in enumerate(vocabulary.symbols)}
    compare(
        *("`Vocabulary.collate`", "A dict look-up per character", 10),
        lambda: look_up(texts, ids),
        lambda: vocabulary.collate(texts)[0],
        np.array_equal,
    )


def first_fit(stream: list[int], capacity: int) -> np.ndarray:
    sequences: list[list[int]] = []
    for token in stream:
        if token == 0:
            sequences.append([])
        sequences[-1].append(token)
    packs: list[list[int]] = []
    for sequence in sorted(sequences, key=len, reverse=True):
        longest = capacity - len(sequence)
        for pack in packs:
            if len(pack) <= longest:
                pack += sequence
                break
        else:
            packs.append(sequence)
    return np.array([pack + [0] * (capacity - len(pack)) for pack in packs])


def look_up(texts: list[str], ids: dict[str, int]) -> np.ndarray:
    batch = np.zeros((len(texts), max(map(len, texts)) + 2), np.int64)
    for number, text in enumerate(texts):
        batch[number, : len(text) + 2] = [1, *[ids[symbol] for symbol in text], 2]
    return batch
