"""The pieces of the dense references. They favour plainness over speed and memory."""

import math

import torch
from torch import Tensor

from attn_dispatch._contract.tensors import accumulation_dtype


def softmax(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Weights and LSE over the last axis. A row of `-inf` gives 0 and `-inf`."""
    empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    lse = scores.to(accumulation_dtype(scores.dtype)).logsumexp(-1, keepdim=True)
    return scores.softmax(-1).masked_fill(empty, 0), lse.masked_fill(empty, -math.inf).squeeze(-1)


def capped(scores: Tensor, softcap: float | None) -> Tensor:
    return scores if softcap is None else softcap * torch.tanh(scores / softcap)


def masked_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    scale: float,
    bias: Tensor | None = None,
    *,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention under `visible`, a 4-D mask that broadcasts to `[B,H,Sq,Skv]`."""
    group = q.shape[1] // max(k.shape[1], 1)
    seen = visible.any(2).unsqueeze(-1)  # Keys that nobody sees may hold NaN.
    k, v = (torch.where(seen, t.repeat_interleave(group, 1), 0) for t in (k, v))
    scores = capped(scale * (q @ k.mT), softcap)
    if bias is not None:
        scores = scores + bias.to(scores.dtype)
    scores = scores.masked_fill(~visible, -math.inf)
    if sinks is not None:
        sinks = sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)
        scores = torch.cat([scores, sinks], -1)
    weights, lse = softmax(scores)
    return weights[..., : v.shape[2]] @ v, lse


def query_rows(q: Tensor, rows: Tensor | None) -> Tensor:
    return torch.arange(q.shape[2], device=q.device) if rows is None else rows


def qkv_bytes(args: tuple[object, ...]) -> int:
    """Reading the first three tensors and writing the output."""
    q, k, v = (t.numel() * t.element_size() for t in args[:3] if isinstance(t, Tensor))
    return 2 * q + k + v
