"""xFormers' attention for decoding, whole or in parts, on the `split_k` op."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import attn_dispatch as ad
from attn_dispatch.compat import _xformers_biases as biases

__all__ = [
    "memory_efficient_attention_forward",
    "memory_efficient_attention_partial",
    "merge_attentions",
]

_SPLIT_K_MODULES = (".triton_splitk", ".ck_splitk")
_LONGEST_WINDOW = 2**31 - 1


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
        attn_bias: None, a tensor, a triangular or local mask, or any `...KeysMask`.
        p: Only 0.
        op: None, or one of xFormers' split-K ops, whose `SPLIT_K` becomes `num_splits`.
        output_dtype: The result is rounded to the dtype of `query`, and then cast to this.
    """
    dtype = _output_dtype(output_dtype, query.dtype)
    [out] = _attention(query, key, value, attn_bias, p, op, scale=scale)
    return out.to(dtype)


def memory_efficient_attention_partial(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """The same attention over a part of the keys, for `merge_attentions`.

    Returns the output, by default in fp32 or wider, and the LSE: `[B,H,M]` or `[B,G,H,M]`. As in
    xFormers, neither carries a gradient.
    """
    dtype = _output_dtype(output_dtype, torch.promote_types(query.dtype, torch.float32))
    op = op[0] if isinstance(op, tuple) else op
    out, lse = _attention(query, key, value, attn_bias, p, op, scale=scale, return_lse=True)
    return out.to(dtype), (lse.unsqueeze(2) if query.ndim == 3 else lse).movedim(1, -1).contiguous()


def merge_attentions(
    attn_split: Tensor | Sequence[Tensor],
    lse_split: Tensor | Sequence[Tensor],
    write_lse: bool = True,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The attention over the union of the parts' keys, and its LSE if asked. Differentiable.

    Args:
        attn_split: Outputs `[B,M,H,K]` or `[B,M,G,H,K]`, in a list or stacked.
        lse_split: Their LSEs, `[B,H,M]` or `[B,G,H,M]`, in a list or stacked.
    """
    outs, lses = (list(s.unbind() if isinstance(s, Tensor) else s) for s in (attn_split, lse_split))
    shape = outs[0].shape if outs else torch.Size()
    if (
        len(shape) not in (4, 5)
        or len(outs) != len(lses)
        or any(out.shape != shape for out in outs)
        or any(lse.shape != (shape[0], *shape[2:-1], shape[1]) for lse in lses)
    ):
        raise ad.InvalidInputError(
            f"`attn_split` and `lse_split` have parts of shapes {[list(t.shape) for t in outs]} "
            f"and {[list(t.shape) for t in lses]}; expected as many of each, all [B,M,H,K] and "
            "[B,H,M], or all [B,M,G,H,K] and [B,G,H,M]."
        )
    dtype = _output_dtype(output_dtype, outs[0].dtype)
    widest = functools.reduce(torch.promote_types, [out.dtype for out in outs], dtype)
    out, lse = ad.merge(
        [out.to(widest) for out in outs], [lse.movedim(-1, 1).to(lses[0].dtype) for lse in lses]
    )
    return out.to(dtype), lse.movedim(1, -1).to(lses[0].dtype).contiguous() if write_lse else None


def _output_dtype(asked: Any, default: torch.dtype) -> torch.dtype:
    if asked is not None and not (isinstance(asked, torch.dtype) and asked.is_floating_point):
        raise ad.InvalidInputError(f"`output_dtype` is {asked}; expected None or a float dtype.")
    return default if asked is None else asked


def _num_splits(op: Any) -> int | None:
    if op is None:
        return None
    if not any(base.__module__.endswith(_SPLIT_K_MODULES) for base in getattr(op, "__mro__", ())):
        raise ad.InvalidInputError(
            f"`op` is {getattr(op, 'NAME', op)}; expected None or a split-K op, such as "
            "`triton_splitk.FwOp`. Choose a kernel with `attn_dispatch.use_backend`."
        )
    splits: int | None = op.SPLIT_K
    return splits


def _attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Any, p: float, op: Any, **options: Any
) -> list[Tensor]:
    """The output and, if asked, the LSE, both with the leading axes of `query`."""
    kind = biases.kind_of(bias)
    if p != 0:
        raise ad.InvalidInputError(f"`p` is {p}; expected 0, because decoding has no dropout.")
    if torch.int32 in (key.dtype, value.dtype):
        raise ad.InvalidInputError(
            "`key` or `value` is int32, as xFormers' packed int4 and row-wise fp8 caches are; "
            "expected floats. Dequantise the cache, or give `attn_dispatch.split_k` one in "
            "float8_e4m3fn with a scale for each head."
        )
    q, k, v = _with_one_head_axis(query.detach(), key.detach(), value.detach())
    options = {**options, "causal": kind.causal, "num_splits": _num_splits(op)}
    if kind.keys != "batch":
        k, v, places = biases.sequences(k, v, bias, kind)
        results = _attend_packed(q, k, v, bias, {**options, **places})
    else:
        added = biases.tensor_in(bias, query, key)
        if kind.top_left:
            k, v, added = _first_keys(q.shape[1], k, v, added)
        results = _attend_locally(q, k, v, biases.reach(bias), {**options, "bias": added})
    out, lses = results[0], results[1:]
    leading = query.shape[:-1]
    return [out.reshape(*leading, value.shape[-1]), *(lse.reshape(leading) for lse in lses)]


def _with_one_head_axis(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Any of the three layouts as `[B,M,H,K]`."""
    if not 3 <= q.ndim <= 5 or k.shape[:-1] != v.shape[:-1] or k.shape[2:] != q.shape[2:]:
        raise ad.InvalidInputError(
            f"`query`, `key` and `value` have shapes {list(q.shape)}, {list(k.shape)} and "
            f"{list(v.shape)}; expected [B,M,K], [B,M,H,K] or [B,M,G,H,K], differing only in the "
            "M of `query` and the K of `value`. Shared heads take `.expand`, which copies nothing."
        )
    if q.ndim == 3:
        return q.unsqueeze(2), k.unsqueeze(2), v.unsqueeze(2)
    if q.ndim == 5 and k.stride(3) == 0 and v.stride(3) == 0:
        k, v = k[:, :, :, :1], v[:, :, :, :1]
    return q.flatten(2, -2), k.flatten(2, -2), v.flatten(2, -2)


def _first_keys(
    count: int, k: Tensor, v: Tensor, added: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Less the keys that no query sees, a triangle from the top left ends at the bottom right."""
    if count > k.shape[1]:
        raise ad.InvalidInputError(
            f"`attn_bias` is triangular from the top left, with {count} queries and {k.shape[1]} "
            "keys; expected no more queries than keys."
        )
    return k[:, :count], v[:, :count], None if added is None else added[..., :count]


def _attend(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> list[Tensor]:
    results = ad.split_k(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options)
    return [t.transpose(1, 2) for t in (results if isinstance(results, tuple) else [results])]


def _attend_locally(
    q: Tensor, k: Tensor, v: Tensor, reach: tuple[int, int] | None, options: dict[str, Any]
) -> list[Tensor]:
    if reach is None:
        return _attend(q, k, v, options)
    (left, right), ends = reach, options.get("kv_lens")
    left = min(left, _LONGEST_WINDOW - 1 - q.shape[1])
    if q.shape[1] > 1 and right == 0:
        return _attend(q, k, v, {**options, "causal": True, "window": left + 1})
    keys = k.shape[1]
    # Keys before the window of the first query are not read.
    if ends is None:
        keys = min(keys, left + q.shape[1])
        k, v = k[:, k.shape[1] - keys :], v[:, v.shape[1] - keys :]
    else:
        options = {**options, "kv_starts": (ends - (left + q.shape[1])).clamp(min=0)}
    if q.shape[1] <= 1:
        return _attend(q, k, v, options)
    band = biases.reversed_band(q, keys, ends, left, right)
    return [t.flip(1) for t in _attend(q.flip(1), k, v, {**options, "bias": band})]


def _attend_packed(
    q: Tensor, k: Tensor, v: Tensor, bias: Any, options: dict[str, Any]
) -> list[Tensor]:
    """Attention for sequences whose queries lie end to end in a batch of one."""
    queries, reach = bias.q_seqinfo, biases.reach(bias)
    rows, most = bias.k_seqinfo.seqlen.shape[0], queries.max_seqlen
    if q.shape[:2] != (1, queries.seqstart_py[-1]):
        raise ad.InvalidInputError(
            f"`query` starts with axes {list(q.shape[:2])}; `attn_bias` describes a batch of 1 "
            f"with {queries.seqstart_py[-1]} queries."
        )
    if q.shape[1] == rows * most:
        return _attend_locally(q[0].unflatten(0, (rows, most)), k, v, reach, options)
    # Causality counts from each sequence's last query, so shorter ones are filled at the front.
    ends = queries.seqstart[1:].to(q.device, torch.int64)
    filled = (ends[:, None] + torch.arange(-most, 0, device=q.device)).clamp(min=0)
    tokens = torch.arange(q.shape[1], device=q.device)
    # On a GPU, Inductor in torch 2.11 gets this wrong as a `searchsorted`.
    row = (tokens[:, None] >= ends).sum(1)
    place = tokens - ends[row] + most
    return [t[row, place] for t in _attend_locally(q[0][filled], k, v, reach, options)]
