"""Image attention between neighbouring chunks of a grid, with global tokens."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch._contract import checks
from attn_dispatch._contract.spec import OpSpec, TensorArg
from attn_dispatch.ops._formula import masked_attention, qkv_bytes, query_rows


class SlidingChunk2dArgs(NamedTuple):
    """The arguments of `sliding_chunk_2d` as a kernel gets them."""

    q: Tensor
    k: Tensor
    v: Tensor
    rel_bias: Tensor | None
    global_bias: Tensor | None
    grid: tuple[int, ...]
    window: int
    """Cut to the longer side of the grid, unless it gives `rel_bias` its shape."""
    mode: str
    num_global: int
    scale: float
    neighbor: Tensor | None = None
    """`[2]`, on the host unless it was given on the device, where a kernel clamps it to -1..1."""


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
    neighbor: Tensor | Sequence[int] | None = None,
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
    else:
        window = min(window, max(grid))  # Every token then sees every other.
    if global_bias is not None:
        checks.expect_shape("global_bias", global_bias, "[H,num_global]", (heads, num_global))
    if neighbor is not None:
        if not isinstance(neighbor, Tensor):  # The benchmarks normalise real arguments.
            neighbor = torch.tensor(neighbor, device="cpu")
        checks.expect_shape("neighbor", neighbor, "(dx, dy)", (2,))
        if mode == "exact":
            expected = 'None, since mode="exact" has no chunks'
            raise checks.wrong("neighbor", "is given", expected, 'Use "chunk" or "cyclic".')
    scale = checks.resolve_scale(scale, q)
    return SlidingChunk2dArgs(
        q, k, v, rel_bias, global_bias, grid, window, mode, num_global, scale, neighbor
    )


def check_values(args: SlidingChunk2dArgs, names: Collection[str]) -> None:
    assert args.neighbor is not None
    offset = tuple(args.neighbor.tolist())
    if not all(-1 <= chunks <= 1 for chunks in offset):
        raise checks.wrong("neighbor", f"is {offset}", "(dx, dy) in chunks, each -1, 0 or 1")


def neighbor_offset(args: SlidingChunk2dArgs) -> tuple[Tensor, ...]:
    """The clamped `dx` and `dy`, as scalars that combine with tensors on the op's device."""
    assert args.neighbor is not None
    return args.neighbor.clamp(-1, 1).long().unbind()


def _chunks_apart(args: SlidingChunk2dArgs, size: int, x: Tensor, other: Tensor) -> Tensor:
    apart = x // args.window - other // args.window
    return (apart + 1) % (size // args.window) - 1 if args.mode == "cyclic" else apart


def _axis_relation(
    args: SlidingChunk2dArgs, size: int, x: Tensor, other: Tensor
) -> tuple[Tensor, Tensor]:
    """Whether `x` sees `other` on an axis of `size`, and their offset before any wrapping."""
    w = args.window
    if args.mode == "exact":
        return (x - other).abs() <= w, x - other
    chunks_apart = _chunks_apart(args, size, x, other)
    return chunks_apart.abs() <= 1, chunks_apart * w + x % w - other % w


def _axes(args: SlidingChunk2dArgs, rows: Tensor, keys: Tensor) -> list[tuple[int, Tensor, Tensor]]:
    """For each axis of the grid: its size, and the positions of `rows` and of `keys` on it."""
    nx, ny = args.grid
    rows, keys = rows - args.num_global, keys - args.num_global
    return [(nx, rows // ny, keys // ny), (ny, rows % ny, keys % ny)]


def _relations(args: SlidingChunk2dArgs, rows: Tensor, keys: Tensor) -> list[tuple[Tensor, Tensor]]:
    return [_axis_relation(args, *axis) for axis in _axes(args, rows, keys)]


def sees(args: SlidingChunk2dArgs, rows: Tensor, keys: Tensor) -> Tensor:
    """Whether each query token sees each key token; the two broadcast."""
    if args.neighbor is None:
        (near_x, _), (near_y, _) = _relations(args, rows, keys)
        near = near_x & near_y
    else:
        x, y = (-_chunks_apart(args, *axis) for axis in _axes(args, rows, keys))
        dx, dy = neighbor_offset(args)
        near = ((x == 0) & (y == 0)) | ((x == dx) & (y == dy))
    return near | (rows < args.num_global) | (keys < args.num_global)


def _reaches(args: SlidingChunk2dArgs, cropped: bool) -> list[int]:
    """The largest offset on each axis that has a column in `bias_table`."""
    reach = 0 if args.rel_bias is None else 2 * args.window - 1
    return [min(reach, size - 1) if cropped else reach for size in args.grid]


def crop_bias(args: SlidingChunk2dArgs, rel_bias: Tensor) -> Tensor:
    """A view of the offsets in `rel_bias`, or in its gradient, that occur on the grid."""
    centre = 2 * args.window - 1
    x, y = (slice(centre - reach, centre + reach + 1) for reach in _reaches(args, cropped=True))
    return rel_bias[:, x, y]


def bias_table(args: SlidingChunk2dArgs, dtype: torch.dtype, *, cropped: bool = False) -> Tensor:
    """Per head: the flattened `rel_bias` or one 0, then `global_bias`, then a 0 for global queries.

    A `cropped` table holds `crop_bias(args, rel_bias)`, so it is never much larger than the grid.
    """
    rel_bias = args.rel_bias
    if cropped and rel_bias is not None:
        rel_bias = crop_bias(args, rel_bias)
    biases, widths = (rel_bias, args.global_bias, None), (1, args.num_global, 1)
    parts = [
        args.q.new_zeros(args.q.shape[1], width, dtype=dtype) if bias is None else bias.flatten(1)
        for bias, width in zip(biases, widths, strict=True)
    ]
    return torch.cat([part.to(dtype) for part in parts], 1)


def bias_index(
    args: SlidingChunk2dArgs, rows: Tensor, keys: Tensor, *, cropped: bool = False
) -> Tensor:
    """The column of `bias_table` for each pair of tokens that see each other."""
    reaches = _reaches(args, cropped)
    height, width = (2 * reach + 1 for reach in reaches)
    dx, dy = (
        offset.clamp(-reach, reach) + reach
        for (_, offset), reach in zip(_relations(args, rows, keys), reaches, strict=True)
    )
    index = torch.where(keys < args.num_global, height * width + keys, dx * width + dy)
    return torch.where(rows < args.num_global, height * width + args.num_global, index)


def visible(args: SlidingChunk2dArgs, rows: Tensor) -> Tensor:
    return sees(args, rows[:, None], torch.arange(args.k.shape[2], device=rows.device))[None, None]


def dense(args: SlidingChunk2dArgs, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
    rows, bias = query_rows(args.q, rows), None
    if args.rel_bias is not None or args.global_bias is not None:
        keys = torch.arange(args.k.shape[2], device=rows.device)
        bias = bias_table(args, args.q.dtype, cropped=True)
        bias = bias[:, bias_index(args, rows[:, None], keys, cropped=True)]
    q = args.q[:, :, rows]
    return masked_attention(q, args.k, args.v, visible(args, rows), args.scale, bias)


def _axis_pairs(args: SlidingChunk2dArgs, size: int) -> int:
    """How many pairs of positions on an axis see each other."""
    w = args.window
    if args.mode == "cyclic":
        return 3 * w * size
    x = torch.arange(size, device="cpu")
    first, last = (x, x) if args.mode == "exact" else (x // w * w, x // w * w + w - 1)
    return int(((last + w).clamp(max=size - 1) - (first - w).clamp(min=0) + 1).sum())


def _chunk_pairs(args: SlidingChunk2dArgs, size: int, apart: int) -> int:
    """How many pairs of positions on an axis lie in chunks that are `apart`: -1, 0 or 1."""
    w = args.window
    if args.mode == "cyclic":
        return w * size
    whole, rest = divmod(size, w)
    if not apart:
        return whole * w * w + rest * rest
    return (whole - 1) * w * w + w * rest if whole else 0


def _grid_pairs(args: SlidingChunk2dArgs) -> int:
    if args.neighbor is None:
        return math.prod(_axis_pairs(args, size) for size in args.grid)
    nx, ny = args.grid
    offsets = {(0, 0), tuple(map(int, neighbor_offset(args)))}
    return sum(_chunk_pairs(args, nx, dx) * _chunk_pairs(args, ny, dy) for dx, dy in offsets)


def flops(args: SlidingChunk2dArgs) -> int:
    batch, heads, length, head_size = args.q.shape
    with_global = length**2 - math.prod(args.grid) ** 2
    return 4 * head_size * batch * heads * (_grid_pairs(args) + with_global)


def describe(args: SlidingChunk2dArgs) -> str:
    image = f"{math.prod(args.grid):,} image tokens ({args.grid[0]}x{args.grid[1]})"
    return f"{args.num_global:,} global, then {image}" if args.num_global else image


SPEC = OpSpec(
    name="sliding_chunk_2d",
    tensors=(
        *map(TensorArg, "qkv"),
        TensorArg("rel_bias", "bias"),
        TensorArg("global_bias", "bias"),
        TensorArg("neighbor", "index", stays_on_host=True),
    ),
    normalize=normalize,
    check_values=check_values,
    dense=dense,
    visible=visible,
    flops=flops,
    bytes=qkv_bytes,
    describe=describe,
)
