"""Calls `npu_block_sparse_attention` and its backward, at any scale and any head size to 128."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn_dispatch_ascend import limits
from attn_dispatch_ascend.conventions import signed, vendor_scale

_FP32_SOFTMAX = 0


class Operands(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    scale: float


class Rows(NamedTuple):
    """What a backward needs for each query. All three have the queries' axes."""

    grad_out: Tensor
    out: Tensor
    lse: Tensor


class Pattern(NamedTuple):
    """Every block of queries must choose a block of keys, and none past its sequence's end."""

    layout: str
    """"BNSD" is `[B,H,S,D]`. "TND" is `[S,H,D]`, with the sequences end to end."""
    chosen: Tensor
    """Boolean, `[sequences or 1, H or 1, query blocks, key blocks]`."""
    block_shape: Sequence[int]
    query_counts: Sequence[int]
    """One for each sequence."""
    key_counts: Sequence[int]


def _arguments(operands: Operands, pattern: Pattern, mask_dtype: torch.dtype) -> dict[str, Any]:
    shape = (len(pattern.query_counts), operands.q.shape[1], *pattern.chosen.shape[2:])
    return {
        "block_sparse_mask": pattern.chosen.to(mask_dtype).expand(shape).contiguous(),
        "block_shape": pattern.block_shape,
        "q_input_layout": pattern.layout,
        "kv_input_layout": pattern.layout,
        "num_key_value_heads": operands.k.shape[1],
        "scale_value": vendor_scale(operands.scale),
        "actual_seq_lengths": pattern.query_counts,
        "actual_seq_lengths_kv": pattern.key_counts,
    }


def _widened(tensors: Sequence[Tensor], channels: int) -> list[Tensor]:
    missing = channels - tensors[0].shape[-1]
    return [(pad(tensor, (0, missing)) if missing else tensor).contiguous() for tensor in tensors]


def forward(operands: Operands, pattern: Pattern) -> tuple[Tensor, Tensor]:
    """The output, and the LSE with a last axis of 1."""
    q, k, v, scale = operands
    channels = q.shape[-1]
    out, lse = torch.ops.npu.npu_block_sparse_attention(
        *_widened((signed(q, scale), k, v), limits.sparse_head_size(channels, "forward")),
        inner_precise=_FP32_SOFTMAX,
        softmax_lse_flag=1,
        **_arguments(operands, pattern, torch.int8),
    )
    return out[..., :channels], lse


def _backward_by_entry(
    operands: Operands, pattern: Pattern, rows: Rows
) -> tuple[Tensor, Tensor, Tensor]:
    """In BNSD the vendor's backward ignores lengths, so each entry's keys are cut to its own."""
    q, k, v, scale = operands
    grad_q, grad_k, grad_v = map(torch.empty_like, (q, k, v))
    chosen = pattern.chosen.expand(len(q), -1, -1, -1)
    for index, count in enumerate(pattern.key_counts):
        entry = slice(index, index + 1)
        keys = entry, slice(None), slice(count)
        own = pattern._replace(
            chosen=chosen[entry, ..., : -(-count // pattern.block_shape[1])],
            query_counts=pattern.query_counts[entry],
            key_counts=[count],
        )
        grad_q[entry], grad_k[keys], grad_v[keys] = backward(
            Operands(q[entry], k[keys], v[keys], scale), own, Rows(*(t[entry] for t in rows))
        )
    return grad_q, grad_k, grad_v


def backward(operands: Operands, pattern: Pattern, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
    """Takes a KV head for each query head. Keys that no query sees get undefined gradients."""
    q, k, v, scale = operands
    if pattern.layout == "BNSD" and min(pattern.key_counts) < k.shape[2]:
        return _backward_by_entry(operands, pattern, rows)
    channels = q.shape[-1]
    tensors = (rows.grad_out, signed(q, scale), k, v, rows.out)
    grads = torch.ops.npu.npu_block_sparse_attention_backward(
        *_widened(tensors, limits.sparse_head_size(channels, "backward")),
        rows.lse.contiguous(),
        **_arguments(operands, pattern, torch.uint8),
    )
    grad_q, grad_k, grad_v = (grad[..., :channels] for grad in grads)
    return signed(grad_q, scale), grad_k, grad_v
