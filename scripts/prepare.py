#!/usr/bin/env python
"""Tokenise text and pack it into Parquet, in one pass. Needs arrowpack's `text` extra.

Rows are chat messages, a prompt and a completion, or plain text: whichever the columns say, in that
order. Each sequence ends with one EOS. The same command resumes after a crash.
"""

import argparse
import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from arrowpack.cli import plain_messages
from arrowpack.cli.display import show_report
from arrowpack.errors import InvalidTypeError, InvalidValueError, RowError, import_extra, warn
from arrowpack.jobs.corpus import describe
from arrowpack.jobs.pack.job import run_job
from arrowpack.jobs.spec import JobSpec
from arrowpack.options import OVERFLOWS, STRATEGIES
from arrowpack.storage.sources import find_files, parse_sources

Rows = list[list[int]]
KINDS = {"messages": ["messages"], "pairs": ["prompt", "completion"], "text": ["text"]}


@dataclass(frozen=True)
class Tokenise:
    """Turns a table of text into one of `input_ids`, with a loss mask where there is one."""

    name: str
    kind: str
    columns: list[str]
    keep: list[str]
    template: str | None
    tokenizer: Any = field(repr=False)

    def __call__(self, table: pa.Table) -> pa.Table:
        values = [self._values(table, name) for name in self.columns]
        ids, masks = getattr(self, f"_{self.kind}")(*values) if len(table) else ([], [])
        result = {"input_ids": pa.array(ids, pa.list_(pa.int32()))}
        if self.mask is not None:
            result[self.mask] = pa.array(masks, pa.list_(pa.int8()))
        return pa.table({**result, **{name: table[name] for name in self.keep}})

    @property
    def mask(self) -> str | None:
        if self.kind == "messages":
            marked = re.search(r"\{%-?\s*generation\s*-?%\}", self.template or "")
            return "assistant_masks" if marked else None
        return "completion_mask" if self.kind == "pairs" else None

    def _values(self, table: pa.Table, name: str) -> list[Any]:
        column = table[name]
        is_text = "string" in str(column.type) and not pa.types.is_nested(column.type)
        if is_text == (self.kind == "messages") and not pa.types.is_null(column.type):
            wanted = "text" if not is_text else "a list of messages"
            raise InvalidTypeError(f"Column {name!r} must hold {wanted}, not {column.type}.")
        values = column.to_pylist()
        if self.kind == "pairs" and column.null_count:
            raise RowError(
                f"Column {name!r} is null in", values.index(None), ". Fill or remove it."
            )
        return values

    def _text(self, texts: list[str | None]) -> tuple[Rows, Rows]:
        encoded = self._encode([text or "" for text in texts])["input_ids"]
        return [
            self._ended(ids) if text else [] for text, ids in zip(texts, encoded, strict=True)
        ], []

    def _pairs(self, prompts: list[str], completions: list[str]) -> tuple[Rows, Rows]:
        # Encoded as one text, as the model will see it. A token on the seam is the completion's.
        texts = [
            prompt + completion for prompt, completion in zip(prompts, completions, strict=True)
        ]
        encoded = self._encode(texts, return_offsets_mapping=True)
        rows, masks = [self._ended(ids) for ids in encoded["input_ids"]], []
        for prompt, ids, spans in zip(prompts, rows, encoded["offset_mapping"], strict=True):
            trained = (at for at, (_, stop) in enumerate(spans) if stop > len(prompt))
            first = min(next(trained, len(ids)), len(ids) - 1)
            masks.append([0] * first + [1] * (len(ids) - first))
        return rows, masks

    def _messages(self, chats: list[Any]) -> tuple[Rows, Rows]:
        pairs = [self._chat(row, chat) if chat else ([], []) for row, chat in enumerate(chats)]
        return [ids for ids, _ in pairs], [mask for _, mask in pairs]

    def _chat(self, row: int, chat: list[dict[str, Any]]) -> tuple[list[int], list[int]]:
        try:
            # Arrow gives every message the keys of all, which templates would take for present.
            turns = [
                {key: value for key, value in turn.items() if value is not None} for turn in chat
            ]
            encoded = self.tokenizer.apply_chat_template(
                turns,
                chat_template=self.template,
                return_dict=True,
                return_assistant_tokens_mask=self.mask is not None,
                tokenizer_kwargs={"verbose": False},
            )
        except Exception as error:  # a template may raise anything
            after = f": {error}. Each message needs a role and content that it accepts."
            raise RowError("The chat template fails on", row, after) from None
        ids, mask = encoded["input_ids"], encoded.get("assistant_masks") or [0]
        # Templates often end a turn with EOS and a line break.
        while len(ids) > 1 and not self.tokenizer.decode(ids[-1:]).strip():
            ids = ids[:-1]
        ids = self._ended(ids)
        learns_to_stop = int(turns[-1].get("role") == "assistant")
        return ids, [*mask[: len(ids) - 1], learns_to_stop]

    def _encode(self, texts: list[str], **options: bool) -> Any:
        return self.tokenizer(texts, return_attention_mask=False, verbose=False, **options)

    def _ended(self, ids: list[int]) -> list[int]:
        eos, stop = self.tokenizer.eos_token_id, len(ids)
        while stop and ids[stop - 1] == eos:
            stop -= 1
        return [*ids[:stop], eos]


def choose_columns(args: argparse.Namespace) -> tuple[str, list[str]]:
    """The kind of row that the flags name, or else the first whose columns the input has."""
    named = [kind for kind, roles in KINDS.items() if any(getattr(args, role) for role in roles)]
    if len(named) > 1:
        raise InvalidValueError("Name the columns of one kind of row: messages, pairs or text.")
    schemas = (describe(file, None)[0] for file in find_files(parse_sources(args.source)))
    present = next((schema.names for schema in schemas if schema is not None), [])
    for kind in named or KINDS:
        columns = [getattr(args, role) or role for role in KINDS[kind]]
        if named or set(columns) <= set(present):
            return kind, columns
    raise InvalidValueError(
        f"{args.source[0]} has the columns {present}. Say which hold the text, with --text-column, "
        "--prompt-column and --completion-column, or --messages-column."
    )


def load(args: argparse.Namespace) -> Tokenise:
    kind, columns = choose_columns(args)
    transformers = import_extra("transformers", "text")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.tokenizer)
    except (OSError, ValueError) as error:
        raise InvalidValueError(f"Can't load the tokenizer {args.tokenizer}: {error}") from None
    if tokenizer.eos_token_id is None:
        raise InvalidValueError(f"{args.tokenizer} has no EOS token to end sequences with.")
    template = None
    if kind == "messages":
        if not (args.chat_template or tokenizer.chat_template):
            raise InvalidValueError(f"{args.tokenizer} has no chat template. Pass --chat-template.")
        template = args.chat_template or tokenizer.get_chat_template()
    tokenise = Tokenise(args.tokenizer, kind, columns, args.keep, template, tokenizer)
    if kind == "messages" and tokenise.mask is None:
        warn(
            "The chat template has no {% generation %} block, so there are no assistant_masks, and "
            "every turn will be trained on. To mask the others, pass a --chat-template with one."
        )
    return tokenise


def read_template(name: str) -> str:
    try:
        return Path(name).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("source", nargs="+", help="files, folders, globs or URIs")
    add("destination", help="one file if it ends in .parquet, else a folder of parts")
    add("--tokenizer", required=True, help="a name on the Hugging Face Hub, or a folder")
    add("--seq-length", required=True, type=int, help="tokens in a pack")
    add("--strategy", default="bfd", choices=STRATEGIES)
    add("--overflow", choices=OVERFLOWS, help="default: truncate, keep the EOS, and warn")
    for role in ("text", "prompt", "completion", "messages"):
        add(f"--{role}-column", dest=role, metavar="NAME", help=f"default: {role}")
    add("--chat-template", type=read_template, metavar="FILE", help="instead of the tokenizer's")
    add("--keep", action="append", default=[], metavar="NAME", help="a column to carry along")
    add(
        "--workers", type=int, default=1, help="shards at a time; the tokenizer has its own threads"
    )
    add("--seed", type=int, help="shuffle the packs; default order: longest first")
    add("--overwrite", action="store_true", help="replace what arrowpack wrote before")
    add("--json", action="store_true", help="print only the report, as JSON")
    args = parser.parse_args()

    with plain_messages():
        given = {"overflow": args.overflow, "keep_last": 1, "carry": args.keep, "seed": args.seed}
        tokenise = load(args)
        given |= {"columns": tokenise.columns + args.keep, "workers": args.workers}
        given |= {"overwrite": args.overwrite, "progress": True}
        spec = JobSpec.parse(args.source, args.destination, args.seq_length, args.strategy, given)
        report = run_job(spec, tokenise)
    if args.json:
        print(json.dumps(asdict(report)))
    else:
        show_report(report)


if __name__ == "__main__":
    main()
