"""sliding_chunk_2d: a neighbourhood is a rectangle of the raster, packed densely into tiles.

The global tokens fill the slots that follow the rectangle. Their own walk, over the whole sequence,
is cut into parts that run side by side.
"""

# mypy: allow-untyped-defs

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.plugin import Problem, Result, SlidingChunk2dArgs, Upstream
from attn_dispatch_triton.tiled import chunk_bias, chunk_bias_gradient
from attn_dispatch_triton.tiled.chunk_window import centre, within_grid
from attn_dispatch_triton.tiled.driver import Pass, run_backward, run_forward
from attn_dispatch_triton.tiled.partials import MOST_PARTS
from attn_dispatch_triton.tiled.schedule import Rows, Visit, revealed, schedule_for
from attn_dispatch_triton.tiled.tiling import Stage, choose_tiling

NO_BIAS = tl.constexpr(0)
NEVER = tl.constexpr(2**31 - 1)
# A part of a global token's walk has about this many tokens: a few chunks' worth of work.
PART_TOKENS = 1024


class Grid(NamedTuple):
    nx: Any
    ny: Any
    window: Any
    cyclic: Any
    num_global: Any
    parts: Any
    part_tokens: Any
    per_chunk: Any  # programs
    table_stride: Any
    margin: Any


class Place(NamedTuple):
    """Where a program's rows lie."""

    is_global: Any
    part: Any
    x: Any  # the chunk's first position
    y: Any
    dx: Any  # [rows] positions within the chunk; global tokens form a single row
    dy: Any
    exists: Any
    pair: Any  # [rows] with a bias: dy of the first of a pair of rows, and which of the two this is
    second: Any


class Rectangle(NamedTuple):
    """The constants of a walk. Slot n is at row n // width and column n % width."""

    origin: Any
    area: Any
    slots: Any  # the area, and the global tokens after it
    width: Any
    reciprocal: Any  # of the width, in 32 fractional bits, rounded down
    grid: Any
    wrap: Any  # the first row and column that wrap around
    bias: Any  # what `_bias` needs, if the schedule has one


@triton.jit
def _grid(geometry):
    return Grid(*revealed(geometry))


@triton.jit
def _place(S: tl.constexpr, grid, tile):
    w = grid.window
    index = tile - grid.parts * tl.cdiv(grid.num_global, S.rows)
    is_global = index < 0
    parts = tl.maximum(grid.parts, 1)
    first = tl.where(is_global, tile // parts, index % grid.per_chunk) * S.rows
    chunk, chunks_y = tl.maximum(index, 0) // grid.per_chunk, tl.cdiv(grid.ny, w)
    x, y = chunk // chunks_y * w, chunk % chunks_y * w
    height = tl.where(is_global, 1, tl.minimum(w, grid.nx - x))
    width = tl.where(is_global, grid.num_global, tl.minimum(w, grid.ny - y))
    lane = tl.arange(0, S.rows)
    if S.bias is None:
        dx, dy = (first + lane) // width, (first + lane) % width
        pair, second = dy, dy
    else:
        # One thread holds rows i and i + 8. As neighbours on the grid, they get both their biases
        # from one load. Keys go backwards through the table, so their pairs do too.
        number = first // 2 + ((lane >> 4) << 3) + (lane & 7)
        dx, pair = number // tl.cdiv(width, 2), number % tl.cdiv(width, 2) * 2
        second = (lane >> 3) & 1
        dy = pair + (1 - second if S.transposed else second)
    exists = (dx < height) & (dy < width)
    return Place(
        is_global, tile % parts, x, y, tl.minimum(dx, height - 1), dy, exists, pair, second
    )


@triton.jit
def _own(S: tl.constexpr, geometry, tables, batch, head, tile):
    grid = _grid(geometry)
    place = _place(S, grid, tile)
    corner = tl.where(place.is_global, 0, grid.num_global + place.x * grid.ny + place.y)
    partial = tl.where(place.is_global, place.part * grid.num_global, -1)
    return Rows(corner + place.dx * grid.ny + place.dy, place.exists, place.exists, partial)


@triton.jit
def _neighbours(grid, at, size):
    """On one axis: where the neighbourhood starts before and after wrapping, and its length."""
    low = tl.where(grid.cyclic != 0, at - grid.window, tl.maximum(at - grid.window, 0))
    high = at + 2 * grid.window
    high = tl.where(grid.cyclic != 0, high, tl.minimum(high, size))
    return low, tl.where(low < 0, low + size, low), high - low


@triton.jit
def _start(S: tl.constexpr, geometry, tables, batch, head, tile):
    grid = _grid(geometry)
    place = _place(S, grid, tile)
    is_global = place.is_global
    low_x, x, height = _neighbours(grid, place.x, grid.nx)
    low_y, y, width = _neighbours(grid, place.y, grid.ny)

    # For global tokens the rectangle is a single row: their part of the sequence.
    part_start = place.part * grid.part_tokens
    remaining = grid.num_global + grid.nx * grid.ny - part_start
    origin = tl.where(is_global, part_start, grid.num_global + x * grid.ny + y)
    area = tl.where(is_global, tl.minimum(remaining, grid.part_tokens), height * width)
    slots = area + tl.where(is_global, 0, grid.num_global)
    reciprocal = tl.where(is_global, 0, tl.full((), 2**32 - 1, tl.uint32) // width.to(tl.uint32))
    wrap = (grid.nx - x, tl.where(is_global, NEVER, grid.ny - y))

    bias = NO_BIAS
    if S.bias is not None:
        span = 4 * grid.window - 1
        table = tables[0] + grid.margin + head.to(tl.int64) * grid.table_stride
        no_bias = span * span + grid.num_global
        offset = (place.x - low_x + place.dx) * span + place.y - low_y + place.pair
        if S.transposed:
            cell = tl.where(is_global, no_bias - 2 - place.pair, span * span // 2 - offset - 1)
        else:
            cell = tl.where(is_global, no_bias, span * span // 2 + offset)
        # A global token's bias is the same for every slot on the grid.
        direction = tl.where(is_global, 0, 1 if S.transposed else -1)
        first_on_grid = tl.where(is_global, grid.num_global - part_start, 0)
        bias = (table + cell - direction, place.second, direction, table + no_bias, first_on_grid)
    walk = Rectangle(origin, area, slots, width, reciprocal, grid, wrap, bias)
    return tl.cdiv(slots, S.step), walk, 0


@triton.jit
def _row_of(walk, next_slot):
    """`slot // width` from `slot + 1`, which makes up for the rounding of the reciprocal."""
    return tl.umulhi(next_slot.to(tl.uint32), walk.reciprocal).to(tl.int32)


@triton.jit
def _visit(S: tl.constexpr, walk, cursor, step):
    grid = walk.grid
    slot = step * S.step + tl.arange(0, S.step)
    row = _row_of(walk, slot + 1)
    column = slot - row * walk.width
    token = walk.origin + row * grid.ny + column
    token -= tl.where(row >= walk.wrap[0], grid.nx * grid.ny, 0)
    token -= tl.where(column >= walk.wrap[1], grid.ny, 0)
    token = tl.where(slot < walk.area, token, slot - walk.area)
    return Visit(token, slot < walk.slots, (step + 1) * S.step > walk.slots, (cursor,), cursor)


@triton.jit
def _bias(S: tl.constexpr, walk, step, GATHER: tl.constexpr):
    cells, second, direction, no_bias, first_on_grid = walk.bias
    first, lane = step * S.step, tl.arange(0, S.step)
    # Slots past the rectangle read the table's margin, and are replaced below.
    next_slot = tl.minimum(first + 1, walk.area + 1) + lane
    offset = next_slot + _row_of(walk, next_slot) * (4 * walk.grid.window - 1 - walk.width)
    bias = chunk_bias.half_of(GATHER(cells[:, None], offset[None, :], direction), second[:, None])
    if (first + S.step > walk.area) | (first < first_on_grid):
        slot = first + lane
        other = 0.0
        if not S.transposed:
            exists = slot < walk.slots
            back = tl.where(exists, tl.maximum(slot - walk.area + 1, 0), 0)
            global_bias = chunk_bias.half_of(GATHER(no_bias, back, -1), 0)
            other = tl.where(exists, global_bias, float("-inf"))[None, :]
        bias = tl.where(((slot >= first_on_grid) & (slot < walk.area))[None, :], bias, other)
    return bias


@triton.jit
def _portable_bias(S: tl.constexpr, walk, step):
    return _bias(S, walk, step, chunk_bias.portable_gather)


@triton.jit
def _ptx_bias(S: tl.constexpr, walk, step):
    return _bias(S, walk, step, chunk_bias.ptx_gather)


def _describe(problem: Problem, stage: Stage) -> Pass:
    args = within_grid(problem.args)
    (nx, ny), window, tokens = args.grid, args.window, args.q.shape[2]
    height, width = min(window, nx), min(window, ny)
    biased = chunk_bias.needs_table(args)
    tiling = choose_tiling(problem, stage, biased=biased)
    per_chunk = -(-height * (width + width % 2 if biased else width) // tiling.rows)
    parts = part_tokens = 0
    if args.num_global:
        # Many global tokens fill the card by themselves, and would need a large workspace.
        most = min(MOST_PARTS, max(1, tokens // (8 * args.num_global)))
        part_tokens = -(-tokens // (min(most, -(-tokens // PART_TOKENS)) * 128)) * 128
        parts = -(-tokens // part_tokens)
    has_ptx = problem.device.type == "cuda" and problem.device.vendor == "nvidia"
    bias = _ptx_bias if has_ptx else _portable_bias
    chunks = -(-nx // window) * -(-ny // window)
    grid = Grid(
        nx,
        ny,
        window,
        args.mode == "cyclic",
        args.num_global,
        parts,
        part_tokens,
        per_chunk,
        chunk_bias.table_stride(args),
        chunk_bias.margin(args),
    )
    return Pass(
        schedule_for(
            stage,
            tiling,
            own=_own,
            start=_start,
            visit=_visit,
            bias=bias if biased else None,
            shares_rows=True,
        ),
        tiling,
        tiles=parts * -(-args.num_global // tiling.rows) + chunks * per_chunk,
        geometry=grid,
        shared_rows=args.num_global,
        parts=parts,
    )


def forward(problem: Problem, args: SlidingChunk2dArgs, result: Result) -> None:
    args = within_grid(args)
    run_forward(problem, args, result, _describe, (chunk_bias.table(problem, args), None))


def backward(
    problem: Problem,
    args: SlidingChunk2dArgs,
    result: Result,
    upstream: Upstream,
    grads: Mapping[str, Tensor],
) -> None:
    given, args = args, within_grid(args)
    if args is not given and "rel_bias" in grads:
        grads = {**grads, "rel_bias": centre(grads["rel_bias"].zero_(), args.window)}
    table = chunk_bias.table(problem, args)
    inputs = run_backward(
        problem, args, result, upstream, grads, _describe, lambda _: (table, None)
    )
    if table is not None and ("rel_bias" in grads or "global_bias" in grads):
        chunk_bias_gradient.write_gradients(problem, args, inputs, table, grads)
