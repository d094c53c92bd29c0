"""sliding_chunk_2d's walk: a program owns a patch of the grid, and visits the rectangle around it.

A patch is one chunk, unless `chunk_patches` makes it larger. The rectangle is packed densely into
steps, and the global tokens fill the slots that follow. Their own walk, over the whole sequence, is
cut into parts that run side by side.
"""

# mypy: allow-untyped-defs

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn_dispatch_triton.tiled import chunk_bias
from attn_dispatch_triton.tiled.schedule import Rows, Visit, divide, revealed

UNUSED = tl.constexpr(0)
NEVER = tl.constexpr(2**31 - 1)


class Grid(NamedTuple):
    nx: Any
    ny: Any
    window: Any
    cyclic: Any
    num_global: Any
    parts: Any
    part_tokens: Any
    global_programs: Any  # these come first
    patch_height: Any
    patch_width: Any
    across: Any  # patches in a row of them
    per_patch: Any  # programs
    columns: Any  # rows of a program for each row of a patch; even if there is a bias
    alike: Any  # the side of the squares whose tokens all see the same keys
    by_parts: Any  # the reciprocals of five of these
    by_across: Any
    by_per_patch: Any
    by_columns: Any
    by_alike: Any
    by_window: Any  # a Rectangle's, for a whole chunk and for one that the border cuts
    by_rest: Any
    table_stride: Any
    margin: Any
    neighbor_x: Any  # the three fields of a `chunk_neighbor.Offset`
    neighbor_y: Any
    neighbor_stride: Any


class Place(NamedTuple):
    """Where a program's rows lie."""

    is_global: Any
    part: Any
    x: Any  # the patch's first position
    y: Any
    dx: Any  # [rows] positions within the patch; global tokens form a single row
    dy: Any
    exists: Any
    pair: Any  # [rows] with a bias: dy of the first of a pair of rows, and which of the two this is
    second: Any


class Span(NamedTuple):
    """A rectangle's positions on one axis."""

    low: Any  # the first, before wrapping
    first: Any  # and after
    length: Any


class Rectangle(NamedTuple):
    """The constants of a walk. Slot n is at row n // width and column n % width."""

    origin: Any
    area: Any
    slots: Any  # the area, and the global tokens after it
    width: Any
    reciprocal: Any  # of the width, in 32 fractional bits, rounded down
    grid: Any
    wrap: Any  # the first row and column that wrap around
    bias: Any  # a Cells, if the schedule has a bias
    sight: Any  # what the schedule's mask needs, if it has one


class Cells(NamedTuple):
    """Where a walk finds its biases in the table."""

    first: Any  # [rows] the cell before that of slot 0
    second: Any  # [rows] which half of a cell is this row's
    direction: Any
    no_bias: Any
    first_on_grid: Any


def width_reciprocal(width: int) -> int:
    """A Rectangle's, with a bit above it so that every width gives an argument of one type."""
    return 2**32 + (2**32 - 1) // max(width, 1)


@triton.jit
def grid_of(geometry):
    return Grid(*revealed(geometry))


@triton.jit
def place_of(S: tl.constexpr, grid, tile):
    index = tile - grid.global_programs
    is_global = index < 0 if S.shares_rows else tl.full((), 0, tl.int1)
    global_tile, part = divide(tile, grid.parts, grid.by_parts)
    patch, share = divide(tl.maximum(index, 0), grid.per_patch, grid.by_per_patch)
    first = tl.where(is_global, global_tile, share) * S.rows
    x, y = divide(patch, grid.across, grid.by_across)
    x, y = x * grid.patch_height, y * grid.patch_width
    height = tl.where(is_global, 1, tl.minimum(grid.patch_height, grid.nx - x))
    width = tl.where(is_global, grid.num_global, tl.minimum(grid.patch_width, grid.ny - y))
    # Every quotient of a global token is 0.
    by_columns = tl.where(is_global, 1 << 32, grid.by_columns)
    lane = tl.arange(0, S.rows)
    if S.bias is None:
        dx, dy = divide(first + lane, grid.columns, by_columns)
        pair, second = dy, dy
    else:
        # One thread holds rows i and i + 8. As neighbours on the grid, they get both their biases
        # from one load. Keys go backwards through the table, so their pairs do too.
        number = first + ((lane >> 4) << 4) + 2 * (lane & 7)
        dx, pair = divide(number, grid.columns, by_columns)
        second = (lane >> 3) & 1
        dy = pair + (1 - second if S.transposed else second)
    exists = (dx < height) & (dy < width)
    return Place(is_global, part, x, y, tl.minimum(dx, height - 1), dy, exists, pair, second)


@triton.jit
def own(S: tl.constexpr, geometry, tables, batch, head, tile):
    grid = grid_of(geometry)
    place = place_of(S, grid, tile)
    corner = tl.where(place.is_global, 0, grid.num_global + place.x * grid.ny + place.y)
    partial = tl.where(place.is_global, place.part * grid.num_global, -1)
    return Rows(corner + place.dx * grid.ny + place.dy, place.exists, place.exists, partial)


@triton.jit
def _around(grid, at, extent, size):
    low = tl.where(grid.cyclic != 0, at - grid.window, tl.maximum(at - grid.window, 0))
    high = tl.minimum(at + extent, size) + grid.window
    high = tl.where(grid.cyclic != 0, high, tl.minimum(high, size))
    return Span(low, tl.where(low < 0, low + size, low), high - low)


@triton.jit
def surroundings(grid, place):
    """The Spans of a patch and `window` more tokens on each side."""
    return (
        _around(grid, place.x, grid.patch_height, grid.nx),
        _around(grid, place.y, grid.patch_width, grid.ny),
    )


@triton.jit
def rectangle(S: tl.constexpr, grid, table, head, place, x, y, sight, reciprocal=None):
    """The walk over the Spans `x` and `y`, and then over the global tokens."""
    is_global = place.is_global
    # For global tokens the rectangle is a single row: their part of the sequence.
    part_start = place.part * grid.part_tokens
    remaining = grid.num_global + grid.nx * grid.ny - part_start
    origin = tl.where(is_global, part_start, grid.num_global + x.first * grid.ny + y.first)
    area = tl.where(is_global, tl.minimum(remaining, grid.part_tokens), x.length * y.length)
    slots = area + tl.where(is_global, 0, grid.num_global)
    if reciprocal is None:
        reciprocal = tl.full((), 2**32 - 1, tl.uint32) // y.length.to(tl.uint32)
    reciprocal = tl.where(is_global, 0, reciprocal)
    wrap = (grid.nx - x.first, tl.where(is_global, NEVER, grid.ny - y.first))

    bias = UNUSED
    if S.bias is not None:
        span = 4 * grid.window - 1
        table += grid.margin + head.to(tl.int64) * grid.table_stride
        no_bias = span * span + grid.num_global
        offset = (place.x - x.low + place.dx) * span + place.y - y.low + place.pair
        if S.transposed:
            cell = tl.where(is_global, no_bias - 2 - place.pair, span * span // 2 - offset - 1)
        else:
            cell = tl.where(is_global, no_bias, span * span // 2 + offset)
        # A global token's bias is the same for every slot on the grid.
        direction = tl.where(is_global, 0, 1 if S.transposed else -1)
        first_on_grid = tl.where(is_global, grid.num_global - part_start, 0)
        bias = Cells(
            table + cell - direction, place.second, direction, table + no_bias, first_on_grid
        )
    return Rectangle(origin, area, slots, y.length, reciprocal, grid, wrap, bias, sight)


@triton.jit
def start(S: tl.constexpr, geometry, tables, batch, head, tile):
    grid = grid_of(geometry)
    place = place_of(S, grid, tile)
    x, y = surroundings(grid, place)
    walk = rectangle(S, grid, tables[0], head, place, x, y, UNUSED)
    return tl.cdiv(walk.slots, S.step), walk, 0


@triton.jit
def row_of(walk, next_slot):
    """`slot // width` from `slot + 1`, which makes up for the rounding of the reciprocal."""
    return tl.umulhi(next_slot.to(tl.uint32), walk.reciprocal).to(tl.int32)


@triton.jit
def visit(S: tl.constexpr, walk, cursor, step, WRAPS: tl.constexpr = True):
    grid = walk.grid
    slot = step * S.step + tl.arange(0, S.step)
    row = row_of(walk, slot + 1)
    column = slot - row * walk.width
    token = walk.origin + row * grid.ny + column
    if WRAPS:
        token -= tl.where(row >= walk.wrap[0], grid.nx * grid.ny, 0)
        token -= tl.where(column >= walk.wrap[1], grid.ny, 0)
    if S.shares_rows:
        token = tl.where(slot < walk.area, token, slot - walk.area)
    return Visit(token, slot < walk.slots, (step + 1) * S.step > walk.slots, (cursor,), cursor)


@triton.jit
def _bias(S: tl.constexpr, walk, step, GATHER: tl.constexpr):
    cells, second, direction, no_bias, first_on_grid = walk.bias
    first, lane = step * S.step, tl.arange(0, S.step)
    # Slots past the rectangle read the table's margin, and are replaced below.
    next_slot = tl.minimum(first + 1, walk.area + 1) + lane
    offset = next_slot + row_of(walk, next_slot) * (4 * walk.grid.window - 1 - walk.width)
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
def portable_bias(S: tl.constexpr, walk, step):
    return _bias(S, walk, step, chunk_bias.portable_gather)


@triton.jit
def ptx_bias(S: tl.constexpr, walk, step):
    return _bias(S, walk, step, chunk_bias.ptx_gather)
