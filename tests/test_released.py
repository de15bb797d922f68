"""The public surface of release 0.1.0. Later releases may add to it, and may change nothing.

Each signature is written as a lambda. Never edit an entry: add the entries of a new release.
"""

import argparse
import inspect
import pkgutil
import runpy
from inspect import Parameter

import pytest
import typer

import arrowpack as ap
from arrowpack.cli.commands import app
from tests.helpers import CORPUS, ROOT, need

WINDOW = 8_388_608
# fmt: off
SIGNATURES = {
    "plan": lambda lengths, seq_length, strategy="bfd", *, max_sequences=None: 0,
    "pack": lambda table, seq_length, strategy="bfd", *, on_report=None, **options: 0,
    "unpack": lambda table, *, row_index=None: 0,
    "pack_dataset": lambda dataset, seq_length, strategy="bfd", map_kwargs=None, *, on_report=None,
        **options: 0,
    "pack_stream": lambda batches, seq_length, strategy="bfd", *, window=WINDOW, on_report=None,
        **options: 0,
    "packed_schema": lambda schema, seq_length, strategy="bfd", **options: 0,
    "pack_files": lambda source, destination, seq_length, strategy="bfd", *, window=WINDOW,
        shard_size=None, columns=None, workers=None, executor=None, overwrite=False,
        progress=False, **options: 0,
    "Report": lambda *, seq_length, sequences=0, packs=0, tokens_in=0, tokens_out=0,
        sequences_empty=0, sequences_truncated=0, sequences_split=0, sequences_dropped=0,
        sequences_untrained=0, lower_bound=None: 0,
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
    "torch.Collator": lambda *, flatten=True, causal=True, flash_attention=False, seq_idx=False,
        seq_length=None, pad_token_id=0, mask_dtype="torch.float32": 0,
    "torch.Collator.__call__": lambda self, rows: 0,
    "torch.BalancedSampler": lambda seq_lengths, *, num_replicas, rank, batch_size=1, seed=0,
        drop_last=False: 0,
    "torch.BalancedSampler.set_epoch": lambda self, epoch: 0,
    "torch.BalancedSampler.state_dict": lambda self: 0,
    "torch.BalancedSampler.load_state_dict": lambda self, state: 0,
    "torch.to_packed_sequence": lambda sequences: 0,
    "torch.from_packed_sequence": lambda packed: 0,
}
OPTIONS = {
    "column": None, "overflow": None, "keep_last": 0, "position_ids": True, "position_start": 0,
    "carry": (), "row_index": None, "max_sequences": None, "group_by": None, "align": 1,
    "pad": False, "pad_values": None, "seed": None,
}
STRATEGIES = ["bfd", "ffd", "tight", "sequential", "wrapped", "bfd_split"]
OVERFLOWS = ["truncate", "truncate_left", "split", "drop", "error"]
MAP_KWARGS = [
    "batch_size", "remove_columns", "features", "keep_in_memory", "load_from_cache_file",
    "cache_file_name", "new_fingerprint", "desc", "num_proc", "writer_batch_size",
    "suffix_template", "batched",
]

# Each flag has its default, or one of these.
REQUIRED, REPEATED, SWITCH = "required", "repeated", "switch"
COMMANDS = {
    "pack source... destination": {
        "--seq-length": REQUIRED, "--strategy": "bfd", "--overflow": None, "--keep-last": "0",
        "--max-sequences": None, "--group-by": None, "--align": "1", "--pad": SWITCH,
        "--pad-values": REPEATED, "--seed": None, "--window": str(WINDOW), "--column": None,
        "--columns": REPEATED, "--carry": REPEATED, "--position-ids": "True",
        "--no-position-ids": "True", "--position-start": "0", "--row-index": None,
        "--shard-size": None, "--workers": None, "--scheduler": None, "--overwrite": SWITCH,
        "--json": SWITCH,
    },
    "inspect source...": {
        "--seq-length": REPEATED, "--strategy": REPEATED, "--max-sequences": None,
        "--group-by": None, "--align": "1", "--column": None, "--workers": None, "--plot": None,
        "--json": SWITCH,
    },
    "verify source... destination": {"--json": SWITCH},
    "unpack source destination": {"--row-index": None},
}
PREPARE_SCRIPT = {
    "--tokenizer": REQUIRED, "--seq-length": REQUIRED, "--strategy": "bfd", "--overflow": None,
    "--text-column": None, "--prompt-column": None, "--completion-column": None,
    "--messages-column": None, "--chat-template": None, "--keep": REPEATED, "--workers": "1",
    "--seed": None, "--overwrite": SWITCH, "--json": SWITCH,
}
# fmt: on


def positional(parameters):
    return [one.name for one in parameters.values() if one.kind == one.POSITIONAL_OR_KEYWORD]


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_released_call_still_binds(name):
    if name.startswith("torch."):
        need("torch")
    old = inspect.signature(SIGNATURES[name]).parameters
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
        assert len(ap.pack(CORPUS, 64, strategy))
    for overflow in OVERFLOWS:
        assert len(ap.pack(CORPUS, 64, overflow=overflow))


@pytest.mark.parametrize("key", MAP_KWARGS)
def test_released_map_kwargs_are_accepted(key, tmp_path):
    dataset = need("datasets").Dataset(CORPUS)
    values = {
        "remove_columns": ["id"],
        "features": ap.pack_dataset(dataset, 64).features,
        "cache_file_name": str(tmp_path / "cache.arrow"),
        **dict.fromkeys(["new_fingerprint", "desc", "suffix_template"], "abc"),
    }
    assert len(ap.pack_dataset(dataset, 64, map_kwargs={key: values.get(key, 100)}))


def described(required, repeated, switch, default):
    if required or repeated or switch:
        return REQUIRED if required else REPEATED if repeated else SWITCH
    return None if default is None else str(default)


def assert_only_added(released, flags):
    assert {flag: flags.get(flag, "absent") for flag in released} == released
    assert REQUIRED not in [flags[added] for added in flags.keys() - released.keys()]


@pytest.mark.parametrize("usage", COMMANDS)
def test_a_released_command_keeps_its_flags(usage):
    name, *arguments = usage.split()
    parameters = typer.main.get_command(app).commands[name].params
    assert arguments == [
        one.name + "..." * (one.nargs == -1)
        for one in parameters
        if one.param_type_name == "argument"
    ]
    flags = {
        flag: described(one.required, one.multiple, one.is_flag and not one.default, one.default)
        for one in parameters
        if one.param_type_name == "option"
        for flag in [*one.opts, *one.secondary_opts]
    }
    assert_only_added(COMMANDS[usage], flags)


def test_the_version_flag(cli):
    assert cli("--version").out.strip() == ap.__version__


def test_the_prepare_script_keeps_its_flags(monkeypatch):
    def stop(parser):
        raise StopIteration(parser._actions)

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", stop)
    with pytest.raises(StopIteration) as stopped:
        runpy.run_path(str(ROOT / "scripts" / "prepare.py"), run_name="__main__")
    actions = stopped.value.value
    arguments = [(one.dest, one.nargs) for one in actions if not one.option_strings]
    assert arguments == [("source", "+"), ("destination", None)]
    flags = {
        flag: described(one.required, one.default == [], one.nargs == 0, one.default)
        for one in actions
        for flag in one.option_strings
    }
    assert_only_added(PREPARE_SCRIPT, flags)
