"""split_k over a cache of which each rank holds a part. Only results travel."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from attn_dispatch._runtime.dispatch import call
from attn_dispatch._runtime.merge import merge
from attn_dispatch.distributed._axes import MERGED
from attn_dispatch.distributed._layout import Layout
from attn_dispatch.distributed._ranges import compact
from attn_dispatch.ops._formula import masked_attention
from attn_dispatch.ops.split_k import SplitKArgs, dequantized


class _LocalKeys:
    """This rank's keys of each row, in order, as a cache of their own. Nothing synchronises."""

    def __init__(self, layout: Layout, page_table: Tensor | None) -> None:
        self.slots, self.page_size = layout.share("t"), max(layout.extents["t"], 1)
        self.page_table = None
        if page_table is not None:
            pages = layout.share("p")
            table = page_table.long() - pages.start
            here = (table >= 0) & (table < len(pages))
            self.those_here_first = here.byte().argsort(dim=1, descending=True, stable=True)
            self.page_table = table.gather(1, self.those_here_first).clamp(
                0, max(len(pages) - 1, 0)
            )
            self.pages_before, self.page_is_here = pad(here.cumsum(1), (1, 0)), pad(here, (0, 1))

    def before(self, places: Tensor) -> Tensor:
        """How many lie before each of `places`, `[B,n]` positions in the whole row."""
        if self.page_table is None:
            return (places - self.slots.start).clamp(0, len(self.slots))
        page = places // self.page_size
        in_page = (places % self.page_size - self.slots.start).clamp(0, len(self.slots))
        earlier = self.pages_before.gather(1, page) * len(self.slots)
        return earlier + in_page * self.page_is_here.gather(1, page)

    def read(self, cache: Tensor, places: Tensor) -> Tensor:
        """`[B,Hkv,n,D]` at local positions; those past the end give any key."""
        size = len(self.slots)
        if self.page_table is None:
            rows = torch.arange(len(places), device=places.device)[:, None]
            return cache[rows, :, places.clamp(max=size - 1)].transpose(1, 2)
        entries = (places // size).clamp(max=self.page_table.shape[1] - 1)
        return cache[self.page_table.gather(1, entries), :, places % size].transpose(1, 2)

    def part_of(self, bias: Tensor) -> Tensor:
        """A bias over whole rows, for these keys."""
        if bias.shape[3] == 1:
            return bias
        if self.page_table is None:
            return bias[..., self.slots.start : self.slots.stop]
        slots = torch.arange(self.slots.start, self.slots.stop, device=bias.device)
        return _at(bias, (self.those_here_first[..., None] * self.page_size + slots).flatten(1))


def _at(bias: Tensor, places: Tensor) -> Tensor:
    """A bias at `[B,n]` positions of each row."""
    bias = compact(bias)
    if bias.shape[3] == 1:
        return bias
    index = places[:, None, None].expand(-1, *bias.shape[1:3], -1)
    return bias.expand(len(places), -1, -1, -1).gather(3, index)


def _own_sinks(layout: Layout, sinks: Tensor) -> Tensor:
    """Only the first rank counts them. The others keep theirs in the graph, to sum the gradient."""
    if not any(layout.coordinate[dim] for dim in layout.dims(*MERGED)):
        return sinks
    return sinks.masked_fill(torch.ones_like(sinks, dtype=torch.bool), -math.inf)


def attend(layout: Layout, local: Mapping[str, Any], backend: Any) -> tuple[Tensor, Tensor]:
    """The output, in the LSE's dtype, and the LSE over this rank's keys."""
    # Lengths and pages refer to the whole cache, so they are checked and clamped against it.
    values = {**local, "k": layout.whole.problem.args.k}
    whole: SplitKArgs = layout.whole.args(tuple(values.values()))
    keys = _LocalKeys(layout, whole.page_table)
    starts, ends = (bound[:, None] for bound in whole.key_range())
    # A kernel aligns its causal mask and window to the end of the keys that it is given, which is
    # the row's end on one rank at most. So it gets only the keys that every query sees.
    lag = max(whole.q.shape[2] - 1, 0) if whole.causal else 0
    first = starts if whole.window is None else torch.maximum(starts, ends - whole.window)
    stop = torch.maximum(ends - lag, first)
    from_the_start = whole.kv_starts is None and whole.window is None
    seen_by_all = {
        "kv_starts": None if from_the_start else keys.before(first)[:, 0],
        "kv_lens": keys.before(stop)[:, 0],
        "page_table": keys.page_table,
        "causal": whole.causal and not lag,
        "window": None,
        "bias": None if whole.bias is None else keys.part_of(whole.bias),
        "sinks": None if whole.sinks is None else _own_sinks(layout, whole.sinks),
        "return_lse": True,
    }
    out, lse = call("split_k", **{**local, **seen_by_all}, backend=backend)
    out = out.to(lse.dtype)
    if not (lag and whole.capacity and out.numel() and local["k"].numel()):
        return out, lse
    steps = torch.arange(lag, device=ends.device)
    places = stop + steps
    if whole.window is not None:
        places = torch.cat([first - lag + steps, places], 1)
    with (
        contextlib.nullcontext() if out.is_meta else torch.autocast(out.device.type, enabled=False)
    ):
        edge_out, edge_lse = _at_the_edges(whole, local["k"], keys, places, lse.dtype)
    return merge([out, edge_out], [lse, edge_lse])


def _at_the_edges(
    whole: SplitKArgs, k: Tensor, keys: _LocalKeys, places: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The plain formula over the keys that only some queries see, at `[B,n]` positions."""
    starts, ends = (bound[:, None] for bound in whole.key_range())
    inside = places.clamp(0, whole.capacity - 1)
    local = keys.before(inside)
    is_here = (keys.before(inside + 1) > local) & (places >= starts)
    last_seen = ends + torch.arange(-whole.q.shape[2], 0, device=ends.device)
    age = last_seen[:, :, None] - places[:, None]
    visible = is_here[:, None] & (age >= 0) & (age < (whole.window or math.inf))
    k = dequantized(keys.read(k, local), whole.k_scale, dtype).to(dtype)
    v = dequantized(keys.read(whole.v, local), whole.v_scale, dtype).to(dtype)
    bias = None if whole.bias is None else _at(whole.bias, inside)
    q = whole.q.to(dtype)
    return masked_attention(q, k, v, visible[:, None], whole.scale, bias, softcap=whole.softcap)


def merge_ranks(
    out: Tensor, lse: Tensor, groups: Sequence[dist.ProcessGroup]
) -> tuple[Tensor, Tensor]:
    """The result over all keys, with the same bits on every rank."""
    for group in groups:
        own = torch.cat([out, lse.unsqueeze(-1)], -1).contiguous()
        parts = [torch.empty_like(own) for _ in range(group.size())]
        dist.all_gather(parts, own.detach(), group)
        # Each rank gets the whole upstream gradient, so its own part's needs no collective.
        parts[group.rank()] = own
        out, lse = merge([part[..., :-1] for part in parts], [part[..., -1] for part in parts])
    return out, lse
