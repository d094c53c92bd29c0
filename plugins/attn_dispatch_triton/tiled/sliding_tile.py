"""sliding_tile: a window is a box in a 3-D array of tokens, and the walk covers it with bricks.

In raster order the array is the canvas. In tile order it is `[tiles, tiles, tiles * volume]`, with
tiles of `(1, 1, volume)`, so the same code serves both. The text is a second walk.
"""

# mypy: allow-untyped-defs

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.plugin import Problem, Result, SlidingTileArgs, Upstream, device_constant
from attn_dispatch_triton.launch import aligned
from attn_dispatch_triton.tiled.driver import Pass, Tables, TokenView, run_backward, run_forward
from attn_dispatch_triton.tiled.schedule import Rows, Visit, revealed, schedule_for
from attn_dispatch_triton.tiled.tiling import Stage, choose_tiling

# The brick must not depend on the windows, or new ones would recompile. It is chosen for this one.
TYPICAL_WINDOW = 3
TEXT_STEP = 32


class Layout(NamedTuple):
    shape: Any
    tile: Any
    brick_bits: Any  # base-2 logarithms of the brick's sides
    video_start: Any
    text_start: Any
    text: Any
    text_len_stride: Any


class Box(NamedTuple):
    """The constants of a walk."""

    low: Any
    high: Any
    brick_bits: Any
    pitch: Any  # tokens between neighbours on the first two axes
    origin: Any  # the number of the array's first token


@triton.jit
def _layout(geometry):
    g = revealed(geometry)
    shape, tile, brick_bits = (g[0], g[1], g[2]), (g[3], g[4], g[5]), (g[6], g[7], g[8])
    return Layout(shape, tile, brick_bits, g[9], g[10], g[11], g[12])


@triton.jit
def _valid_text(layout, tables, batch):
    stated = tl.load(tables[1] + batch.to(tl.int64) * layout.text_len_stride)
    return tl.minimum(tl.maximum(stated, 0), layout.text)


@triton.jit
def _place(S: tl.constexpr, layout, tile):
    """Whether a program owns text, its tile's coordinates and sides, and its first row there."""
    shape, sides = layout.shape, layout.tile
    # Text comes first, because its walks are the longest.
    index = tile - tl.cdiv(layout.text, S.rows)
    is_text = index < 0
    per_tile = tl.cdiv(sides[0] * sides[1] * sides[2], S.rows)
    first = tl.where(is_text, tile, index % per_tile) * S.rows
    index = tl.maximum(index, 0) // per_tile
    high, wide = tl.cdiv(shape[1], sides[1]), tl.cdiv(shape[2], sides[2])
    at = (index // wide // high, index // wide % high, index % wide)
    extent = [tl.minimum(sides[a], shape[a] - at[a] * sides[a]) for a in (0, 1, 2)]
    return is_text, at, extent, first


@triton.jit
def _own(S: tl.constexpr, geometry, tables, batch, head, tile):
    layout = _layout(geometry)
    is_text, at, extent, first = _place(S, layout, tile)
    row = first + tl.arange(0, S.rows)
    t = at[0] * layout.tile[0] + row // extent[2] // extent[1]
    h = at[1] * layout.tile[1] + row // extent[2] % extent[1]
    w = at[2] * layout.tile[2] + row % extent[2]
    in_video = (t * layout.shape[1] + h) * layout.shape[2] + w
    token = tl.where(is_text, layout.text_start + row, layout.video_start + in_video)
    exists = row < tl.where(is_text, layout.text, extent[0] * extent[1] * extent[2])
    valid = exists
    if S.transposed:
        valid &= ~is_text | (row < _valid_text(layout, tables, batch))
    return Rows(token, exists, valid, tl.full((), -1, tl.int32))


@triton.jit
def _reach(S: tl.constexpr, size, side, at, window, is_text):
    """The tokens of one axis that the tile `at` sees or, when transposed, is seen by."""
    count = tl.cdiv(size, side)
    if S.transposed:
        low = tl.where(at < window, 0, at - window + 1 + window // 2)
        high = tl.where(at >= count - window, count, at + window // 2 + 1)
    else:
        low = tl.minimum(tl.maximum(at - window // 2, 0), count - window)
        high = low + window
    return tl.where(is_text, 0, low * side), tl.where(is_text, size, tl.minimum(high * side, size))


@triton.jit
def _start(S: tl.constexpr, geometry, tables, batch, head, tile):
    layout = _layout(geometry)
    is_text, at, extent, first = _place(S, layout, tile)
    windows = tables[0] + 3 * head
    reach = [
        _reach(S, layout.shape[a], layout.tile[a], at[a], tl.load(windows + a), is_text)
        for a in (0, 1, 2)
    ]
    low, high, bits = [r[0] for r in reach], [r[1] for r in reach], layout.brick_bits
    bricks = [(high[a] - low[a] + (1 << bits[a]) - 1) >> bits[a] for a in (0, 1, 2)]
    # A smaller tile at the canvas's edge can leave a program without rows.
    has_rows = is_text | (first < extent[0] * extent[1] * extent[2])
    steps = tl.where(has_rows, bricks[0] * bricks[1] * bricks[2], 0)
    pitch = (layout.shape[1] * layout.shape[2], layout.shape[2])
    return steps, Box(low, high, bits, pitch, layout.video_start), low


@triton.jit
def _visit(S: tl.constexpr, box, corner, step):
    bits, high = box.brick_bits, box.high
    t, h, w = corner
    sides = [1 << b for b in bits]
    # The masks below drop `step` again. Without it these coordinates would be hoisted out of the
    # loop, and take three registers for every score column that a thread holds.
    lane = step * S.step + tl.arange(0, S.step)
    dt = (lane >> (bits[1] + bits[2])) & (sides[0] - 1)
    dh = (lane >> bits[2]) & (sides[1] - 1)
    dw = lane & (sides[2] - 1)
    token = (t + dt) * box.pitch[0] + (h + dh) * box.pitch[1] + (box.origin + w) + dw
    valid = (dt < high[0] - t) & (dh < high[1] - h) & (dw < high[2] - w)

    t, h, w = t + sides[0], h + sides[1], w + sides[2]
    edge = (t > high[0]) | (h > high[1]) | (w > high[2])
    row_ends = w >= high[2]
    plane_ends = row_ends & (h >= high[1])
    following = (
        tl.where(plane_ends, t, corner[0]),
        tl.where(plane_ends, box.low[1], tl.where(row_ends, h, corner[1])),
        tl.where(row_ends, box.low[2], w),
    )
    return Visit(token, valid, edge, (corner[0], corner[1], corner[2]), following)


@triton.jit
def _start_text(S: tl.constexpr, geometry, tables, batch, head, tile):
    layout = _layout(geometry)
    # Padded text queries attend like any other, so keys are seen by all of the text.
    text = layout.text if S.transposed else _valid_text(layout, tables, batch)
    return tl.cdiv(text, S.step), layout.text_start + text, layout.text_start


@triton.jit
def _visit_text(S: tl.constexpr, end, first, step):
    token = first + tl.arange(0, S.step)
    return Visit(token, token < end, first + S.step > end, (first,), first + S.step)


def _as_array(args: SlidingTileArgs) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape of the video's token array, and of a tile in it."""
    if args.order == "raster":
        return args.canvas, tuple(map(min, args.tile, args.canvas))
    volume = math.prod(args.tile)
    deep, high, wide = args.tile_counts
    return (deep, high, wide * volume), (1, 1, volume)


def _brick_bits(args: SlidingTileArgs, step: int) -> tuple[int, ...]:
    """The brick of `step` tokens that covers a typical window in the fewest steps."""
    total = step.bit_length() - 1
    if args.order == "tile":
        return 0, 0, total

    def steps(bits: tuple[int, ...], window: int) -> int:
        axes = zip(args.canvas, args.tile, bits, strict=True)
        return math.prod(
            -(-(window * side if side < size else size) // 2**b) for size, side, b in axes
        )

    candidates = (b for b in itertools.product(range(total + 1), repeat=3) if sum(b) == total)
    return min(candidates, key=lambda b: (steps(b, TYPICAL_WINDOW), steps(b, 1), -b[2]))


def _describe(problem: Problem, stage: Stage) -> Pass:
    args: SlidingTileArgs = problem.args
    shape, tile = _as_array(args)
    tiling = choose_tiling(problem, stage, math.prod(tile))
    bits = _brick_bits(args, tiling.step)
    text = args.text_tokens
    per_entry = args.text_len is not None and args.text_len.shape[0] > 1
    per_tile = -(-math.prod(tile) // tiling.rows)
    brick = tuple(1 << b for b in bits)
    view = TokenView(shape, (shape[1] * shape[2], shape[2], 1), brick, args.video_start)
    # Loads through pointers need more registers, which a step of full size would not leave.
    text_tiling = tiling._replace(step=min(tiling.step, TEXT_STEP))
    then = schedule_for(stage, text_tiling, own=_own, start=_start_text, visit=_visit_text)
    return Pass(
        schedule_for(stage, tiling, own=_own, start=_start, visit=_visit, then=then),
        tiling,
        tiles=-(-text // tiling.rows) + math.prod(args.tile_counts) * per_tile,
        geometry=(*shape, *tile, *bits, args.video_start, args.text_start, text, per_entry),
        view=view if tiling.descriptors else None,
    )


def _tables(args: SlidingTileArgs) -> Tables:
    """The windows, and the text lengths as contiguous int32."""
    text = args.text_tokens
    sizes = list(itertools.chain.from_iterable(args.window))
    if args.text_len is None:
        # Four entries in front keep the windows aligned, and save a second transfer.
        both = device_constant([text] * 4 + sizes, args.q.device)
        return both[4:], both
    lengths = args.text_len
    if lengths.dtype != torch.int32:
        lengths = lengths.clamp(0, text).int()
    return device_constant(sizes, args.q.device), aligned(lengths)


def forward(problem: Problem, args: SlidingTileArgs, result: Result) -> None:
    run_forward(problem, args, result, _describe, _tables(args))


def backward(
    problem: Problem,
    args: SlidingTileArgs,
    result: Result,
    upstream: Upstream,
    grads: Mapping[str, Tensor],
) -> None:
    tables = _tables(args)
    run_backward(problem, args, result, upstream, grads, _describe, lambda _: tables)
