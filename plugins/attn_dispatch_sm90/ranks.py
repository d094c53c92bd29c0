"""Where the kernels stand against the other backends'."""

import math
import statistics

from attn_dispatch.plugin import Problem, SlidingTileArgs
from attn_dispatch_sm90.limits import UNIT, is_even, tile_on_canvas

ABOVE_TRITON, BELOW_TRITON, BELOW_REFERENCE = 200, 90, -1

# The softmax fuses the scale into a subtraction, whose rounding overflows at scores near 2**29.
# Beyond this, ordinary inputs come close to that.
LARGEST_SAFE_SCALE = 2.0**16

# At head size 64, Triton's many small blocks start and end a short row sooner than two warpgroups.
FEWEST_KEYS = 384
# Where it loads tiles in place by TMA and we pack them first, its lead lasts longer.
FEWEST_KEYS_IF_ONLY_WE_PACK = 768


def _keys_in_window(args: SlidingTileArgs, window: tuple[int, ...]) -> int:
    sides = zip(window, args.tile, args.canvas, strict=True)
    return math.prod(min(tiles * side, size) for tiles, side, size in sides) + args.text_tokens


def usual_rank(problem: Problem) -> int:
    return ABOVE_TRITON if abs(problem.args.scale) <= LARGEST_SAFE_SCALE else BELOW_REFERENCE


def sliding_tile_forward_rank(problem: Problem) -> int:
    args, rank = problem.args, usual_rank(problem)
    if problem.head_size > 64 or not args.window:
        return rank
    only_we_pack = math.prod(tile_on_canvas(args)) % UNIT == 0 and not is_even(args)
    keys = statistics.fmean(_keys_in_window(args, window) for window in args.window)
    fewest = FEWEST_KEYS_IF_ONLY_WE_PACK if only_we_pack else FEWEST_KEYS
    return rank if keys >= fewest else min(rank, BELOW_TRITON)
