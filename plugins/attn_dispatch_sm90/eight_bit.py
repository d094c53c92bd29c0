"""When the 8-bit forward is taken, and how much it errs. The costs were measured on an H200."""

import math
import statistics
from collections.abc import Iterator

import torch

from attn_dispatch.plugin import Problem, Quantization, Rank, SlidingTileArgs
from attn_dispatch_sm90 import limits, ranks

ERROR_RULE = Quantization(
    queries_and_keys=torch.int8,
    weights=torch.float8_e4m3fn,
    values=torch.float8_e4m3fn,
    centers_keys=True,
    centers_values=True,
    largest_weight=256,
)

# With more padding, the copies of k and v would take more than half the inputs' memory.
MOST_GROWTH, TOKENS_STORED_REGARDLESS = 1.5, 8192

ABOVE_16_BITS, BELOW_16_BITS = ranks.ABOVE_TRITON + 10, ranks.BELOW_TRITON - 10

# A score's time in 8 bits over that in 16.
SCORE_COST = 0.8
# What 8 bits add for each query, each key and the call, in scores of 16 bits.
QUERY_COST, KEY_COST, CALL_COST = 180, 220, 6e7
# Steps with padding are slower, and how many there are is known only on the device.
PARTIAL_BLOCKS_GROWTH = 1.08


def stored_tokens(args: SlidingTileArgs) -> int:
    """The size of the video's copy, in which each tile is padded to whole units."""
    if limits.is_even(args):
        return math.prod(args.canvas)
    # In raster order, an axis that every window covers is a single tile.
    covered = [
        args.order == "raster" and all(window[axis] == count for window in args.window)
        for axis, count in enumerate(args.tile_counts)
    ]
    axes = zip(args.canvas, limits.tile_on_canvas(args), covered, strict=True)
    t, h, w = (
        [(size, 1)] if whole else [(side, size // side), (size % side, 1)]
        for size, side, whole in axes
    )
    return limits.UNIT * sum(
        -(-depth * height * width // limits.UNIT) * deep * high * wide
        for depth, deep in t
        for height, high in h
        for width, wide in w
    )


def _growth(problem: Problem) -> float:
    """Of the work, through padding."""
    args = problem.args
    if isinstance(args, SlidingTileArgs):
        return stored_tokens(args) / math.prod(args.canvas)
    return 1 if args.kv_block_sizes is None else PARTIAL_BLOCKS_GROWTH


def _padded_tiles(problem: Problem) -> str:
    return f"padded to runs of {limits.UNIT} tokens, the tiles grow {_growth(problem):.2f} times"


def check_sliding_tile(problem: Problem) -> Iterator[str]:
    yield from limits.check_sliding_tile(problem)
    if _growth(problem) > MOST_GROWTH and stored_tokens(problem.args) > TOKENS_STORED_REGARDLESS:
        yield f"{_padded_tiles(problem)}; it takes at most {MOST_GROWTH}"


def _break_even(problem: Problem) -> float:
    """How many keys a query must see for the faster matmuls to repay the rest."""
    queries, keys = (max(1, math.prod(x.shape[:3])) for x in (problem.args.q, problem.args.k))
    added = QUERY_COST + (KEY_COST * keys + CALL_COST) / queries
    saved = 1 - SCORE_COST * _growth(problem)
    return float(added / saved) if saved > 0 else math.inf


def _keys_seen(problem: Problem) -> float:
    """By a query, on average. A rank cannot see a mask, so for one this is the most."""
    args = problem.args
    if not isinstance(args, SlidingTileArgs):
        return float(args.k.shape[2])
    tiles = statistics.fmean(map(math.prod, args.window or [(0,)]))
    return tiles / math.prod(args.tile_counts) * math.prod(args.canvas) + args.text_tokens


def rank(problem: Problem) -> int:
    if (usual := ranks.usual_rank(problem)) < 0:
        return usual
    seen, needed = _keys_seen(problem), _break_even(problem)
    if needed == math.inf:
        return Rank(BELOW_16_BITS, f"slower here: {_padded_tiles(problem)}")
    if seen < needed:
        cause = f"quantising pays from {needed:.0f} keys a query, and there are {seen:.0f}"
        return Rank(BELOW_16_BITS, f"slower here: {cause}")
    if isinstance(problem.args, SlidingTileArgs):
        return ABOVE_16_BITS
    return Rank(ABOVE_16_BITS, f"in 16 bits if the mask keeps under {needed:.0f} keys a query")


def fewest_visits(problem: Problem) -> float:
    """Below which the device falls back to 16 bits. It never does for a kernel of low rank, which
    runs only when it was forced or measured to be faster."""
    return _break_even(problem) / limits.UNIT if rank(problem) == ABOVE_16_BITS else 0
