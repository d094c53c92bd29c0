"""xFormers' `memory_efficient_attention_forward`, for decoding, on the `split_k` op."""

from typing import Any

import torch
from torch import Tensor

import attn_dispatch as ad

__all__ = ["memory_efficient_attention_forward"]

# The biases that we take, and whether each is causal. They go by exact class name: xFormers need
# not be imported, and a subclass, which may mask more, is not mistaken for its parent.
_IS_CAUSAL = {
    "NoneType": False,
    "LowerTriangularFromBottomRightMask": True,
    "BlockDiagonalPaddedKeysMask": False,
    "BlockDiagonalCausalWithOffsetPaddedKeysMask": True,
    "BlockDiagonalLocalAttentionPaddedKeysMask": False,
    "BlockDiagonalCausalLocalAttentionPaddedKeysMask": True,
    "PagedBlockDiagonalPaddedKeysMask": False,
    "PagedBlockDiagonalCausalWithOffsetPaddedKeysMask": True,
}


def memory_efficient_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Attention of a few queries to a cache. As in xFormers, the result carries no gradient.

    Args:
        query, key, value: `[B,M,K]`, `[B,M,H,K]` or `[B,M,G,H,K]`. A cache that is expanded over
            H is read once.
        attn_bias: None, `LowerTriangularFromBottomRightMask`, or a `...PaddedKeysMask`, paged or
            not. The local ones need one query in each sequence.
        p, op, output_dtype: Only 0, None and the dtype of `query`.
    """
    kind = type(attn_bias).__name__
    if kind not in _IS_CAUSAL:
        raise ad.InvalidInputError(
            f"`attn_bias` is a {kind}; expected None or one of {', '.join(list(_IS_CAUSAL)[1:])}."
        )
    if p != 0:
        raise ad.InvalidInputError(f"`p` is {p}; expected 0, because decoding has no dropout.")
    if op is not None:
        raise ad.InvalidInputError(
            f"`op` is {op}; expected None. Choose a kernel with `attn_dispatch.use_backend`."
        )
    if output_dtype not in (None, query.dtype):
        raise ad.InvalidInputError(
            f"`output_dtype` is {output_dtype}; expected None or {query.dtype}, as `query` has."
        )
    q, k, v = _with_one_head_axis(query.detach(), key.detach(), value.detach())
    options = {"causal": _IS_CAUSAL[kind], "scale": scale}
    if kind.endswith("PaddedKeysMask"):
        out = _attend_packed(q, k, v, attn_bias, options)
    else:
        out = _attend(q, k, v, options)
    return out.reshape(query.shape)


def _with_one_head_axis(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Any of the three layouts as `[B,M,H,K]`."""
    if not 3 <= q.ndim <= 5 or k.shape != v.shape or k.shape[2:] != q.shape[2:]:
        raise ad.InvalidInputError(
            f"`query`, `key` and `value` have shapes {list(q.shape)}, {list(k.shape)} and "
            f"{list(v.shape)}; expected [B,M,K], [B,M,H,K] or [B,M,G,H,K], differing only in the "
            "M of `query`. Shared heads take `.expand`, which copies nothing."
        )
    if q.ndim == 3:
        return q.unsqueeze(2), k.unsqueeze(2), v.unsqueeze(2)
    if q.ndim == 5 and k.stride(3) == 0 and v.stride(3) == 0:
        k, v = k[:, :, :, :1], v[:, :, :, :1]
    return q.flatten(2, -2), k.flatten(2, -2), v.flatten(2, -2)


def _attend(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
    out: Tensor = ad.split_k(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options)
    return out.transpose(1, 2)


def _attend_packed(q: Tensor, k: Tensor, v: Tensor, bias: Any, options: dict[str, Any]) -> Tensor:
    """Attention for sequences that lie end to end in a batch of one."""
    queries, keys = bias.q_seqinfo, bias.k_seqinfo
    rows, most = keys.seqlen.shape[0], queries.max_seqlen
    paged = hasattr(bias, "block_tables")
    step = bias.page_size if paged else keys.padding
    keys_fit = k.shape[1] % step == 0 if paged else k.shape[1] == rows * step
    if (q.shape[0], k.shape[0], q.shape[1]) != (1, 1, queries.seqstart_py[-1]) or not keys_fit:
        cache = f"whole pages of {step}" if paged else f"{rows} x {step}"
        raise ad.InvalidInputError(
            f"`query` and `key` start with axes {list(q.shape[:2])} and {list(k.shape[:2])}; "
            f"`attn_bias` describes a batch of 1 with {queries.seqstart_py[-1]} queries and "
            f"{cache} keys."
        )
    k, v = k[0].unflatten(0, (-1, step)), v[0].unflatten(0, (-1, step))
    options = {
        **options,
        "kv_lens": keys.seqlen,
        "kv_starts": _window_starts(bias),
        "page_table": bias.block_tables if paged else None,
    }
    if q.shape[1] == rows * most:
        return _attend(q[0].unflatten(0, (rows, most)), k, v, options)
    # Causality counts from each sequence's last query, so shorter ones are filled at the front.
    ends = queries.seqstart[1:].to(q.device, torch.int64)
    filled = (ends[:, None] + torch.arange(-most, 0, device=q.device)).clamp(min=0)
    tokens = torch.arange(q.shape[1], device=q.device)
    # On a GPU, Inductor in torch 2.11 gets this wrong as a `searchsorted`.
    row = (tokens[:, None] >= ends).sum(1)
    return _attend(q[0][filled], k, v, options)[row, tokens - ends[row] + most]


def _window_starts(bias: Any) -> Tensor | None:
    if hasattr(bias, "window_left"):
        window = bias.window_left + 1
    elif hasattr(bias, "_window_size"):
        window = bias._window_size
    else:
        return None
    if bias.q_seqinfo.max_seqlen > 1:
        raise ad.InvalidInputError(
            f"`attn_bias` is local and has up to {bias.q_seqinfo.max_seqlen} queries in a "
            "sequence; expected 1, because the queries of a sequence share their first key."
        )
    lengths: Tensor = bias.k_seqinfo.seqlen
    # A larger number would wrap around in the lengths' dtype.
    return (lengths - min(window, torch.iinfo(lengths.dtype).max)).clamp(min=0)
