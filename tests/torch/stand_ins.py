"""Stand-ins for GPU kernels, with their real signatures and their rules for input."""

from itertools import pairwise

import torch

from arrowpack.torch import internals

calls = []


def attention(
    q, k, v, cu_q, cu_k, max_q, max_k, scale, window, softcap=0.0, top_left=False, dropout=0.0
):
    """`window` is the distance to each side, or -1. Queries are aligned at the bottom right."""
    assert q.dtype == k.dtype == v.dtype != torch.float32
    assert cu_q.dtype == cu_k.dtype == torch.int32
    assert (cu_q[-1], cu_k[-1]) == (len(q), len(k))
    assert (cu_q.diff().max(), cu_k.diff().max()) == (max_q, max_k)
    calls.append(len(q))
    outputs, repeats = [], q.shape[1] // k.shape[1]
    for rows, keys in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        query = q[slice(*rows)].float()
        key, value = (one[slice(*keys)].float().repeat_interleave(repeats, 1) for one in (k, v))
        scores = torch.einsum("qhd,khd->hqk", query, key) * (scale or q.shape[-1] ** -0.5)
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        first = 0 if top_left else len(key) - len(query)
        steps = torch.arange(max(len(query), len(key)), device=q.device)
        back = first + steps[: len(query), None] - steps[: len(key)]
        left, right = (torch.inf if side < 0 else side for side in window)
        weights = scores.where((back <= left) & (-back <= right), -torch.inf).softmax(-1)
        weights = torch.nn.functional.dropout(weights, dropout)
        outputs.append(torch.einsum("hqk,khd->qhd", weights.float(), value.float()))
    return torch.cat(outputs).to(q.dtype)


def varlen(*args, **options):
    """torch's operator checks the arguments, on tensors without values."""
    empty = [value.to("meta") if torch.is_tensor(value) else value for value in args]
    torch.ops.aten._flash_attention_forward(*empty, **options)
    *arguments, dropout, causal = args
    assert arguments[0].shape[-1] == arguments[2].shape[-1]
    left, right = (options[f"window_size_{side}"] for side in ("left", "right"))
    window = -1 if left is None else left, 0 if causal else -1 if right is None else right
    return attention(*arguments, options["scale"], window, dropout=dropout)


def use_varlen(monkeypatch, kernel=varlen):
    monkeypatch.setattr(internals.attention, "_is_ampere", lambda _: True)
    monkeypatch.setattr(internals, "variable_length_attention", kernel)


def flex(module, q, k, v, block_mask, scaling=None, softcap=None, s_aux=None, **_):
    """A score counts only if its block does, and the mask's function agrees."""
    calls.append(q.shape[2])
    assert block_mask.shape[2:] == (q.shape[2], k.shape[2])
    queries = torch.arange(q.shape[2], device=q.device)[:, None]
    keys = torch.arange(k.shape[2], device=q.device)
    seen = block_mask.mask_mod(0, 0, queries, keys)
    seen &= block_mask.to_dense()[0, 0, queries // 128, keys // 128] == 1
    k, v = (row.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for row in (k, v))
    scores = q.float() @ k.mT * (scaling or q.shape[-1] ** -0.5)
    scores = (softcap * (scores / softcap).tanh() if softcap else scores).where(seen, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    total = total if s_aux is None else total.logaddexp(s_aux[:, None, None].float())
    return ((scores - total).exp() @ v).to(q.dtype).transpose(1, 2), None


def use_flex(monkeypatch):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    monkeypatch.setattr(internals, "has_flex_backward", lambda _: True)
    monkeypatch.setattr(flex, "__module__", "transformers.integrations.flex_attention")
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "flex_attention", flex)


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
    softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
    deterministic=False, return_attn_probs=False, block_table=None,
):  # fmt: skip
    window = window_size[0], 0 if causal else window_size[1]
    boundaries = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return attention(q, k, v, *boundaries, softmax_scale, window, softcap, dropout=dropout_p)


def flash_attn_func(q, k, v, **options):
    edges = [torch.arange(len(q) + 1, dtype=torch.int32) * one.shape[1] for one in (q, k)]
    rows = (one.flatten(0, 1) for one in (q, k, v))
    return flash_attn_varlen_func(*rows, *edges, q.shape[1], k.shape[1], **options).view(q.shape)


def install_flash(monkeypatch):
    """Put the stand-in under transformers' real dispatch."""
    from transformers import modeling_flash_attention_utils as flash

    kernels = flash_attn_func, flash_attn_varlen_func, None, flash._pad_input, flash._unpad_input
    options = flash._lazy_define_process_function(flash_attn_varlen_func)
    monkeypatch.setattr(flash, "lazy_import_flash_attention", lambda *_: (kernels, (options, None)))


def use_flash(model, monkeypatch):
    install_flash(monkeypatch)
    model.config._attn_implementation = "flash_attention_2"
    return model
