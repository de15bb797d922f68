"""Writes the documents in `documents.json` of a folder, with another library's own code.

Each library needs its own packages on the path, so this runs as a process of its own.
"""

import json
import sys
from pathlib import Path

import numpy as np

READERS = Path(__file__).resolve().parents[3] / ".venv" / "readers"


def megatron(folder, documents):
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    def write(name, add, **options):
        builder = IndexedDatasetBuilder(f"{folder}/{name}.bin", **options)
        for ids in documents:
            add(builder, ids)
        builder.finalize(f"{folder}/{name}.idx")

    def whole(builder, ids):
        builder.add_document(ids, [len(ids)], [0])

    def in_sentences(builder, ids):
        builder.add_document(ids, [len(part) for part in np.array_split(ids, len(ids) // 5 + 1)])

    def never_ended(builder, ids):
        builder.add_item(torch.tensor(ids))

    write("whole", whole, dtype=np.uint16)
    write("sentences", in_sentences, dtype=np.int32)
    write("items", never_ended, dtype=np.int64)
    write("multimodal", whole, multimodal=True)


def datatrove(folder, documents):
    from datatrove.pipeline.tokens.merger import DocumentTokenizerMerger
    from datatrove.pipeline.tokens.tokenizer import TokenizedFile

    def write(name, **options):
        file = TokenizedFile(f"{folder}/{name}", "0.ds", save_final_metadata=True, **options)
        for ids in documents:
            file.write(ids, np.array(ids) % 2)
        file.close()

    write("narrow", tokenizer_name_or_path="gpt2")
    write("wide", token_size=4)
    write("loss", save_loss_metadata=True)
    write("flat", save_index=False)
    merger = DocumentTokenizerMerger(
        f"{folder}/narrow", f"{folder}/merged", "web", max_tokens_per_file=2000, shuffle=False
    )
    merger.run()


if __name__ == "__main__":
    name, folder = sys.argv[1:]
    sys.path[0] = str(READERS / name)
    globals()[name](folder, json.loads(Path(folder, "documents.json").read_text()))
