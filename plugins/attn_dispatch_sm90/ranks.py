"""Where the kernels stand against Triton's, as measured."""

import math
import statistics

from attn_dispatch.plugin import Problem, SlidingTileArgs
from attn_dispatch_sm90.limits import UNIT, is_even

ABOVE_TRITON, BELOW_TRITON = 200, 90

# At head size 64, Triton's many small blocks start and end a short row sooner than two warpgroups.
FEWEST_KEYS = 384
# Where it loads tiles in place by TMA and we pack them first, its lead lasts longer.
FEWEST_KEYS_IF_ONLY_WE_PACK = 768


def _keys_in_window(args: SlidingTileArgs, window: tuple[int, ...]) -> int:
    sides = zip(window, args.tile, args.canvas, strict=True)
    return math.prod(min(tiles * side, size) for tiles, side, size in sides) + args.text_tokens


def sliding_tile_forward_rank(problem: Problem) -> int:
    args = problem.args
    if problem.head_size > 64 or not args.window:
        return ABOVE_TRITON
    only_we_pack = math.prod(args.tile) % UNIT == 0 and not is_even(args)
    keys = statistics.fmean(_keys_in_window(args, window) for window in args.window)
    fewest = FEWEST_KEYS_IF_ONLY_WE_PACK if only_we_pack else FEWEST_KEYS
    return ABOVE_TRITON if keys >= fewest else BELOW_TRITON
