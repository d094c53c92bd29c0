"""A split_k cache in a form that `npu_fused_infer_attention_score` takes.

It is passed where it lies if the vendor can read it so, and is gathered otherwise.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.plugin import SplitKArgs, device_constant
from attn_dispatch_ascend import limits

# Elements of keys in one gathered copy, unless a single row has more.
MAX_GATHERED = 1 << 26
_ALIGNMENT = 16
_MAX_PAGE = 512
_MAX_PAGE_WIDTH = 65_535


class Cache(NamedTuple):
    """The keys and values of some rows of the batch, each row's starting at 0."""

    rows: slice
    k: Tensor
    v: Tensor
    layout: str
    """That of the queries and the output: "BNSD" or "BSND"."""
    paging: dict[str, Any]


def aligned_channels(tensor: Tensor) -> Tensor:
    """Contiguous, with zeros that bring the head size to a multiple of 16."""
    missing = -tensor.shape[-1] % _ALIGNMENT
    return (torch.nn.functional.pad(tensor, (0, missing)) if missing else tensor).contiguous()


def _slices(size: int, step: int) -> Iterator[slice]:
    return (slice(first, first + step) for first in range(0, size, step))


def _memory_layout(args: SplitKArgs) -> str | None:
    if args.k.is_contiguous() and args.v.is_contiguous():
        return "BNSD"
    by_token = all(cache.transpose(1, 2).is_contiguous() for cache in (args.k, args.v))
    return "BSND" if by_token else None


def _pages_suit(args: SplitKArgs, layout: str, lengths: list[int]) -> bool:
    pages, kv_heads, size, channels = args.k.shape
    return (
        size % (_ALIGNMENT if args.q.shape[2] == 1 else 128) == 0
        and size <= _MAX_PAGE
        and (layout == "BNSD" or kv_heads * channels <= _MAX_PAGE_WIDTH)
        # The vendor wants a pool that could hold every row apart, even where rows share pages.
        and sum(limits.round_up(length, size) for length in lengths) <= pages * size
    )


def _in_place(args: SplitKArgs, layout: str, rows: slice) -> Cache:
    k, v = (cache if layout == "BNSD" else cache.transpose(1, 2) for cache in (args.k, args.v))
    if args.page_table is None:
        return Cache(rows, k[rows], v[rows], layout, {})
    if layout == "BSND":
        k, v = k.flatten(2), v.flatten(2)
    table = args.page_table[rows].clamp(0, len(k) - 1).int().contiguous()
    return Cache(rows, k, v, "BNSD", {"block_table": table, "block_size": args.k.shape[2]})


def _gathered(args: SplitKArgs, starts: list[int], longest: int, rows: slice) -> Cache:
    device = args.q.device
    first = device_constant(starts[rows], device).long()[:, None]
    places = (first + torch.arange(longest, device=device)).clamp(max=args.capacity - 1)
    if args.page_table is None:
        holders = torch.arange(len(starts), device=device)[rows, None]
    else:
        pages, _, size, _ = args.k.shape
        holders = args.page_table[rows].gather(1, places // size).clamp(0, pages - 1).long()
        places = places % size
    k, v = (aligned_channels(t.transpose(1, 2)[holders, places]) for t in (args.k, args.v))
    return Cache(rows, k, v, "BSND", {})


def caches(args: SplitKArgs, starts: list[int], lengths: list[int]) -> Iterator[Cache]:
    """Caches that cover the batch. What lies past a row's length may be anything."""
    _, kv_heads, _, channels = args.k.shape
    layout = _memory_layout(args)
    # Left padding may hold NaN, which a mask would not keep out of the product with the values.
    readable = channels % _ALIGNMENT == 0 and not any(starts)
    if layout and readable and (args.page_table is None or _pages_suit(args, layout, lengths)):
        for rows in _slices(len(lengths), limits.INFER_BATCH):
            yield _in_place(args, layout, rows)
        return
    per_row = max(lengths) * kv_heads * limits.round_up(channels, _ALIGNMENT)
    for rows in _slices(len(lengths), max(1, min(MAX_GATHERED // per_row, limits.INFER_BATCH))):
        yield _gathered(args, starts, max(lengths[rows]), rows)
