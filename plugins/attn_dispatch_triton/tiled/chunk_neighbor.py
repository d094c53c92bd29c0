"""sliding_chunk_2d with `neighbor`: a walk over the program's own chunk, and then over one more.

The offset is never a constant of a kernel. From the host it comes as launch arguments, and from the
device it is loaded.
"""

# mypy: allow-untyped-defs

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch_triton.tiled import chunk_walk
from attn_dispatch_triton.tiled.chunk_walk import UNUSED, Cells, Rectangle, Span


class Offset(NamedTuple):
    """The launch arguments for `neighbor`: its values, or the stride of its tensor."""

    neighbor_x: int = 0  # plus 1, since `hidden` takes nothing negative
    neighbor_y: int = 0
    neighbor_stride: int = 0


def for_launch(neighbor: Tensor | None) -> tuple[Offset, Tensor | None]:
    if neighbor is None:
        return Offset(), None
    if neighbor.is_cpu:
        dx, dy = neighbor.tolist()
        return Offset(dx + 1, dy + 1), None
    return Offset(neighbor_stride=neighbor.stride(0)), neighbor


@triton.jit
def offset_of(neighbor, x, y, stride):
    """The offset in chunks, from what `for_launch` gives."""
    if neighbor is None:
        return x - 1, y - 1
    else:
        given = tl.load(neighbor), tl.load(neighbor + stride)
        return [tl.minimum(tl.maximum(value, -1), 1).to(tl.int32) for value in given]


@triton.jit
def _chunk(grid, low, size):
    """The Span of the chunk that starts at `low`, and whether there is one."""
    first = low + tl.where(low < 0, size, tl.where(low >= size, -size, 0))
    exists = (first == low) | (grid.cyclic != 0)
    return Span(low, first, tl.minimum(grid.window, size - first)), exists


@triton.jit
def _reciprocal(grid, span):
    """A chunk has one of two widths, so this needs no division."""
    return tl.where(span.length == grid.window, grid.by_window, grid.by_rest).to(tl.uint32)


@triton.jit
def start(S: tl.constexpr, geometry, tables, batch, head, tile):
    grid = chunk_walk.grid_of(geometry)
    place = chunk_walk.place_of(S, grid, tile)
    x, _ = _chunk(grid, place.x, grid.nx)
    y, _ = _chunk(grid, place.y, grid.ny)
    near = chunk_walk.rectangle(S, grid, tables[0], head, place, x, y, UNUSED, _reciprocal(grid, y))

    dx, dy = offset_of(tables[1], grid.neighbor_x, grid.neighbor_y, grid.neighbor_stride)
    # Keys are seen from the opposite side.
    stride = -grid.window if S.transposed else grid.window
    x, on_x = _chunk(grid, place.x + dx * stride, grid.nx)
    y, on_y = _chunk(grid, place.y + dy * stride, grid.ny)
    far = chunk_walk.rectangle(S, grid, tables[0], head, place, x, y, UNUSED, _reciprocal(grid, y))
    has_far = on_x & on_y & ((dx | dy) != 0) & (tile >= grid.global_programs)
    near_steps = tl.cdiv(near.slots, S.step)
    steps = near_steps + tl.where(has_far, tl.cdiv(far.area, S.step), 0)
    cells_apart = -(dx * (4 * grid.window - 1) + dy) * grid.window
    return steps, (near, far, near_steps, cells_apart), 0


@triton.jit
def _current(S: tl.constexpr, walks, step):
    """The rectangle that a step is in, and its number there. Global tokens are in the first."""
    near, far, near_steps, cells_apart = walks
    is_far = step >= near_steps
    bias = UNUSED
    if S.bias is not None:
        first, second, direction, no_bias, first_on_grid = near.bias
        # AMD's compiler cannot select between two tensors of pointers here.
        first += tl.where(is_far, cells_apart, 0)
        bias = Cells(first, second, direction, no_bias, first_on_grid)
    walk = Rectangle(
        tl.where(is_far, far.origin, near.origin),
        tl.where(is_far, far.area, near.area),
        tl.where(is_far, far.area, near.slots),
        tl.where(is_far, far.width, near.width),
        tl.where(is_far, far.reciprocal, near.reciprocal),
        near.grid,
        UNUSED,
        bias,
        UNUSED,
    )
    return walk, step - tl.where(is_far, near_steps, 0)


@triton.jit
def visit(S: tl.constexpr, walks, cursor, step):
    walk, step = _current(S, walks, step)
    return chunk_walk.visit(S, walk, cursor, step, False)


@triton.jit
def portable_bias(S: tl.constexpr, walks, step):
    walk, step = _current(S, walks, step)
    return chunk_walk.portable_bias(S, walk, step)


@triton.jit
def ptx_bias(S: tl.constexpr, walks, step):
    walk, step = _current(S, walks, step)
    return chunk_walk.ptx_bias(S, walk, step)
