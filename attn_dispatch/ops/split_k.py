"""Decoding: a few queries against a long, padded or paged, cache."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch._contract import checks
from attn_dispatch._contract.spec import OpSpec, TensorArg
from attn_dispatch.ops._formula import masked_attention, query_rows


class SplitKArgs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    kv_lens: Tensor | None
    kv_starts: Tensor | None
    page_table: Tensor | None
    causal: bool
    num_splits: int | None
    scale: float

    @property
    def capacity(self) -> int:
        """The most keys that a row can hold."""
        return self.k.shape[2] * (1 if self.page_table is None else self.page_table.shape[1])

    def without_repeated_heads(self) -> "SplitKArgs":
        """The same forward, with a cache that was expanded over its heads cut back to one."""
        if self.k.shape[1] > 1 and self.k.stride(1) == 0 and self.v.stride(1) == 0:
            return self._replace(k=self.k[:, :1], v=self.v[:, :1])
        return self

    def key_range(self) -> tuple[Tensor, Tensor]:
        """Each row's first key and its end, clamped into the cache: two int64 `[B]` tensors."""
        zeros = torch.zeros(self.q.shape[0], dtype=torch.long, device=self.q.device)
        starts = zeros if self.kv_starts is None else self.kv_starts.long()
        ends = zeros + self.capacity if self.kv_lens is None else self.kv_lens.long()
        return starts.clamp(0, self.capacity), ends.clamp(0, self.capacity)


def normalize(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    kv_lens: Tensor | None = None,
    kv_starts: Tensor | None = None,
    page_table: Tensor | None = None,
    causal: bool = True,
    num_splits: int | None = None,
    scale: float | None = None,
) -> SplitKArgs:
    checks.check_qkv(q, k, v, paged=page_table is not None)
    for name, lengths in (("kv_lens", kv_lens), ("kv_starts", kv_starts)):
        if lengths is not None:
            checks.expect_shape(name, lengths, "[B]", q.shape[:1], "Give one value per row.")
    if page_table is not None and (page_table.ndim != 2 or page_table.shape[0] != q.shape[0]):
        raise checks.wrong_shape("page_table", page_table, f"[B,max_pages] with B = {q.shape[0]}")
    if num_splits is not None:
        num_splits = checks.integer("num_splits", num_splits, 1, saturates=True)
    causal, scale = checks.flag("causal", causal), checks.resolve_scale(scale, q)
    return SplitKArgs(q, k, v, kv_lens, kv_starts, page_table, causal, num_splits, scale)


def check_values(args: SplitKArgs, names: Collection[str]) -> None:
    for name in ("kv_lens", "kv_starts"):
        if name in names:
            checks.check_range(name, getattr(args, name), args.capacity, "the size of the cache")
    lens, starts, table = args.kv_lens, args.kv_starts, args.page_table
    if any(t is not None and t.device.type != "cpu" for t in (lens, starts)):
        return  # The checks below relate tensors, and reading one from its device would sync.
    if lens is not None and starts is not None and bool((starts > lens).any()):
        row = int((starts > lens).nonzero()[0])
        raise checks.wrong(
            "kv_starts",
            f"is {int(starts[row])} in row {row}",
            f"at most that row's `kv_lens`, {int(lens[row])}",
            "`kv_lens` counts from the start of the cache, left padding included.",
        )
    if table is not None and "page_table" in names:
        first = torch.arange(table.shape[1], device="cpu") * args.k.shape[2]
        used = torch.ones_like(table, dtype=torch.bool)
        if lens is not None:
            used &= first < lens[:, None]
        if starts is not None:
            used &= first + args.k.shape[2] > starts[:, None]
        checks.check_range("page_table", table[used], args.k.shape[0] - 1, "the pages of `k`")


def visible(args: SplitKArgs, rows: Tensor) -> Tensor:
    starts, ends = (bound.view(-1, 1, 1, 1) for bound in args.key_range())
    keys = torch.arange(args.capacity, device=rows.device)
    last = ends - args.q.shape[2] + rows[:, None] if args.causal else ends - 1 + 0 * rows[:, None]
    return (starts <= keys) & (keys <= last)


def dense(args: SplitKArgs, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
    k, v, rows = args.k, args.v, query_rows(args.q, rows)
    if args.page_table is not None:
        pages = args.page_table.clamp(0, k.shape[0] - 1)
        k, v = (cache[pages].transpose(1, 2).flatten(2, 3) for cache in (k, v))
    return masked_attention(args.q[:, :, rows], k, v, visible(args, rows), args.scale)


def flops(args: SplitKArgs) -> int:
    _, heads, _, head_size = args.q.shape
    return 4 * head_size * heads * int(visible(args, query_rows(args.q, None)).sum())


def moved_bytes(args: SplitKArgs) -> int:
    starts, ends = args.key_range()
    keys = int((ends - starts).clamp(min=0).sum()) * args.without_repeated_heads().k.shape[1]
    return 2 * args.q.element_size() * (args.q.numel() + keys * args.q.shape[3])


SPEC = OpSpec(
    name="split_k",
    tensors=(
        *map(TensorArg, "qkv"),
        *(TensorArg(name, "index") for name in ("kv_lens", "kv_starts", "page_table")),
    ),
    normalize=normalize,
    check_values=check_values,
    is_empty=lambda args: not (args.capacity and args.k.numel()),
    dense=dense,
    visible=visible,
    flops=flops,
    bytes=moved_bytes,
)
