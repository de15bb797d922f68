"""The cases. Each is a name, our call, the name of its baseline, and the baseline."""

import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import datasets
import lightbinpack
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as pj
import pyarrow.parquet as pq
import torch
import trl
from torch.nn.utils import rnn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

import arrowpack as ap
import arrowpack.torch as apt
from benchmarks.calls.data import SEQ_LENGTH, Data
from benchmarks.layouts import look_up

Cases = Iterator[tuple[str, Callable[[], Any], str, Callable[[], Any]]]
BATCH = 8


def tables(data: Data) -> Cases:
    table, lengths = data.table, data.lengths
    plan = ap.plan(lengths, SEQ_LENGTH)
    copy = "Arrow's `take` of all rows", lambda: table.take(plan.order)
    yield "`pack`", lambda: ap.pack(table, SEQ_LENGTH), *copy
    yield "`pack_stream`", lambda: list(ap.pack_stream(table.to_batches(500), SEQ_LENGTH)), *copy
    yield "`unpack`", lambda: ap.unpack(data.packs), *copy

    columns = table[: len(data.texts)].to_pydict()
    there_and_back = "The lists to Arrow and back", lambda: pa.table(columns).to_pydict()
    yield "`pack` on lists", lambda: ap.pack(columns, SEQ_LENGTH), *there_and_back
    one_row = "`pack` on one row", lambda: ap.pack(table[:1], SEQ_LENGTH)
    yield "`packed_schema`", lambda: ap.packed_schema(table.schema, SEQ_LENGTH), *one_row

    as_list = lengths.tolist()
    obfd = "LightBinPack's `obfd`", lambda: lightbinpack.obfd(as_list, SEQ_LENGTH)
    yield "`plan`", lambda: ap.plan(lengths, SEQ_LENGTH), *obfd
    yield "`Plan.lower_bound`", lambda: ap.plan(lengths, SEQ_LENGTH).lower_bound, *obfd

    reports: list[ap.Report] = []
    for batch in table.to_batches(100):
        ap.pack(batch, SEQ_LENGTH, on_report=reports.append)
    counts = [Counter({k: v for k, v in asdict(r).items() if type(v) is int}) for r in reports]
    counters = "A sum of `Counter`s", lambda: sum(counts[1:], counts[0])
    yield "`Report`, summed", lambda: sum(reports[1:], reports[0]), *counters


def hugging_face(data: Data) -> Cases:
    rows = datasets.Dataset(data.table.select(["input_ids", "completion_mask"]), fingerprint="a")
    peer = "`trl.pack_dataset`", lambda: trl.pack_dataset(rows, SEQ_LENGTH)
    yield "`pack_dataset`", lambda: ap.pack_dataset(rows, SEQ_LENGTH), *peer
    stream = rows.select(range(len(data.texts))).to_iterable_dataset()
    peer = "`trl.pack_dataset`", lambda: list(trl.pack_dataset(stream, SEQ_LENGTH))
    yield "`pack_dataset`, streaming", lambda: list(ap.pack_dataset(stream, SEQ_LENGTH)), *peer


def text(data: Data) -> Cases:
    tokenizer, texts = data.tokenizer, pa.table({"text": data.texts})
    peer = "The tokenizer's own call", lambda: tokenizer(data.texts, return_attention_mask=False)
    yield "`tokenize`", lambda: ap.tokenize(texts, tokenizer), *peer

    pairs = zip(data.texts[::2], data.texts[1::2], strict=False)
    chats = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in pairs
    ]
    messages = pa.table({"messages": chats})
    peer = "`apply_chat_template`, without masks", lambda: tokenizer.apply_chat_template(chats)
    yield "`tokenize` on chats", lambda: ap.tokenize(messages, tokenizer), *peer

    def by_hand() -> None:
        found = tokenizer(pj.read_json(data.text_lines)["text"].to_pylist())
        pq.write_table(pa.table({"input_ids": found["input_ids"]}), data.new())

    yield (
        *(
            "`prepare`",
            lambda: ap.prepare(data.text_lines, data.new(), SEQ_LENGTH, tokenizer=tokenizer),
        ),
        *("pyarrow reads, the tokenizer, pyarrow writes", by_hand),
    )


def files(data: Data) -> Cases:
    def rewrite(table: pa.Table) -> None:
        pq.write_table(table, data.new(), compression="zstd")

    peer = "pyarrow reads and writes", lambda: rewrite(pq.read_table(data.parquet))
    yield "`pack_files`", lambda: ap.pack_files(data.parquet, data.new(), SEQ_LENGTH), *peer
    peer = "pyarrow reads and writes", lambda: rewrite(pj.read_json(data.lines))
    yield "`pack_files` on JSON", lambda: ap.pack_files(data.lines, data.new(), SEQ_LENGTH), *peer

    def dump() -> None:
        pc.list_flatten(pq.read_table(data.packed_ids)["input_ids"]).to_numpy().tofile(data.new())

    ids, peer = data.packed_ids, ("pyarrow reads, NumPy writes the ids", dump)
    yield "`export` for Megatron", lambda: ap.export(ids, data.new(), "megatron", eod=0), *peer
    yield "`export` for MDS", lambda: ap.export(ids, data.new(), "mds"), *peer
    peer = "pyarrow reads and writes", lambda: rewrite(pq.read_table(ids))
    yield "`export` for Bridge", lambda: ap.export(ids, data.new(), "bridge"), *peer


def loading(data: Data) -> Cases:
    def as_arrays() -> list[dict[str, Any]]:
        table = pq.read_table(data.packed)
        rows = zip(*(column.to_numpy() for column in table.columns), strict=True)
        return [dict(zip(table.column_names, row, strict=True)) for row in rows]

    peer = "pyarrow reads; a dict of arrays for each pack", as_arrays
    yield "`PackedDataset`, an epoch", lambda: list(ap.PackedDataset(data.packed)), *peer
    stages = [(len(data.packs), {"a": 1})]
    yield "`Mix`, an epoch", lambda: list(ap.Mix({"a": data.packed}, stages)), *peer

    stored = datasets.Dataset(data.packs, fingerprint="a")
    loader = DataLoader(stored.with_format("numpy"), BATCH, shuffle=True, collate_fn=list)
    yield (
        *("`PackedLoader`", lambda: list(apt.PackedLoader(ap.PackedDataset(data.packed), BATCH))),
        *("`DataLoader` on a `Dataset` in memory", lambda: list(loader)),
    )

    column, how = stored["seq_lengths"], {"num_replicas": 2, "rank": 0}
    plain = BatchSampler(DistributedSampler(stored, **how), BATCH, False)
    yield (
        *("`BalancedSampler`", lambda: list(apt.BalancedSampler(column, batch_size=BATCH, **how))),
        *("`DistributedSampler`, which reads no lengths", lambda: list(plain)),
    )


def batches(data: Data) -> Cases:
    rows = data.packs[: BATCH if len(data.table) < 1000 else 32 * BATCH].to_pylist()
    for row in rows:
        row["labels"] = np.where(row.pop("completion_mask"), row["input_ids"], -100).tolist()
    theirs = DataCollatorForLanguageModeling(pad_token_id=0, padding_free=True)
    ours = apt.Collator(flash_attention=True, sequence_ids=True)
    yield "`Collator`", lambda: ours(rows), "TRL's, without padding", lambda: theirs(rows)

    batch = ours(rows)
    batch["labels"] = batch["labels"].clamp(max=63)
    logits = torch.rand(*batch["labels"].shape, 64)
    sizes = batch["cu_seq_lens_q"].diff().tolist()
    loss = torch.nn.CrossEntropyLoss(reduction="none")
    peer = "`cross_entropy`", lambda: loss(logits[0, :-1], batch["labels"][0, 1:])
    yield "`sequence_logprobs`", lambda: apt.sequence_logprobs(logits, batch), *peer
    peer = "`torch.split`", lambda: logits[0].split(sizes)
    yield "`split_sequences`", lambda: apt.split_sequences(logits, batch), *peer


def layouts(data: Data) -> Cases:
    ids, lengths = data.ids, data.lengths
    tensors = list(torch.tensor(data.flat).split(lengths.tolist()))
    yield "`pad`", lambda: ap.pad(ids), "`pad_sequence`", lambda: rnn.pad_sequence(tensors, True)
    few = tensors[: len(data.texts)]
    peer = "`pad_sequence`", lambda: rnn.pad_sequence(few, True)
    yield "`pad` on tensors", lambda: ap.pad(few), *peer
    padded, _ = ap.pad(ids)
    mask = np.arange(padded.shape[1]) < lengths[:, None]
    yield "`unpad`", lambda: ap.unpad(padded, lengths), "NumPy's mask", lambda: padded[mask]
    yield "`efficiency`", lambda: ap.efficiency(mask), "NumPy's `mean`", mask.mean
    as_integers = mask.astype(np.int64)
    peer = "NumPy's `mean`", as_integers.mean
    yield "`efficiency` of integers", lambda: ap.efficiency(as_integers), *peer
    peer = "`argsort` and `take`", lambda: ids.take(np.argsort(-lengths, kind="stable"))
    yield "`sort_by_length`", lambda: ap.sort_by_length(ids), *peer

    stream = np.insert(data.flat + 1, lengths.cumsum(), 0)
    peer = "`np.split`", lambda: np.split(stream, np.flatnonzero(stream == 0) + 1)
    yield "`split_marked`", lambda: ap.split_marked(stream, None, 0), *peer
    yield "`pack_marked`", lambda: ap.pack_marked(stream, SEQ_LENGTH + 1, None, 0), *peer

    packed = apt.to_packed_sequence(ids[: len(few)])
    peer = "`pack_sequence`", lambda: rnn.pack_sequence(few, enforce_sorted=False)
    yield "`to_packed_sequence`", lambda: apt.to_packed_sequence(few), *peer
    peer = "`pad_packed_sequence`", lambda: rnn.pad_packed_sequence(packed)
    yield "`from_packed_sequence`", lambda: apt.from_packed_sequence(packed), *peer
    sizes = packed.batch_sizes.numpy()
    peer = "A sum of comparisons", lambda: (sizes[:, None] > np.arange(sizes[0])).sum(axis=0)
    yield "`lengths_from_batch_sizes`", lambda: ap.lengths_from_batch_sizes(sizes), *peer

    vocabulary = ap.Vocabulary(set("".join(data.texts)))
    symbols = vocabulary.symbols
    numbers = {symbol: number for number, symbol in enumerate(symbols)}
    peer = "A look-up for each character", lambda: look_up(data.texts, numbers)
    yield "`Vocabulary.collate`", lambda: vocabulary.collate(data.texts), *peer
    encoded = vocabulary.encode(data.texts).to_pylist()
    peer = "A look-up for each id", lambda: [[symbols[at] for at in row[1:-1]] for row in encoded]
    yield "`Vocabulary.decode`", lambda: vocabulary.decode(encoded), *peer


def commands(data: Data) -> Cases:
    """Whole processes, with their start-up."""

    def python(*args: object) -> Callable[[], Any]:
        def start() -> None:
            given = [str(arg() if callable(arg) else arg) for arg in args]
            subprocess.run([sys.executable, *given], check=True, capture_output=True)

        return start

    def script(code: str, *paths: object) -> Callable[[], Any]:
        return python("-c", f"import sys, pyarrow.parquet as pq; _, *p = sys.argv; {code}", *paths)

    def command(name: str, *args: object) -> tuple[str, Callable[[], Any]]:
        return f"`arrowpack {name}`", python("-m", "arrowpack", name, *args)

    rows, packed, new, length = data.parquet, data.packed, data.new, f"--seq-length={SEQ_LENGTH}"
    read, rewrite = "[*map(pq.read_table, p)]", "pq.write_table(pq.read_table(p[0]), p[1])"
    yield *command("pack", rows, new, length), "Python rewrites", script(rewrite, rows, new)
    yield *command("unpack", packed, new), "Python rewrites", script(rewrite, packed, new)
    flags = "--format=megatron", "--eod=0"
    ids = data.packed_ids
    yield *command("export", ids, new, *flags), "Python rewrites", script(rewrite, ids, new)
    yield *command("inspect", rows), "Python reads", script(read, rows)
    yield *command("verify", rows, packed), "Python reads both", script(read, rows, packed)

    tokenizer = data.folder / "tokenizer"
    load = "import transformers as t; t = t.AutoTokenizer.from_pretrained(p[0])"
    decode = script(f"{load}; t.decode(pq.read_table(p[1])[0][0].as_py())", tokenizer, packed)
    yield *command("show", packed, "--tokenizer", tokenizer), "Python reads and decodes", decode
    encode = f"{load}; import json; t([json.loads(line)['text'] for line in open(p[1])])"
    yield (
        *command("prepare", data.text_lines, new, length, "--tokenizer", tokenizer),
        *("Python reads and tokenises", script(encode, tokenizer, data.text_lines)),
    )
    program = "-c", f"import pyarrow.parquet as pq; pq.read_table({str(rows)!r})"
    yield *command("run", sys.executable, *program), "The program alone", python(*program)


GROUPS = [tables, hugging_face, text, files, loading, batches, layouts, commands]
