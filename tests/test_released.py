"""What the docs of the last release, 0.4, promise. The next release may add to it.

Each signature is written as a lambda. After a release, make the tables describe that release.
"""

import inspect
import pkgutil
from inspect import Parameter

import pytest
import typer

import arrowpack as ap
from arrowpack.cli.commands import app
from arrowpack.text.options import TextOptions
from tests.helpers import CORPUS, need

WINDOW = 8_388_608
# fmt: off
SIGNATURES = {
    "plan": lambda lengths, seq_length, strategy="bfd", *, max_sequences=None,
        multiple_of=1, costs=None: 0,
    "pack": lambda table, seq_length, strategy="bfd", *, on_report=None, **options: 0,
    "unpack": lambda table, *, row_index=None, keep_index=False: 0,
    "pack_dataset": lambda dataset, seq_length, strategy="bfd", map_kwargs=None, *, on_report=None,
        **options: 0,
    "pack_stream": lambda batches, seq_length, strategy="bfd", *, window=WINDOW, on_report=None,
        **options: 0,
    "packed_schema": lambda schema, seq_length, strategy="bfd", **options: 0,
    "pack_files": lambda source, destination, seq_length, strategy="bfd", *, window=WINDOW,
        shard_size=None, columns=None, workers=None, executor=None, overwrite=False,
        progress=False, holdout=None, scratch=None, max_bad_rows=0, **options: 0,
    "tokenize": lambda table, tokenizer, *, train_on="assistant", chat_template=None,
        special_tokens=None, keep=(), columns=None, **options: 0,
    "prepare": lambda source, destination, seq_length, strategy="bfd", *, tokenizer, **options: 0,
    "export": lambda packed, destination, format, *, eod=None, drop=(), tokens_as=None, seed=0,
        scratch=None: 0,
    "Mix": lambda sources, stages, *, seed=0, lanes=192, columns=None: 0,
    "Mix.origin": lambda self, index: 0,
    "PackedDataset": lambda source, *, seed=0, tokens=None: 0,
    "Report": lambda *, seq_length, sequences=0, packs=0, tokens_in=0, tokens_out=0,
        sequences_empty=0, sequences_truncated=0, sequences_split=0, sequences_dropped=0,
        sequences_untrained=0, tokens_trained=0, sequences_with_special_tokens=0,
        lower_bound=None, budgets="<factory>": 0,
    "pad": lambda sequences, pad_value=0, *, length=None, time_major=False, normalize=False,
        level=0: 0,
    "unpad": lambda padded, lengths, *, time_major=False, normalize=False: 0,
    "split_marked": lambda tokens, start, end: 0,
    "sort_by_length": lambda sequences, descending=True: 0,
    "pack_marked": lambda tokens, seq_length, start, end, *, pad_value=None, descending=True: 0,
    "efficiency": lambda mask: 0,
    "lengths_from_batch_sizes": lambda batch_sizes: 0,
    "Vocabulary": lambda symbols, *, add_bos=True, add_eos=True, pad="<pad>", bos="<bos>",
        eos="<eos>": 0,
    "Vocabulary.encode": lambda self, texts: 0,
    "Vocabulary.decode": lambda self, ids: 0,
    "Vocabulary.collate": lambda self, texts: 0,
    "Vocabulary.collate_ids": lambda self, ids: 0,
    "Vocabulary.__call__": lambda self, texts: 0,
    "testing.random_sequences": lambda batch_size, max_length, width, *, sorted=False, seed=0: 0,
    "testing.random_packed_sequence": lambda batch_size, max_length, width, *, sorted=False,
        seed=0: 0,
    "torch.enable_packing": lambda model, *, share_prefixes=True: 0,
    "torch.disable_packing": lambda model: 0,
    "torch.packing_report": lambda model: 0,
    "torch.Collator": lambda *, flatten=True, causal=True, flash_attention=False, seq_idx=False,
        seq_length=None, pad_token_id=0, mask_dtype="torch.float32", keep=(), sequence_ids=False,
        packed=True, mask=None, position_start=None: 0,
    "torch.Collator.for_model": lambda model, **options: 0,
    "torch.Collator.__call__": lambda self, rows: 0,
    "torch.check_isolation": lambda model, collator: 0,
    "torch.sequence_logprobs": lambda logits, batch: 0,
    "torch.split_sequences": lambda values, batch: 0,
    "torch.PackedLoader": lambda dataset, global_batch_size, *, rank=None, world_size=None,
        collate_fn=None, drop_last=True, **options: 0,
    "torch.BalancedSampler": lambda seq_lengths, *, num_replicas, rank, batch_size=1, seed=0,
        drop_last=False: 0,
    "torch.to_packed_sequence": lambda sequences: 0,
    "torch.from_packed_sequence": lambda packed: 0,
}
for resumable in ("Mix", "PackedDataset", "torch.PackedLoader", "torch.BalancedSampler"):
    SIGNATURES[f"{resumable}.set_epoch"] = lambda self, epoch: 0
    SIGNATURES[f"{resumable}.state_dict"] = lambda self: 0
    SIGNATURES[f"{resumable}.load_state_dict"] = lambda self, state: 0

OPTIONS = {
    "column": None, "overflow": None, "keep_last": 0, "position_ids": True, "position_start": 0,
    "carry": (), "row_index": None, "max_sequences": None, "group_by": None, "align": 1,
    "pad": False, "pad_values": None, "seed": None, "multiple_of": 1, "budgets": None,
}
STRATEGIES = ["bfd", "ffd", "tight", "balanced", "sequential", "wrapped", "bfd_split"]
OVERFLOWS = ["truncate", "truncate_left", "split", "drop", "error"]
MAP_KWARGS = [
    "batch_size", "remove_columns", "features", "keep_in_memory", "load_from_cache_file",
    "cache_file_name", "new_fingerprint", "desc", "num_proc", "writer_batch_size",
    "suffix_template", "batched",
]
# Each option's default comes first.
TEXT_VALUES = {
    "train_on": ["assistant", "last", "all"], "special_tokens": [None, "control", "text"],
    "engine": ["auto", "fastokens", "tokenizers"], "reasoning": [None, "split", "drop"],
    "eos_token": [None, "a"], "revision": [None, "a"], "chat_template_kwargs": [None, {"a": 1}],
    "trust_remote_code": [False, True],
    **{f"{name}_column": [None, "a"] for name in ("text", "prompt", "completion", "messages")},
}
EXPORT_FORMATS = ["megatron", "bridge", "mds"]
EMPTY_REPORT = {
    "row_formats": {}, "columns_unread": [], "eos_token": None, "notes": {}, "rows_skipped": 0,
    "bad_rows": [],
}
EMPTY_PACKING_REPORT = {
    "calls": 0, "cells": 0, "tokens": 0, "computed": 0, "kernels": {}, "skipped": {}, "notes": (),
}

# Each flag has its default, or one of these.
REQUIRED, REPEATED, SWITCH = "required", "repeated", "switch"
SHARED_FLAGS = {
    "--column": None, "--carry": REPEATED, "--max-sequences": None, "--group-by": None,
    "--align": "1", "--budget": REPEATED, "--workers": None, "--max-bad-rows": "0",
    "--json": SWITCH,
}
PACK_FLAGS = {
    **SHARED_FLAGS, "--seq-length": REQUIRED, "--strategy": "bfd", "--overflow": None,
    "--keep-last": "0", "--pad": SWITCH, "--pad-values": REPEATED, "--seed": None,
    "--no-shuffle": SWITCH, "--multiple-of": "1", "--window": str(WINDOW), "--columns": REPEATED,
    "--position-ids": "True", "--no-position-ids": "True", "--position-start": "0",
    "--row-index": None, "--shard-size": None, "--holdout": None, "--scratch": None,
    "--scheduler": None, "--overwrite": SWITCH,
}
TOKENIZER_FLAGS = {"--tokenizer": None, "--revision": None, "--trust-remote-code": SWITCH}
TEXT_FLAGS = {
    **TOKENIZER_FLAGS, "--train-on": "assistant", "--chat-template": None,
    "--chat-template-kwargs": None, "--reasoning": None, "--eos-token": None,
    "--special-tokens": None, "--engine": "auto", "--text-column": None, "--prompt-column": None,
    "--completion-column": None, "--messages-column": None,
}
COMMANDS = {
    "pack source... destination": PACK_FLAGS,
    "prepare source... destination": {
        **PACK_FLAGS, **TEXT_FLAGS, "--tokenizer": REQUIRED, "--keep": REPEATED,
    },
    "inspect source...": {
        **SHARED_FLAGS, **TEXT_FLAGS, "--seq-length": REPEATED, "--strategy": REPEATED,
        "--plot": None,
    },
    "show packed": {**TOKENIZER_FLAGS, "--pack": "0"},
    "verify source... destination": {**TOKENIZER_FLAGS, "--engine": "auto", "--json": SWITCH},
    "export packed destination": {
        "--format": REQUIRED, "--eod": None, "--drop": REPEATED, "--tokens-as": None,
        "--no-shuffle": SWITCH, "--scratch": None,
    },
    "unpack source destination": {
        "--row-index": None, "--keep-index": SWITCH, "--pieces": SWITCH, "--scratch": None,
    },
    "run command...": {},
}
# fmt: on


def tokens_of(table):
    return sorted(table["input_ids"].combine_chunks().flatten().to_pylist())


def positional(parameters):
    return [one.name for one in parameters.values() if one.kind == one.POSITIONAL_OR_KEYWORD]


@pytest.mark.parametrize(("name", "released"), SIGNATURES.items())
def test_a_released_call_still_binds(name, released):
    if name.startswith("torch."):
        need("torch")
    old = inspect.signature(released).parameters
    new = inspect.signature(pkgutil.resolve_name(f"arrowpack.{name}")).parameters
    assert positional(new)[: len(positional(old))] == positional(old)
    for one in old.values():
        assert (new[one.name].kind, str(new[one.name].default)) == (one.kind, str(one.default))
    for added in new.keys() - old.keys():
        assert new[added].default is not Parameter.empty or new[added].kind == Parameter.VAR_KEYWORD


def test_released_names_and_attributes_are_still_there():
    exported = {name for name in SIGNATURES if "." not in name}
    assert {*exported, "Plan", "ArrowpackError", "ArrowpackWarning"} <= set(ap.__all__)
    assert issubclass(ap.ArrowpackError, Exception)
    assert issubclass(ap.ArrowpackWarning, UserWarning)
    plan, vocabulary = ap.plan([1], 2), ap.Vocabulary("a")
    assert (len(plan), plan.lower_bound, plan.efficiency) == (1, 1, 0.5)
    assert (plan.order.tolist(), plan.offsets.tolist()) == ([0], [0, 1])
    assert (vocabulary.pad_id, vocabulary.bos_id, vocabulary.eos_id) == (0, 1, 2)
    assert (len(vocabulary), vocabulary.symbols[3]) == (4, "a")
    report = ap.Report(seq_length=4, packs=1, tokens_in=3, tokens_out=2)
    assert ((report + report).tokens_dropped, report.efficiency) == (2, 0.5)


def test_released_options_keep_their_defaults_and_values():
    with pytest.warns(ap.ArrowpackWarning, match="Truncating"):
        assert ap.pack(CORPUS, 32, **OPTIONS).equals(ap.pack(CORPUS, 32))
    for strategy in STRATEGIES:
        assert tokens_of(ap.pack(CORPUS, 64, strategy)) == tokens_of(CORPUS)
    for overflow in OVERFLOWS:
        assert tokens_of(ap.pack(CORPUS, 64, overflow=overflow)) == tokens_of(CORPUS)


def test_released_text_options_keep_their_values():
    for name, values in TEXT_VALUES.items():
        assert getattr(TextOptions(), name) == values[0]
        assert [getattr(TextOptions.parse({name: one}), name) for one in values] == values


def test_the_use_of_a_budget_keeps_its_fields():
    reports = []
    ap.pack({"input_ids": [[1]], "b": [[2, 3]]}, 4, budgets={"b": 8}, on_report=reports.append)
    use = reports[0].budgets["b"]
    assert (use.capacity, use.total_in, use.total_out, use.total_dropped) == (8, 2, 2, 0)
    assert (use.sequences_truncated, use.efficiency) == (0, 0.25)


def test_a_report_keeps_its_fields(tmp_path):
    assert vars(ap.Report(seq_length=4)).items() >= EMPTY_REPORT.items()
    (tmp_path / "rows.jsonl").write_text('{"input_ids": [1, 0]}\n{')
    report = ap.pack_files(tmp_path / "rows.jsonl", tmp_path / "packed", 4, max_bad_rows=1)
    [bad] = report.bad_rows
    assert (bad.file, bad.row, type(bad.cause)) == (str(tmp_path / "rows.jsonl"), 1, str)


@pytest.fixture
def packed(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"input_ids": [1, 0]}')
    ap.pack_files(tmp_path / "rows.jsonl", tmp_path / "packed", 4)
    return tmp_path / "packed"


def test_the_datasets_keep_their_attributes(packed):
    assert ap.PackedDataset(packed).passes == {packed: 1}
    mix = ap.Mix({"a": packed}, [(2, {"a": 1})])
    assert mix.passes == {"a": 2}
    assert mix.origin(0) == ("a", str(packed / "part-00000.parquet"), 0)


@pytest.mark.parametrize("name", EXPORT_FORMATS)
def test_a_released_export_gives_flags_that_name_it(packed, tmp_path, name):
    eod = 0 if name == "megatron" else None
    assert str(tmp_path / name) in ap.export(packed, tmp_path / name, name, eod=eod)


@pytest.mark.slow
def test_the_packing_report_keeps_its_fields():
    need("transformers")
    from arrowpack.torch import enable_packing, packing_report
    from tests.torch.families import tiny_model

    report = packing_report(enable_packing(tiny_model("llama")))
    assert {name: getattr(report, name) for name in EMPTY_PACKING_REPORT} == EMPTY_PACKING_REPORT


@pytest.mark.parametrize("key", MAP_KWARGS)
def test_released_map_kwargs_are_accepted(key, tmp_path):
    dataset = need("datasets").Dataset(CORPUS)
    values = {
        "remove_columns": ["id"],
        "features": ap.pack_dataset(dataset, 64).features,
        "cache_file_name": str(tmp_path / "cache.arrow"),
        **dict.fromkeys(["new_fingerprint", "desc", "suffix_template"], "abc"),
    }
    packed = ap.pack_dataset(dataset, 64, map_kwargs={key: values.get(key, 100)})
    assert tokens_of(packed.data.table) == tokens_of(CORPUS)


def described(required, repeated, switch, default):
    if required or repeated or switch:
        return REQUIRED if required else REPEATED if repeated else SWITCH
    return None if default is None else str(default)


@pytest.mark.parametrize("usage", COMMANDS)
def test_a_released_command_keeps_its_flags(usage):
    name, *arguments = usage.split()
    parameters = typer.main.get_command(app).commands[name].params
    counts = [one.nargs for one in parameters if one.param_type_name == "argument"]
    for argument, count in zip(arguments, counts, strict=True):
        assert count in ((-1,) if argument.endswith("...") else (1, -1))
    flags = {
        flag: described(one.required, one.multiple, one.is_flag and not one.default, one.default)
        for one in parameters
        if one.param_type_name == "option"
        for flag in [*one.opts, *one.secondary_opts]
    }
    released = COMMANDS[usage]
    assert {flag: flags.get(flag, "absent") for flag in released} == released
    assert REQUIRED not in [flags[added] for added in flags.keys() - released.keys()]


def test_the_version_flag(cli):
    assert cli("--version").out.strip() == ap.__version__
