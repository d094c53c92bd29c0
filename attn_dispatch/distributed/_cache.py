"""split_k over a cache of which each rank holds a part. Only results travel."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from attn_dispatch._runtime.dispatch import call
from attn_dispatch._runtime.merge import merge
from attn_dispatch.distributed._layout import Layout
from attn_dispatch.ops._formula import masked_attention
from attn_dispatch.ops.split_k import SplitKArgs


class _LocalKeys:
    """This rank's keys of each row, in order, as a cache of their own. Nothing synchronises."""

    def __init__(self, layout: Layout, page_table: Tensor | None) -> None:
        self.slots, self.page_size = layout.share("t"), max(layout.extents["t"], 1)
        self.page_table = None
        if page_table is not None:
            pages = layout.share("p")
            table = page_table.long() - pages.start
            here = (table >= 0) & (table < len(pages))
            first_those_here = here.byte().argsort(dim=1, descending=True, stable=True)
            self.page_table = table.gather(1, first_those_here).clamp(0, max(len(pages) - 1, 0))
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


def attend(layout: Layout, local: Mapping[str, Any], backend: Any) -> tuple[Tensor, Tensor]:
    """The output, in the LSE's dtype, and the LSE over this rank's keys."""
    # Lengths and pages refer to the whole cache, so they are checked and clamped against it.
    values = {**local, "k": layout.whole.problem.args.k}
    whole: SplitKArgs = layout.whole.args(tuple(values.values()))
    keys = _LocalKeys(layout, whole.page_table)
    starts, ends = (bound[:, None] for bound in whole.key_range())
    # A kernel aligns its causal mask to the end of the keys that it is given, which is the row's
    # end on one rank at most. So it gets only the keys that every query sees.
    lag = max(whole.q.shape[2] - 1, 0) if whole.causal else 0
    seen_by_all = {
        "kv_starts": None if whole.kv_starts is None else keys.before(starts)[:, 0],
        "kv_lens": keys.before(torch.maximum(ends - lag, starts))[:, 0],
        "page_table": keys.page_table,
        "causal": whole.causal and not lag,
        "return_lse": True,
    }
    out, lse = call("split_k", **{**local, **seen_by_all}, backend=backend)
    out = out.to(lse.dtype)
    if not (lag and whole.capacity and out.numel() and local["k"].numel()):
        return out, lse

    # The last `lag` keys, of which query i sees the first i, go through the plain formula.
    steps = torch.arange(lag + 1, device=ends.device)
    bounds = keys.before(torch.maximum(ends - lag + steps, starts).clamp(max=whole.capacity))
    is_here = bounds[:, 1:] > bounds[:, :-1]
    visible = is_here[:, None, None] & (steps[:-1] < steps[:, None])
    k, v = (keys.read(local[name], bounds[:, :-1]).to(lse.dtype) for name in "kv")
    with contextlib.nullcontext() if out.is_meta else torch.autocast(k.device.type, enabled=False):
        last_out, last_lse = masked_attention(whole.q.to(lse.dtype), k, v, visible, whole.scale)
    return merge([out, last_out], [lse, last_lse])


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
