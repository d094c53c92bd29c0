"""Decoding: a few queries against a long, padded or paged, cache."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch._contract import checks
from attn_dispatch._contract.kernel import Result, Upstream
from attn_dispatch._contract.spec import OpSpec, TensorArg
from attn_dispatch._contract.tensors import accumulation_dtype, unexpanded
from attn_dispatch.ops._formula import masked_attention, query_rows

FP8 = torch.float8_e4m3fn


class SplitKArgs(NamedTuple):
    """The arguments of `split_k` as a kernel gets them."""

    q: Tensor
    k: Tensor
    v: Tensor
    kv_lens: Tensor | None
    kv_starts: Tensor | None
    page_table: Tensor | None
    causal: bool
    num_splits: int | None
    scale: float
    window: int | None = None
    """From 1 to 2**31 - 1, and only with `causal`."""
    softcap: float | None = None
    bias: Tensor | None = None
    """4-D, broadcasting to `[B,H,Sq,capacity]`. It may hold NaN where a key is not seen."""
    sinks: Tensor | None = None
    """`[H]`, of any stride. Like `bias`, it has any float dtype and may hold `-inf`."""
    k_scale: Tensor | float | None = None
    """Only with an fp8 cache: None, a float, or a contiguous fp32 tensor `[1]` or `[Hkv]`."""
    # A number stays a float. A tensor for it would cost a launch in each call or, if it were kept,
    # could be freed while a CUDA graph still reads it.
    v_scale: Tensor | float | None = None

    @property
    def capacity(self) -> int:
        """The most keys that a row can hold."""
        return self.k.shape[2] * (1 if self.page_table is None else self.page_table.shape[1])

    def without_repeated_heads(self) -> "SplitKArgs":
        """The same forward, with a cache that was expanded over its heads cut back to one."""
        if self.k.shape[1] < 2 or self.k.stride(1) or self.v.stride(1):
            return self
        if any(isinstance(s, Tensor) and s.numel() > 1 for s in (self.k_scale, self.v_scale)):
            return self
        return self._replace(k=self.k[:, :1], v=self.v[:, :1])

    def key_range(self) -> tuple[Tensor, Tensor]:
        """Each row's first key and its end, clamped into the cache: two int64 `[B]` tensors.

        Keys before the window of the first query are left out.
        """
        zeros = torch.zeros(self.q.shape[0], dtype=torch.long, device=self.q.device)
        starts = zeros if self.kv_starts is None else self.kv_starts.long()
        ends = zeros + self.capacity if self.kv_lens is None else self.kv_lens.long()
        starts, ends = starts.clamp(0, self.capacity), ends.clamp(0, self.capacity)
        if self.window is not None:
            starts = torch.maximum(starts, ends - (self.q.shape[2] - 1 + self.window))
        return starts, ends


def _check_cache(k: Tensor, v: Tensor, **scales: Tensor | float | None) -> None:
    if k.dtype != v.dtype:
        fix = "Keys and values are in fp8 together, or not at all."
        raise checks.wrong("v", f"has dtype {v.dtype}", f"{k.dtype}, as `k` has", fix)
    for name, scale in scales.items():
        if scale is not None and k.dtype != FP8:
            raise checks.wrong(name, f"came with a cache in {k.dtype}", f"one in {FP8}, or None")
        if isinstance(scale, Tensor) and tuple(scale.shape) not in ((), (1,), (k.shape[1],)):
            raise checks.wrong_shape(name, scale, f"[] or [Hkv] = [{k.shape[1]}]")


def _check_logits(args: SplitKArgs) -> None:
    scores = [*args.q.shape[:3], args.capacity]
    if args.bias is not None and not checks.broadcasts(args.bias.shape, scores):
        fix = "It spans the whole cache, or all of a row's pages, whatever `kv_lens` holds."
        expected = f"one that broadcasts to [B,H,Sq,keys] = {scores}"
        raise checks.wrong_shape("bias", args.bias, expected, fix)
    if args.sinks is not None:
        checks.expect_shape("sinks", args.sinks, "[H]", scores[1:2], "Give one per query head.")


def normalize(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    kv_lens: Tensor | None = None,
    kv_starts: Tensor | None = None,
    page_table: Tensor | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    num_splits: int | None = None,
    scale: float | None = None,
) -> SplitKArgs:
    checks.check_qkv(q, k, v, paged=page_table is not None, any_value_size=True)
    _check_cache(k, v, k_scale=k_scale, v_scale=v_scale)
    for name, lengths in (("kv_lens", kv_lens), ("kv_starts", kv_starts)):
        if lengths is not None:
            checks.expect_shape(name, lengths, "[B]", q.shape[:1], "Give one value per row.")
    if page_table is not None and (page_table.ndim != 2 or page_table.shape[0] != q.shape[0]):
        raise checks.wrong_shape("page_table", page_table, f"[B,max_pages] with B = {q.shape[0]}")
    if num_splits is not None:
        num_splits = checks.integer("num_splits", num_splits, 1, saturates=True)
    causal, scale = checks.flag("causal", causal), checks.resolve_scale(scale, q)
    if window is not None:
        window = checks.integer("window", window, 1, saturates=True)
        if not causal:
            fix = "A window ends at its query. `kv_starts` gives all queries the same keys."
            raise checks.wrong("window", "came with `causal=False`", "`causal=True`, or None", fix)
    softcap = checks.resolve_softcap(softcap)
    plain = q, k, v, kv_lens, kv_starts, page_table, causal, num_splits, scale
    args = SplitKArgs(*plain, window, softcap, bias, sinks, k_scale, v_scale)
    _check_logits(args)
    return args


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
        if args.window is not None:
            ends = args.capacity if lens is None else lens.long()[:, None]
            used &= first + args.k.shape[2] > ends - (args.q.shape[2] - 1 + args.window)
        checks.check_range("page_table", table[used], args.k.shape[0] - 1, "the pages of `k`")


def visible(args: SplitKArgs, rows: Tensor) -> Tensor:
    starts, ends = (bound.view(-1, 1, 1, 1) for bound in args.key_range())
    keys = torch.arange(args.capacity, device=rows.device)
    last = ends - args.q.shape[2] + rows[:, None] if args.causal else ends - 1 + 0 * rows[:, None]
    if args.window is not None:
        starts = torch.maximum(starts, last - args.window + 1)
    return (starts <= keys) & (keys <= last)


def dequantized(cache: Tensor, scale: Tensor | float | None, dtype: torch.dtype) -> Tensor:
    if cache.dtype != FP8:
        return cache
    factor = scale[:, None, None] if isinstance(scale, Tensor) else 1 if scale is None else scale
    return (cache.to(accumulation_dtype(dtype)) * factor).to(dtype)


def dense(args: SplitKArgs, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
    q, bias, rows = args.q, args.bias, query_rows(args.q, rows)
    k, v = dequantized(args.k, args.k_scale, q.dtype), dequantized(args.v, args.v_scale, q.dtype)
    if args.page_table is not None:
        pages = args.page_table.clamp(0, k.shape[0] - 1)
        k, v = (cache[pages].transpose(1, 2).flatten(2, 3) for cache in (k, v))
    if bias is not None and bias.shape[2] > 1:
        bias = bias[:, :, rows]
    seen, softcap, sinks = visible(args, rows), args.softcap, args.sinks
    return masked_attention(
        q[:, :, rows], k, v, seen, args.scale, bias, softcap=softcap, sinks=sinks
    )


def _empty_forward(args: SplitKArgs, result: Result) -> None:
    if args.sinks is not None:
        result.lse.copy_(args.sinks[:, None])


def _empty_backward(
    args: SplitKArgs, result: Result, upstream: Upstream, grads: Mapping[str, Tensor]
) -> None:
    if args.sinks is None or "sinks" not in grads:
        return
    dtype = result.lse.dtype
    sinks = args.sinks.to(dtype)[:, None]
    weights = (sinks - result.lse).exp().masked_fill(sinks == -math.inf, 0)
    means = (result.out.to(dtype) * upstream.out.to(dtype)).sum(-1)
    grad_lse = 0 if upstream.lse is None else upstream.lse
    grads["sinks"].copy_((weights * (grad_lse - means)).sum((0, 2)))


def _out_shape(values: Mapping[str, Tensor]) -> tuple[int, ...]:
    """A traced call is validated only when it runs, so `v` may be anything here."""
    return (*values["q"].shape[:-1], *values.get("v", values["q"]).shape[-1:])


def flops(args: SplitKArgs) -> int:
    _, heads, _, head_size = args.q.shape
    starts, ends = (bound[:, None] for bound in args.key_range())
    ends = ends - query_rows(args.q, None) * args.causal  # The last query comes first.
    pairs = int((ends - starts).clamp(0, args.window).sum())
    return 2 * (head_size + args.v.shape[3]) * heads * pairs


def moved_bytes(args: SplitKArgs) -> int:
    starts, ends = args.key_range()
    keys = int((ends - starts).clamp(min=0).sum())
    queries = args.q.shape[:3].numel() * args.q.element_size()
    cache = keys * args.without_repeated_heads().k.shape[1] * args.k.element_size()
    total = (queries + cache) * (args.q.shape[3] + args.v.shape[3])
    if args.bias is not None:
        bias = unexpanded(args.bias)
        read = min(bias.numel(), keys * bias.shape[1] * bias.shape[2])
        total += read * bias.element_size()
    return total


SPEC = OpSpec(
    name="split_k",
    tensors=(
        TensorArg("q"),
        *(TensorArg(name, quantized=(FP8,)) for name in "kv"),
        *(TensorArg(name, "index") for name in ("kv_lens", "kv_starts", "page_table")),
        TensorArg("bias", "bias", 4),
        TensorArg("sinks", "bias"),
        *(TensorArg(name, "factor", 1) for name in ("k_scale", "v_scale")),
    ),
    normalize=normalize,
    check_values=check_values,
    out_shape=_out_shape,
    is_empty=lambda args: not (args.capacity and args.k.numel()),
    empty_forward=_empty_forward,
    empty_backward=_empty_backward,
    traits={
        "fp8_cache": lambda args: args.k.dtype == FP8,
        "value_head_size": lambda args: args.v.shape[3] != args.q.shape[3],
    },
    dense=dense,
    visible=visible,
    flops=flops,
    bytes=moved_bytes,
)
