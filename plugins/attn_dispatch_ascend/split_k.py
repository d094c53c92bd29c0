"""The forward of split_k on `npu_fused_infer_attention_score`."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from attn_dispatch import merge
from attn_dispatch.plugin import Problem, Result, SplitKArgs
from attn_dispatch_ascend import limits
from attn_dispatch_ascend.caches import aligned_channels, caches
from attn_dispatch_ascend.conventions import blanked, signed, vendor_scale

_RIGHT_DOWN_CAUSAL, _BAND = 3, 4


@functools.cache
def _causal_mask(device: torch.device) -> Tensor:
    """The one mask that the vendor's causal modes take, whatever the lengths."""
    with torch.inference_mode(False):  # It is kept for calls in any mode.
        return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)


def _host_ranges(args: SplitKArgs) -> tuple[list[int], list[int]]:
    """Each row's first key and its number of keys. Reading them from the device synchronises."""
    if args.kv_lens is None and args.kv_starts is None:
        count = min(args.capacity, args.q.shape[2] - 1 + (args.window or args.capacity))
        return [args.capacity - count] * len(args.q), [count] * len(args.q)
    starts, ends = torch.stack(args.key_range()).tolist()
    return starts, [max(0, end - start) for start, end in zip(starts, ends, strict=True)]


def _empty_rows(args: SplitKArgs, counts: list[int]) -> Tensor | None:
    """`[B,1,Sq,1]`: the queries that see no key."""
    queries = args.q.shape[2]
    if min(counts) >= (queries if args.causal else 1):
        return None
    starts, ends = (bound.view(-1, 1, 1, 1) for bound in args.key_range())
    hidden = torch.arange(queries - 1, -1, -1, device=args.q.device)[:, None] if args.causal else 0
    return ends - hidden <= starts


def _masking(args: SplitKArgs) -> dict[str, Any]:
    """A single query needs none, since its range of keys begins with its window."""
    if not args.causal or args.q.shape[2] == 1:
        return {}
    mode = {"sparse_mode": _RIGHT_DOWN_CAUSAL}
    if args.window is not None and args.window < args.capacity:
        mode = {"sparse_mode": _BAND, "pre_tokens": args.window - 1, "next_tokens": 0}
    return {"atten_mask": _causal_mask(args.q.device), **mode}


def forward(problem: Problem, args: SplitKArgs, result: Result) -> None:
    _, heads, queries, channels = args.q.shape
    if heads <= limits.INFER_GROUP:
        args = args.without_repeated_heads()
    starts, counts = _host_ranges(args)
    empty = _empty_rows(args, counts)
    # An empty row is given one key, whatever that holds, and its results are overwritten.
    lengths = [max(count, 1) for count in counts]
    for cache in caches(args, starts, lengths):
        rows, head_axis = cache.rows, cache.layout.index("N")
        q = aligned_channels(signed(args.q[rows], args.scale).movedim(1, head_axis))
        out, lse = torch.ops.npu.npu_fused_infer_attention_score(
            q,
            cache.k,
            cache.v,
            actual_seq_lengths=[queries] * len(q),
            actual_seq_lengths_kv=lengths[rows],
            num_heads=heads,
            num_key_value_heads=args.k.shape[1],
            scale=vendor_scale(args.scale),
            input_layout=cache.layout,
            softmax_lse_flag=True,
            **_masking(args),
            **cache.paging,
        )
        unseeing = None if empty is None else empty[rows]
        result.out[rows] = blanked(out.movedim(head_axis, 1)[..., :channels], unseeing)
        result.lse[rows] = blanked(lse, unseeing, -math.inf)[..., 0]
    if args.sinks is not None:
        sinks = args.sinks.to(result.lse.dtype)[:, None].expand_as(result.lse)
        out, lse = merge([result.out, torch.zeros_like(result.out)], [result.lse, sinks])
        result.out.copy_(out)
        result.lse.copy_(lse)
