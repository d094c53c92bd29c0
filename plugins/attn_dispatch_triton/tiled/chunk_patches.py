"""sliding_chunk_2d with a small window: a patch of many tokens shares one walk, under a mask.

Each row sees a box within the rectangle. In slots that is a range, and a run of columns that
repeats with the rectangle's width, so the mask of 32 slots takes a few operations on one word.
"""

# mypy: allow-untyped-defs

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn_dispatch.plugin import SlidingChunk2dArgs
from attn_dispatch_triton.tiled import chunk_walk
from attn_dispatch_triton.tiled.chunk_window import WIDEST_RECTANGLE
from attn_dispatch_triton.tiled.schedule import divide
from attn_dispatch_triton.tiled.tiling import Tiling

# Starting and ending a program takes about as long as this many slots of its walk.
FIXED_COST = 96


def alike(args: SlidingChunk2dArgs) -> int:
    """The side of the squares whose tokens all see the same keys."""
    return 1 if args.mode == "exact" else args.window


def cheapest(args: SlidingChunk2dArgs, tiling: Tiling, paired: bool) -> tuple[int, int] | None:
    """The patch for one program, if any fits. `paired` rows need an even number of columns."""
    unit, border, cyclic = alike(args), 2 * args.window, args.mode == "cyclic"

    def sides(size: int, most: int) -> range:
        # A walk wraps only once.
        return range(unit, min(most, size - unit if cyclic else size + unit - 1) + 1, unit)

    def cost(patch: tuple[int, int]) -> int:
        programs, slots = 1, 1
        for side, size in zip(patch, args.grid, strict=True):
            programs *= -(-size // side)
            slots *= side + border if cyclic else min(side + border, size)
        steps = -(-(slots + args.num_global) // tiling.step)
        return programs * (steps * tiling.step + FIXED_COST)

    patches = [
        (height, width)
        for width in reversed(sides(args.grid[1], WIDEST_RECTANGLE - border))
        for height in sides(args.grid[0], tiling.rows // (width + (paired and width % 2)))
    ]
    return min(patches, key=cost, default=None)


class Sight(NamedTuple):
    """The slots that each row sees."""

    first: Any
    end: Any
    columns: Any  # bit n is set if it sees the column of slot n


@triton.jit
def _seen(grid, corner, position, span):
    """On one axis of the rectangle: the range that is seen from a `position` in the patch."""
    first = divide(position, grid.alike, grid.by_alike)[0] * grid.alike
    first += corner - grid.window - span.low
    return tl.maximum(first, 0), tl.minimum(first + grid.alike + 2 * grid.window, span.length)


@triton.jit
def start(S: tl.constexpr, geometry, tables, batch, head, tile):
    grid = chunk_walk.grid_of(geometry)
    place = chunk_walk.place_of(S, grid, tile)
    x, y = chunk_walk.surroundings(grid, place)
    top, bottom = _seen(grid, place.x, place.dx, x)
    left, right = _seen(grid, place.y, place.dy, y)
    row_starts = tl.full((), 1, tl.uint32)
    for doubling in tl.static_range(5):
        row_starts |= _portable_shift(row_starts, y.length << doubling)
    columns = _bits(left, right, _portable_shift) * row_starts
    # The rows of global tokens have no box.
    sight = Sight(top * y.length, tl.where(place.is_global, 0, bottom * y.length), columns)
    seen_by_all = tl.where(place.is_global, 0, x.length * y.length)
    walk = chunk_walk.rectangle(S, grid, tables[0], head, place, x, y, (sight, seen_by_all))
    return tl.cdiv(walk.slots, S.step), walk, 0


@triton.jit
def _portable_shift(word, count):
    """To the left; 0 for a count of 32 or more."""
    return tl.where(count < 32, word << (count & 31).to(tl.uint32), 0)


@triton.jit
def _ptx_shift(word, count):
    return tl.inline_asm_elementwise(
        "shl.b32 $0, $1, $2;", "=r,r,r", [word, count], dtype=tl.uint32, is_pure=True, pack=1
    )


@triton.jit
def _bits(first, end, SHIFT: tl.constexpr):
    """A word whose bits from `first` up to `end` are set, as far as it has them."""
    ones = tl.full((), 2**32 - 1, tl.uint32)
    return SHIFT(ones, tl.maximum(first, 0)) & (SHIFT(ones, tl.maximum(end, 0)) ^ ones)


@triton.jit
def _word(walk, first, SHIFT: tl.constexpr):
    """Which of the 32 slots from `first` on each row sees."""
    sight, seen_by_all = walk.sight
    column = tl.minimum(first - chunk_walk.row_of(walk, first + 1) * walk.width, walk.width)
    turned = sight.columns >> column.to(tl.uint32)
    turned |= sight.columns << (walk.width - column).to(tl.uint32)
    in_box = turned & _bits(sight.first - first, sight.end - first, SHIFT)
    return in_box | _bits(seen_by_all - first, walk.slots - first, SHIFT)


@triton.jit
def _words_and_bits(S: tl.constexpr, walk, step, SHIFT: tl.constexpr):
    """For each score: a word, and the bit in it that says whether the score counts."""
    first = tl.cast(step * S.step, tl.int32)  # the interpreter counts with Python integers
    lane = tl.arange(0, S.step).to(tl.uint32)[None, :]
    words = _word(walk, first, SHIFT)[:, None]
    for number in tl.static_range(1, S.step // 32):
        word = _word(walk, first + 32 * number, SHIFT)[:, None]
        words = tl.where(lane >> 5 == number, word, words)
    # On NVIDIA's tensor cores only bits 1 and 2 of a column depend on the thread. With those
    # shifted out first, each score tests a constant bit.
    return words >> (lane & 6), tl.full((), 1, tl.uint32) << (lane & 25)


@triton.jit
def portable_mask(S: tl.constexpr, walk, step, scores):
    words, bits = _words_and_bits(S, walk, step, _portable_shift)
    return tl.where(words & bits != 0, scores, float("-inf"))


@triton.jit
def ptx_mask(S: tl.constexpr, walk, step, scores):
    # LLVM would pack the tests into vectors and unpack them again, at thrice the instructions.
    words, bits = _words_and_bits(S, walk, step, _ptx_shift)
    return tl.inline_asm_elementwise(
        "{ .reg .b32 bit; .reg .pred seen; and.b32 bit, $2, $3; setp.ne.b32 seen, bit, 0;"
        "selp.b32 $0, $1, 0xff800000, seen; }",
        "=r,r,r,r",
        [scores, words, bits],
        dtype=tl.float32,
        is_pure=True,
        pack=1,
    )
