"""Writes a small tokenised corpus into `tokens/`, for the guides.

    tokens/web/00.bin, 00.idx, 01.bin, 01.idx    Megatron's format, with an index of the documents
    tokens/code/train.bin                        nanoGPT's format: only the ids, as uint16

The ids are random numbers below 1,000. The id 0 ends each document.
"""

import struct
from pathlib import Path

import numpy as np

VOCABULARY_SIZE = 1000
EOS = 0
MEGATRON_UINT16 = 8


def random_documents(count, seed):
    """The ids of all documents, one after the other, and the length of each document."""
    random = np.random.default_rng(seed)
    lengths = 2 + random.lognormal(mean=6, sigma=1.1, size=count).astype(np.int64)
    ids = random.integers(1, VOCABULARY_SIZE, lengths.sum(), dtype=np.uint16)
    ids[lengths.cumsum() - 1] = EOS
    return ids, lengths


def write_ids(path, ids):
    path.parent.mkdir(parents=True, exist_ok=True)
    ids.tofile(path)
    print(f"{path}: {len(ids):,} tokens")


def write_megatron_index(path, lengths):
    count = len(lengths)
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, MEGATRON_UINT16, count, count + 1)
    byte_offsets = 2 * (lengths.cumsum() - lengths)
    document_starts = np.arange(count + 1)
    with path.open("wb") as file:
        file.write(header)
        file.write(lengths.astype("<i4").tobytes())
        file.write(byte_offsets.astype("<i8").tobytes())
        file.write(document_starts.astype("<i8").tobytes())


for number in range(2):
    ids, lengths = random_documents(1000, seed=number)
    write_ids(Path(f"tokens/web/{number:02}.bin"), ids)
    write_megatron_index(Path(f"tokens/web/{number:02}.idx"), lengths)

ids, _ = random_documents(500, seed=2)
write_ids(Path("tokens/code/train.bin"), ids)
