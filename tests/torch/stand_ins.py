"""CPU stand-ins for GPU kernels, with their real signatures and their rules for input."""

from itertools import pairwise

import torch

calls = []


def attention(q, k, v, cu_q, cu_k, max_q, max_k, scale, window, softcap=0.0, top_left=False):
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
        back = first + torch.arange(len(query))[:, None] - torch.arange(len(key))
        left, right = (torch.inf if side < 0 else side for side in window)
        weights = scores.where((back <= left) & (-back <= right), -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights.float(), value.float()))
    return torch.cat(outputs).to(q.dtype)


def varlen_2_10(
    query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, is_causal=False, return_aux=None
):
    assert query.shape[1] == key.shape[1]
    window = -1, 0 if is_causal else -1
    return attention(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, None, window)


def varlen_2_11(
    query, key, value, cu_seq_q, cu_seq_k, max_q, max_k,
    *, return_aux=None, scale=None, window_size=(-1, -1),
):  # fmt: skip
    assert query.shape[1] == key.shape[1]
    return attention(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, scale, window_size)


def varlen_2_13(
    query, key, value, cu_seq_q, cu_seq_k, max_q, max_k,
    *, return_aux=None, scale=None, window_size=(-1, -1), enable_gqa=False, seqused_k=None,
    block_table=None, num_splits=None,
):  # fmt: skip
    assert enable_gqa or query.shape[1] == key.shape[1]
    return attention(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, scale, window_size)


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
    softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
    deterministic=False, return_attn_probs=False, block_table=None,
):  # fmt: skip
    window = window_size[0], 0 if causal else window_size[1]
    boundaries = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return attention(q, k, v, *boundaries, softmax_scale, window, softcap)


def flash_attn_func(q, k, v, **options):
    edges = [torch.arange(len(q) + 1, dtype=torch.int32) * one.shape[1] for one in (q, k)]
    rows = (one.flatten(0, 1) for one in (q, k, v))
    return flash_attn_varlen_func(*rows, *edges, q.shape[1], k.shape[1], **options).view(q.shape)


def use_flash(model, monkeypatch):
    """Put the stand-in under transformers' real dispatch, and make the model use it."""
    from transformers import modeling_flash_attention_utils as flash

    kernels = flash_attn_func, flash_attn_varlen_func, None, flash._pad_input, flash._unpad_input
    options = flash._lazy_define_process_function(flash_attn_varlen_func)
    monkeypatch.setattr(flash, "lazy_import_flash_attention", lambda *_: (kernels, (options, None)))
    model.config._attn_implementation = "flash_attention_2"
    return model
