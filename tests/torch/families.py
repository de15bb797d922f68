"""Tiny random models of every family in transformers, and what `for_model` and `enable_packing` do.

`python -m tests.torch.families` runs the whole sweep, and writes docs/reference/families.md.
"""

import atexit
import copy
import re
import sys
import tempfile
import warnings
from contextlib import suppress
from dataclasses import replace
from inspect import signature
from unittest import mock

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

import arrowpack as ap
from arrowpack.torch import Collator, enable_packing, split_sequences
from arrowpack.torch.engine.patch import patch_of
from tests.helpers import ROOT, need
from tests.torch.padded import REAL, counting, is_packing, padded, results, with_labels

CAUSAL = sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
ENCODERS = [
    *["albert", "bert", "camembert", "deberta", "deberta-v2", "distilbert", "electra", "eurobert"],
    *["modernbert", "mpnet", "nomic_bert", "roberta", "xlm-roberta"],
]
SEQ2SEQ, VISION = "Encoder-decoder", "Vision-language"
GROUPS = {
    "Causal": (transformers.AutoModelForCausalLM, CAUSAL),
    "Encoders": (transformers.AutoModelForMaskedLM, ENCODERS),
    SEQ2SEQ: (
        transformers.AutoModelForSeq2SeqLM,
        ["bart", "m2m_100", "marian", "mbart", "mt5", "pegasus", "t5", "t5gemma", "umt5"],
    ),
    VISION: (
        transformers.AutoModelForImageTextToText,
        ["gemma3", "idefics3", "llava", "qwen2_5_vl", "qwen2_vl", "qwen3_5", "qwen3_vl"],
    ),
}
SEQUENCES = [np.random.default_rng(n).integers(5, 90, n).tolist() for n in (7, 2, 26, 1, 13, 19, 6)]
LAYERS = 4
PAGE = ROOT / "docs/reference/families.md"
_saved = tempfile.TemporaryDirectory()
atexit.register(_saved.cleanup)
_folders = {}

_SIZES = {
    128: "vocab_size decoder_vocab_size vocab_size_per_layer_input max_position_embeddings "
    "n_positions unpadded_vocab_size",
    64: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim "
    "word_embed_proj_dim lru_width attention_hidden_size out_hidden_size pooler_hidden_size "
    "input_embedding_size output_embedding_size",
    48: "intermediate_size ffn_dim n_inner d_inner dff hidden_dim ffn_hidden_size "
    "decoder_ffn_dim encoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size "
    "d_ff dim_ff intermediate_size_mlp shared_intermediate_size dense_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size "
    "prefix_dense_intermediate_size feed_forward_size",
    32: "index_n_heads",
    16: "head_dim d_head dim_head v_head_dim kv_channels kv_lora_rank q_lora_rank o_lora_rank "
    "global_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim "
    "index_head_dim attention_head_dim mamba_d_head mamba_head_dim "
    "d_kv hidden_size_per_layer_input qk_head_dim swa_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size "
    "mamba_n_heads mamba_num_heads laurel_rank local_attention mamba_chunk_size chunk_size",
    5: "sliding_window sliding_window_size attention_chunk_size window_size "
    "attention_window_size floor_scale index_topk",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads "
    "encoder_attention_heads num_key_value_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads "
    "linear_num_heads zero_expert_num num_experts_per_token num_global_key_value_heads "
    "num_decoder_attention_heads num_hidden_layers n_layer n_layers num_layers "
    "decoder_layers encoder_layers num_decoder_layers num_blocks",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts depth o_groups attn_layer_period",
    1: "n_group num_expert_group topk_group n_groups mamba_n_groups first_k_dense_replace "
    "n_shared_experts attn_layer_offset",
    0: "num_kv_shared_layers",
}
TINY = {name: size for size, names in _SIZES.items() for name in names.split()}
UNSET = [
    "head_dim",
    "num_key_value_heads",
    "num_experts_per_tok",
    "n_routed_experts",
    "n_shared_experts",
]
SPECIAL = {
    "clip_vision_model": {"image_size": 8, "patch_size": 4},
    "qwen2_vl_vision": {"patch_size": 2},
    "qwen2_5_vl_vision": {"patch_size": 2, "window_size": 8, "fullatt_block_indexes": [1]},
    "qwen3_vl_vision": {"patch_size": 2, "deepstack_visual_indexes": [0]},
    "qwen3_5_vision": {"patch_size": 2},
    "siglip_vision_model": {"image_size": 8, "patch_size": 2},
    "idefics3_vision": {"image_size": 8, "patch_size": 2},
    "gemma3": {"mm_tokens_per_image": 4},
    "zaya": {"num_experts_per_tok": 1},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 48},
    },
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xlstm": {"qk_dim_factor": 1.0},
    "kolibri1_1": {"index_layers": None, "index_num_heads": 1, "index_topk": 2048},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "hrm_text": {"num_layers_per_stack": 2, "H_cycles": 1, "L_cycles": 1},
    "mamba2": {"num_heads": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "falcon_h1": {"mamba_d_ssm": 128},
    "zamba2": {
        "mamba_headdim": 16,
        "n_mamba_heads": 8,
        "hybrid_layer_ids": [1, 3],
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "xmod": {"default_language": "en_XX"},
    "qwen2_5_vl_text": {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
    "qwen2_vl_text": {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
}


def tiny_settings(config):
    """The config's own settings, with each size made small."""
    settings, layers = copy.deepcopy(config.to_dict()), None
    with suppress(Exception):
        layers = config.num_hidden_layers
    for name, value in settings.items():
        inner = vars(config).get(name)
        if isinstance(inner, transformers.PreTrainedConfig):
            settings[name] = tiny_settings(inner)
        elif (name in TINY and type(value) is int and value > 0) or (
            value is None and name in UNSET
        ):
            settings[name] = TINY[name]
        elif isinstance(value, list) and len(value) == layers and "token" not in name:
            distinct = [one for at, one in enumerate(value) if one not in value[:at]]
            settings[name] = [TINY.get(name, one) for one in (distinct * LAYERS)[:LAYERS]]
        elif (
            name.endswith(("token_id", "token_index"))
            and value is not None
            and not (type(value) is int and value < 5)
        ):
            settings[name] = (
                3 if name[:3] in ("pad", "bos", "eos") else 100 + sum(name.encode()) % 28
            )
        elif name in ("initializer_range", "init_std") and value:
            settings[name] = 0.1  # large enough that attending to another sequence shows
    if "qk_rope_head_dim" in settings and settings.get("head_dim"):
        settings["head_dim"] = 8 if config.head_dim == config.qk_rope_head_dim else 16
    settings.pop("per_layer_config", None)
    return settings | SPECIAL.get(config.model_type, {})


def tiny_model(
    family, group="Causal", attention=None, dtype=torch.float32, loading=None, **changes
):
    """It is loaded as users load theirs: only `from_pretrained` installs transformers' kernels."""
    key = repr((family, group, changes))
    if key not in _folders:
        model = _random_model(family, group, changes)
        _folders[key] = type(model), _save(model)
    kind, folder = _folders[key]
    torch.manual_seed(0)
    return kind.from_pretrained(folder, attn_implementation=attention, dtype=dtype, **loading or {})


def reloaded(model, **options):
    """A model that was built from a config, saved and loaded again."""
    return type(model).from_pretrained(_save(model), **options)


def _save(model):
    folder = tempfile.mkdtemp(dir=_saved.name)
    with mock.patch("torch.distributed.is_initialized", bool):  # each rank saves its own copy
        model.save_pretrained(folder)
    return folder


def quantised_model(family, **changes):
    """In nf4, as QLoRA loads it."""
    need("bitsandbytes")
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    loading = {"quantization_config": settings, "device_map": "cpu"}
    return tiny_model(
        family, dtype=torch.bfloat16, loading=loading, intermediate_size=64, **changes
    )


def with_lora(model, **settings):
    peft = need("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **settings)
    return peft.get_peft_model(model, config)


def _random_model(family, group, changes):
    default, auto = transformers.AutoConfig.for_model(family), GROUPS[group][0]
    settings = tiny_settings(default) | changes
    if group == SEQ2SEQ and settings.get("decoder_start_token_id") is None:
        settings["decoder_start_token_id"] = 2
    if group == "Causal" and "is_decoder" in settings:
        settings["is_decoder"] = True
    config = type(default).from_dict(settings)
    with torch.device("meta"):
        size = sum(one.numel() for one in auto.from_config(copy.deepcopy(config)).parameters())
    if size > 30e6:
        raise ValueError(f"it still has {size:,} weights")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32)
    for name, weight in model.named_parameters():
        if name.endswith("mm_input_projection_weight"):  # Gemma 3's is 0, which hides its images
            torch.nn.init.normal_(weight, std=0.1)
    return model


def is_seq2seq(model):
    return "decoder_input_ids" in signature(model.forward).parameters


def alone(model):
    """The logits of each sequence, and the mean loss over all targets."""
    logits, total, targets = [], 0, 0
    for sequence in SEQUENCES:
        ids, first = torch.tensor([sequence]), int(not is_seq2seq(model))
        output = model(input_ids=ids, labels=ids.where(torch.arange(len(sequence)) >= first, -100))
        logits.append(output.logits[0])
        if count := len(sequence) - first:
            total, targets = total + output.loss * count, targets + count
    return logits, total / targets


def largest_gap(model, collator, **options):
    """In the loss or in any logit. The collator needs `sequence_ids=True`."""
    rows = {"input_ids": SEQUENCES}
    if is_seq2seq(model):
        rows["labels"], options["budgets"] = SEQUENCES, {"labels": 44}
    batch = collator(ap.pack(rows, 44, "sequential", **options))
    with torch.no_grad():
        output = model(**{name: batch[name] for name in batch if "sequence_ids" not in name})
        logits, loss = alone(model)
    found = torch.cat(split_sequences(output.logits, batch))
    gaps = [(found - torch.cat(logits)).abs().nan_to_num().max(), (output.loss - loss).abs()]
    return float(torch.stack(gaps).max())


def form_of(collator):
    if not collator.packed:
        return "One padded row per sequence"
    return "A mask" if collator.mask else "Boundaries" if collator.flash_attention else "Positions"


def listed(family, group):
    """The collator's form without `enable_packing`, and whether that works, as in the docs."""
    table = PAGE.read_text(encoding="utf-8")
    packs, form = re.search(rf"\| {family} \| {group} \| ([^|]*) \| ([^|]+) \|", table).groups()
    return form, packs.split(",")[0].split(":")[0]


def gradients(model, loss):
    weights = {name: one for name, one in model.named_parameters() if one.requires_grad}
    found = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    return dict(zip(weights, found, strict=True))


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def cause_of(problem):
    """The name of its cause in docs/reference/models.md."""
    if "encoder and a decoder" in problem:
        return "two streams"
    if "its layer" in problem:
        return "a layer"
    return "own mask" if " fails: " in problem else "own positions"


def packing_outcome(model, name):
    """What `enable_packing` does with the model. If it takes it, it must be right."""
    plain = copy.deepcopy(model)
    if not is_packing(enable_packing(model)):
        problem = str(patch_of(model).profile.packing)
        print(f"{name}: {problem}", file=sys.stderr)
        return f"No: {cause_of(problem)}"
    for side in ("left", "right"):
        batch = with_labels(padded(model, side))
        with counting(model) as counts:
            found = results(model, batch, use_cache=False)
        assert counts[0] <= REAL or (side == "left" and not patch_of(model).rules.packs_left), name
        # Gemma 3n's own gradients are NaN after left padding.
        expected = results(plain, batch, use_cache=False)
        assert_same(
            found, {key: one.where(~one.isnan(), found[key]) for key, one in expected.items()}
        )
    assert largest_gap(model, Collator.for_model(model, sequence_ids=True)) < 1e-4, name
    mixers = sorted(kind.__name__ for kind in patch_of(model).rules.mixers)
    return f"Yes, with `{'`, `'.join(mixers)}` in buckets" if mixers else "Yes"


def rules_of(model):
    """The rules of a model's packed calls, in a form that compares with another model's."""
    rules = patch_of(enable_packing(model)).rules
    return rules and replace(rules, inputs=None, mixers=frozenset(rules.mixers))


def decisions(model):
    """What the proofs decide for a model: its form of batch, and the rules of its packed calls."""
    return form_of(Collator.for_model(model)), rules_of(model)


def rules_of_twin(family, group):
    """What the twin decides alone, with a vocabulary that it must cut."""
    names = [name for name in TINY if "vocab_size" in name]
    settings = transformers.AutoConfig.for_model(family).to_dict()
    sizes = {name: 5000 for name in names if settings.get(name)}
    return rules_of(tiny_model(family, group, **sizes).to("meta"))


def differs_in_bfloat16(family, group):
    """None if the family itself doesn't run in bfloat16."""
    model = tiny_model(family, group, dtype=torch.bfloat16)
    try:
        with torch.no_grad():
            alone(model)
    except Exception:
        return None
    return decisions(model) != decisions(tiny_model(family, group))


def outcome(family, group):
    """The form of batch, its gap, and whether `enable_packing` works."""
    try:
        model = tiny_model(family, group)
        with torch.no_grad():
            alone(model)
    except Exception as error:
        print(f"{family}: {type(error).__name__}: {error!s:.250}", file=sys.stderr)
        return "Not tried", None, "Not tried"
    collator = Collator.for_model(model, sequence_ids=True)
    if not collator.packed and group == "Causal":
        with suppress(ValueError, TypeError, RuntimeError):
            assert not largest_gap(model, Collator(flatten=True, sequence_ids=True)) < 1e-4, (
                f"{family} can pack"
            )
    gap = largest_gap(model, collator)
    return form_of(collator), gap, packing_outcome(model, family)


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    rows, wrong = [], []
    for group, (_, families) in GROUPS.items():
        for family in families:
            form, gap, packs = outcome(family, group)
            if gap is not None and not gap < 1e-4:
                form = f"{form}, but not exact"
                wrong.append(f"{family}: {gap:.1g}")
            if gap is not None and differs_in_bfloat16(family, group):
                wrong.append(f"{family}: the proof decides otherwise in bfloat16")
            if gap is not None:
                rules, of_twin = rules_of(tiny_model(family, group)), rules_of_twin(family, group)
                if of_twin not in (rules, None):
                    wrong.append(f"{family}: its twin decides otherwise")
                if rules and not of_twin:
                    packs += ", unless it is quantised or sharded"
            rows.append(f"| {family} | {group} | {packs} | {form} |\n")
    causal = [row for row in rows if "| Causal |" in row and "Not tried" not in row]
    PAGE.write_text(
        "# Families\n\n[The sweep](models.md#the-sweep) writes this table. With transformers "
        f"{transformers.__version__}, `enable_packing` covers "
        f"{sum('| Yes' in row for row in causal)} of the {len(causal)} causal families that it "
        "could try.\n\n| `config.model_type` | Kind | `enable_packing` | Packs without it |\n"
        "|---|---|---|---|\n" + "".join(sorted(rows)),
        encoding="utf-8",
    )
    sys.exit("\n".join(wrong) or None)


if __name__ == "__main__":
    main()
