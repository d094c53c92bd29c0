"""sliding_tile: a window is a box in a 3-D array of tokens, and the walk covers it with bricks.

In raster order the array is the canvas. In tile order it is `[tiles, tiles, tiles * volume]`, with
tiles of `(1, 1, volume)`, so the same code serves both. The text is a second walk.
"""

# mypy: allow-untyped-defs

from __future__ import annotations

import functools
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
from attn_dispatch_triton.tiled import full_windows
from attn_dispatch_triton.tiled.driver import (
    Describe,
    Pass,
    Tables,
    TokenView,
    run_backward,
    run_forward,
)
from attn_dispatch_triton.tiled.schedule import Rows, Visit, revealed, schedule_for
from attn_dispatch_triton.tiled.tiling import Stage, Tiling, choose_tiling

# The brick must not depend on the windows, or new ones would recompile. It is chosen for this one.
TYPICAL_WINDOW = 3
TEXT_STEP = 32
ALL_REGISTERS = 255
# In place of a window's sizes: another launch computes this head.
ELSEWHERE = tl.constexpr(0)


class Layout(NamedTuple):
    shape: Any
    tile: Any
    brick_bits: Any  # base-2 logarithms of the brick's sides
    video_start: Any
    text_start: Any
    text: Any
    text_len_stride: Any


class Place(NamedTuple):
    """What a program owns: rows of the text, or of a box in the array, in row-major order."""

    is_text: Any
    at: Any  # the coordinates of its tile
    window: Any
    origin: Any
    extent: Any
    first: Any
    end: Any  # of all the rows there; a program that starts at or past it has nothing to do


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
def _window_start(at, window, count):
    return tl.minimum(tl.maximum(at - window // 2, 0), count - window)


@triton.jit
def _alike(S: tl.constexpr, at, window, count):
    """The first and the number of the tiles on one axis that have the same walk as `at`.

    Queries near a border do, since their windows shift inward.
    """
    if S.pools_tiles:
        start = _window_start(at, window, count)
        low = tl.where(start == 0, 0, start + window // 2)
        return low, tl.where(start == count - window, count, start + window // 2 + 1) - low
    else:
        return at, 1


@triton.jit
def _place(S: tl.constexpr, layout, tables, head, tile):
    shape, sides = layout.shape, layout.tile
    window = [tl.load(tables[0] + 3 * head + a) for a in (0, 1, 2)]
    counts = [tl.cdiv(shape[a], sides[a]) for a in (0, 1, 2)]
    # Text comes first, because its walks are the longest.
    index = tile - tl.cdiv(layout.text, S.rows)
    is_text = index < 0
    index = tl.maximum(index, 0)
    per_tile = tl.cdiv(sides[0] * sides[1] * sides[2], S.rows)
    part, index = index % per_tile, index // per_tile
    at = (index // counts[2] // counts[1], index // counts[2] % counts[1], index % counts[2])

    # Tiles with one walk pool their tokens and their programs, so only one program is part empty.
    pool = [_alike(S, at[a], window[a], counts[a]) for a in (0, 1, 2)]
    origin = [pool[a][0] * sides[a] for a in (0, 1, 2)]
    extent = [tl.minimum(pool[a][1] * sides[a], shape[a] - origin[a]) for a in (0, 1, 2)]
    within = [at[a] - pool[a][0] for a in (0, 1, 2)]
    part += ((within[0] * pool[1][1] + within[1]) * pool[2][1] + within[2]) * per_tile
    tokens = tl.where(is_text, layout.text, extent[0] * extent[1] * extent[2])
    first = tl.minimum(tl.where(is_text, tile, part), tl.cdiv(tokens, S.rows)) * S.rows
    end = tl.where(window[0] == ELSEWHERE, 0, tokens)
    return Place(is_text, at, window, origin, extent, first, end)


@triton.jit
def _own(S: tl.constexpr, geometry, tables, batch, head, tile):
    layout = _layout(geometry)
    place = _place(S, layout, tables, head, tile)
    origin, extent = place.origin, place.extent
    row = place.first + tl.arange(0, S.rows)
    t = origin[0] + row // extent[2] // extent[1]
    h = origin[1] + row // extent[2] % extent[1]
    w = origin[2] + row % extent[2]
    in_video = (t * layout.shape[1] + h) * layout.shape[2] + w
    token = tl.where(place.is_text, layout.text_start + row, layout.video_start + in_video)
    exists = row < place.end
    valid = exists
    if S.transposed:
        valid &= ~place.is_text | (row < _valid_text(layout, tables, batch))
    return Rows(token, exists, valid, tl.full((), -1, tl.int32))


@triton.jit
def _reach(S: tl.constexpr, size, side, at, window, is_text):
    """The tokens of one axis that the tile `at` sees or, when transposed, is seen by."""
    count = tl.cdiv(size, side)
    if S.transposed:
        low = tl.where(at < window, 0, at - window + 1 + window // 2)
        high = tl.where(at >= count - window, count, at + window // 2 + 1)
    else:
        low = _window_start(at, window, count)
        high = low + window
    return tl.where(is_text, 0, low * side), tl.where(is_text, size, tl.minimum(high * side, size))


@triton.jit
def _start(S: tl.constexpr, geometry, tables, batch, head, tile):
    layout = _layout(geometry)
    place = _place(S, layout, tables, head, tile)
    reach = [
        _reach(S, layout.shape[a], layout.tile[a], place.at[a], place.window[a], place.is_text)
        for a in (0, 1, 2)
    ]
    low, high, bits = [r[0] for r in reach], [r[1] for r in reach], layout.brick_bits
    bricks = [(high[a] - low[a] + (1 << bits[a]) - 1) >> bits[a] for a in (0, 1, 2)]
    steps = tl.where(place.first < place.end, bricks[0] * bricks[1] * bricks[2], 0)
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
    place = _place(S, layout, tables, head, tile)
    steps = tl.where(place.first < place.end, tl.cdiv(text, S.step), 0)
    return steps, layout.text_start + text, layout.text_start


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


def _with_all_registers(problem: Problem, stage: Stage, tiling: Tiling) -> Tiling:
    """Left to choose for a kernel that must spill, ptxas can settle on as few as 32."""
    spills = stage is not Stage.FORWARD and problem.head_size > 64 and not tiling.descriptors
    if spills and tiling.registers is None and problem.device.vendor == "nvidia":
        return tiling._replace(registers=ALL_REGISTERS)
    return tiling


def _pass(problem: Problem, stage: Stage, args: SlidingTileArgs, span: int) -> Pass:
    shape, tile = _as_array(args)
    tiling = _with_all_registers(problem, stage, choose_tiling(problem, stage, span))
    # Narrow heads run under a tight cap on registers, which pooled rows would spill.
    pools = stage is not Stage.KEYS and problem.head_size > 32
    bits = _brick_bits(args, tiling.step)
    text = args.text_tokens
    per_entry = args.text_len is not None and args.text_len.shape[0] > 1
    per_tile = -(-math.prod(tile) // tiling.rows)
    brick = tuple(1 << b for b in bits)
    view = TokenView(shape, (shape[1] * shape[2], shape[2], 1), brick, args.video_start)
    # Loads through pointers need more registers, which a step of full size would not leave.
    text_tiling = tiling._replace(step=min(tiling.step, TEXT_STEP))
    schedule = functools.partial(schedule_for, stage, own=_own, pools_tiles=pools)
    then = schedule(text_tiling, start=_start_text, visit=_visit_text)
    return Pass(
        schedule(tiling, start=_start, visit=_visit, then=then),
        tiling,
        tiles=-(-text // tiling.rows) + math.prod(args.tile_counts) * per_tile,
        geometry=(*shape, *tile, *bits, args.video_start, args.text_start, text, per_entry),
        view=view if tiling.descriptors else None,
    )


def _span(args: SlidingTileArgs) -> int:
    return math.prod(_as_array(args)[1])


def _describe_tiles(problem: Problem, stage: Stage) -> Pass:
    return _pass(problem, stage, problem.args, _span(problem.args))


def _describe_plain(problem: Problem, stage: Stage) -> Pass:
    span = full_windows.WIDEST_SPAN
    # Without descriptors the widest tiling is no sure gain.
    descriptors = choose_tiling(problem, stage, span).descriptors
    if problem.args.video_tokens < full_windows.LONG_RUN or not descriptors:
        span = _span(problem.args)
    return _pass(problem, stage, full_windows.as_one_tile(problem.args), span)


def _brick_padding(problem: Problem) -> int:
    """How many more slots than tokens there are in the bricks that cover the canvas."""
    args: SlidingTileArgs = problem.args
    bits = _brick_bits(args, choose_tiling(problem, Stage.FORWARD, _span(args)).step)
    axes = zip(_as_array(args)[0], bits, strict=True)
    return math.prod(size + -size % (1 << b) for size, b in axes) - args.video_tokens


def _launches(problem: Problem, together: int) -> list[tuple[Describe, list[int]]]:
    """The plain heads' launch and the others', where there are any, each with its windows."""
    key = _launches, together
    if key not in problem.memo:
        plain = full_windows.plain_heads(problem, together, _brick_padding(problem))
        elsewhere = (ELSEWHERE.value,) * 3
        heads = list(zip(plain, problem.args.window, strict=True))
        windows = {
            _describe_plain: [(1, 1, 1) if is_plain else elsewhere for is_plain in plain],
            _describe_tiles: [elsewhere if is_plain else window for is_plain, window in heads],
        }
        problem.memo[key] = [
            (describe, list(itertools.chain.from_iterable(own)))
            for describe, own in windows.items()
            if set(own) != {elsewhere}
        ]
    launches: list[tuple[Describe, list[int]]] = problem.memo[key]
    return launches


def _tables(args: SlidingTileArgs, windows: list[int]) -> Tables:
    """The windows, and the text lengths as contiguous int32."""
    text = args.text_tokens
    if args.text_len is None:
        # Four entries in front keep the windows aligned, and save a second transfer.
        both = device_constant([text] * 4 + windows, args.q.device)
        return both[4:], both
    lengths = args.text_len
    if lengths.dtype != torch.int32:
        lengths = lengths.clamp(0, text).int()
    return device_constant(windows, args.q.device), aligned(lengths)


def forward(problem: Problem, args: SlidingTileArgs, result: Result) -> None:
    for describe, windows in _launches(problem, 1):
        run_forward(problem, args, result, describe, _tables(args, windows))


def backward(
    problem: Problem,
    args: SlidingTileArgs,
    result: Result,
    upstream: Upstream,
    grads: Mapping[str, Tensor],
) -> None:
    # One program sums a key's gradient over its group of query heads.
    for describe, windows in _launches(problem, args.q.shape[1] // args.k.shape[1]):
        tables = dict.fromkeys(Stage, _tables(args, windows))
        run_backward(problem, args, result, upstream, grads, describe, tables.__getitem__)
