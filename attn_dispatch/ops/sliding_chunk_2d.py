"""Image attention between neighbouring chunks of a grid, with global tokens."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch._contract import checks
from attn_dispatch._contract.spec import OpSpec, TensorArg
from attn_dispatch.ops._formula import masked_attention, qkv_bytes, query_rows


class SlidingChunk2dArgs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    rel_bias: Tensor | None
    global_bias: Tensor | None
    grid: tuple[int, ...]
    window: int
    mode: str
    num_global: int
    scale: float


def normalize(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    grid: Sequence[int],
    window: int,
    mode: str = "chunk",
    num_global: int = 0,
    rel_bias: Tensor | None = None,
    global_bias: Tensor | None = None,
    scale: float | None = None,
) -> SlidingChunk2dArgs:
    checks.check_self_attention(q, k, v)
    grid, window = (
        checks.sizes("grid", grid, 2),
        checks.integer("window", window, 1, saturates=True),
    )
    mode = checks.one_of("mode", mode, ("chunk", "exact", "cyclic"))
    num_global = checks.integer("num_global", num_global, 0)
    heads, length = q.shape[1:3]
    if length != num_global + math.prod(grid):
        expected = f"`num_global` + nx * ny = {num_global} + {grid[0]} * {grid[1]}"
        raise checks.wrong("q", f"has {length} tokens", expected)
    if mode == "cyclic" and any(size % window or size < 3 * window for size in grid):
        expected = f"one that cuts `grid` = {grid} into 3 or more whole chunks an axis"
        raise checks.wrong("window", f"is {window}", expected, 'mode="chunk" takes any.')
    if rel_bias is not None:
        span = 4 * window - 1
        checks.expect_shape("rel_bias", rel_bias, "[H,4w-1,4w-1]", (heads, span, span))
    if global_bias is not None:
        checks.expect_shape("global_bias", global_bias, "[H,num_global]", (heads, num_global))
    scale = checks.resolve_scale(scale, q)
    return SlidingChunk2dArgs(q, k, v, rel_bias, global_bias, grid, window, mode, num_global, scale)


def _axis_relation(
    args: SlidingChunk2dArgs, size: int, x: Tensor, other: Tensor
) -> tuple[Tensor, Tensor]:
    """Whether `x` sees `other` on an axis of `size`, and their offset before any wrapping."""
    w = args.window
    if args.mode == "exact":
        return (x - other).abs() <= w, x - other
    chunks_apart = x // w - other // w
    if args.mode == "cyclic":
        chunks_apart = (chunks_apart + 1) % (size // w) - 1
    return chunks_apart.abs() <= 1, chunks_apart * w + x % w - other % w


def _relations(args: SlidingChunk2dArgs, rows: Tensor, keys: Tensor) -> list[tuple[Tensor, Tensor]]:
    nx, ny = args.grid
    rows, keys = rows - args.num_global, keys - args.num_global
    return [
        _axis_relation(args, nx, rows // ny, keys // ny),
        _axis_relation(args, ny, rows % ny, keys % ny),
    ]


def sees(args: SlidingChunk2dArgs, rows: Tensor, keys: Tensor) -> Tensor:
    """Whether each query token sees each key token; the two broadcast."""
    (near_x, _), (near_y, _) = _relations(args, rows, keys)
    return (near_x & near_y) | (rows < args.num_global) | (keys < args.num_global)


def bias_table(args: SlidingChunk2dArgs, dtype: torch.dtype) -> Tensor:
    """Per head: the flattened `rel_bias`, then `global_bias`, then a 0 for global queries."""
    widths = ((4 * args.window - 1) ** 2, args.num_global, 1)
    parts = [
        args.q.new_zeros(args.q.shape[1], width, dtype=dtype) if bias is None else bias.flatten(1)
        for bias, width in zip((args.rel_bias, args.global_bias, None), widths, strict=True)
    ]
    return torch.cat([part.to(dtype) for part in parts], 1)


def bias_index(args: SlidingChunk2dArgs, rows: Tensor, keys: Tensor) -> Tensor:
    """The column of `bias_table` for each pair of tokens that see each other."""
    reach = 2 * args.window - 1
    span = 2 * reach + 1
    dx, dy = (offset.clamp(-reach, reach) + reach for _, offset in _relations(args, rows, keys))
    index = torch.where(keys < args.num_global, span * span + keys, dx * span + dy)
    return torch.where(rows < args.num_global, span * span + args.num_global, index)


def visible(args: SlidingChunk2dArgs, rows: Tensor) -> Tensor:
    return sees(args, rows[:, None], torch.arange(args.k.shape[2], device=rows.device))[None, None]


def dense(args: SlidingChunk2dArgs, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
    rows, bias = query_rows(args.q, rows), None
    if args.rel_bias is not None or args.global_bias is not None:
        keys = torch.arange(args.k.shape[2], device=rows.device)
        bias = bias_table(args, args.q.dtype)[:, bias_index(args, rows[:, None], keys)]
    q = args.q[:, :, rows]
    return masked_attention(q, args.k, args.v, visible(args, rows), args.scale, bias)


def flops(args: SlidingChunk2dArgs) -> int:
    batch, heads, length, head_size = args.q.shape
    within_grid = 1
    for size in args.grid:
        x = torch.arange(size, device="cpu")
        within_grid *= int(_axis_relation(args, size, x[:, None], x)[0].sum())
    with_global = length**2 - math.prod(args.grid) ** 2
    return 4 * head_size * batch * heads * (within_grid + with_global)


def describe(args: SlidingChunk2dArgs) -> str:
    image = f"{math.prod(args.grid):,} image tokens ({args.grid[0]}x{args.grid[1]})"
    return f"{args.num_global:,} global, then {image}" if args.num_global else image


SPEC = OpSpec(
    name="sliding_chunk_2d",
    tensors=(
        *map(TensorArg, "qkv"),
        TensorArg("rel_bias", "bias"),
        TensorArg("global_bias", "bias"),
    ),
    normalize=normalize,
    dense=dense,
    visible=visible,
    flops=flops,
    bytes=qkv_bytes,
    describe=describe,
)
