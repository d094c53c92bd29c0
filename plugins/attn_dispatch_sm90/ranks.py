"""Where the kernels stand against the other backends'. The limits come from sweeps on an H200."""

import math
import statistics

import torch

from attn_dispatch.plugin import Problem, Rank, SlidingTileArgs
from attn_dispatch_sm90.limits import UNIT, is_even, tile_on_canvas

ABOVE_TRITON, BELOW_TRITON, BELOW_REFERENCE = 200, 90, -1

# The softmax fuses the scale into a subtraction, whose rounding overflows at scores near 2**29.
# Beyond this, ordinary inputs come close to that.
LARGEST_SAFE_SCALE = 2.0**16

# At head size 64, Triton's many small blocks start and end a short row sooner than two warpgroups.
FEWEST_KEYS_IF_EVEN, FEWEST_KEYS_IF_TRITON_PADS = 512, 128
# Where it loads tiles in place by TMA and we pack them first, its lead lasts longer. The query
# heads of a group share the packing.
FEWEST_KEYS_ONCE_PACKED, PACKING_IN_KEYS = {64: 256, 128: 128}, 512

# Triton's backward has one program for each block of keys of a key head, which must fill the card.
FEWEST_KEY_BLOCKS_PER_MULTIPROCESSOR = 3
# From here on, a head's queries and the sums of their gradients are far larger than L2.
LONG_SEQUENCE = 96 << 10

# Past the first size, few of floyd's clusters fit the card at once. Up to the second, one takes as
# much room as for 64 nodes and does less work in it.
MOST_NODES_THAT_PACK, MOST_NODES_THAT_WASTE_ROOM = 48, 56
# Heads of all graphs. One wave of clusters waits for the host, where a single launch wins. Over a
# few waves, Triton's many small blocks fill the card better.
HEADS_IN_ONE_WAVE, HEADS_IN_FEW_WAVES = 16, 48
# A learned bias takes Triton's backward, and behind our forward that is its slower one.
MOST_NODES_WITH_LEARNED_BIAS = 32
LARGEST_FLOYD_HEAD_ON_TRITON = 128


def usual_rank(problem: Problem) -> int:
    if abs(problem.args.scale) <= LARGEST_SAFE_SCALE:
        return ABOVE_TRITON
    return Rank(BELOW_REFERENCE, f"a `scale` above {LARGEST_SAFE_SCALE:g} in size could overflow")


def _slower(problem: Problem, cause: str) -> int:
    return min(usual_rank(problem), Rank(BELOW_TRITON, f"slower here: {cause}"))


def _group(problem: Problem) -> int:
    return max(1, int(problem.args.q.shape[1]) // max(1, int(problem.args.k.shape[1])))


def _keys_in_window(args: SlidingTileArgs, window: tuple[int, ...]) -> int:
    """A tile that the canvas cuts short counts as whole, since Triton pads it."""
    return math.prod(window) * math.prod(tile_on_canvas(args))


def _only_we_pack(args: SlidingTileArgs) -> bool:
    return math.prod(tile_on_canvas(args)) % UNIT == 0 and not is_even(args)


def _fewest_keys(problem: Problem) -> int:
    """In a window, for the forward to keep up with Triton's."""
    args, narrow = problem.args, problem.head_size == 64
    # At head size 128, two units of one tile share their loads, which pays for the packing.
    if _only_we_pack(args) and (narrow or math.prod(tile_on_canvas(args)) == UNIT):
        return FEWEST_KEYS_ONCE_PACKED[problem.head_size] + PACKING_IN_KEYS // _group(problem)
    if not narrow:
        return 0
    return FEWEST_KEYS_IF_EVEN if is_even(args) else FEWEST_KEYS_IF_TRITON_PADS


def sliding_tile_forward_rank(problem: Problem) -> int:
    args = problem.args
    # Triton walks a text in short steps, which costs it any lead.
    if args.text_tokens or not args.window:
        return usual_rank(problem)
    keys = statistics.fmean(_keys_in_window(args, window) for window in args.window)
    if keys >= (fewest := _fewest_keys(problem)):
        return usual_rank(problem)
    return _slower(problem, f"a window holds {keys:.0f} keys, and it leads from {fewest}")


def sliding_tile_backward_rank(problem: Problem) -> int:
    if problem.head_size == 64 and _group(problem) == 1 and _only_we_pack(problem.args):
        return sliding_tile_forward_rank(problem)
    return usual_rank(problem)


def block_sparse_backward_rank(problem: Problem) -> int:
    """A rank cannot see the mask, so it takes the kernel that loses least at its worst density."""
    args = problem.args
    if problem.head_size > 64 or args.block_size > UNIT:
        return usual_rank(problem)
    key_blocks = math.prod(args.k.shape[:3]) // UNIT
    if key_blocks < FEWEST_KEY_BLOCKS_PER_MULTIPROCESSOR * problem.device.multiprocessors:
        return usual_rank(problem)
    if _group(problem) == 1 and args.q.shape[2] < LONG_SEQUENCE:
        return usual_rank(problem)
    kind = "grouped" if _group(problem) > 1 else "long"
    return _slower(problem, f"blocks of 64 over {kind} heads of size 64, unless the mask is dense")


def _triton_may_win_floyd(problem: Problem) -> bool:
    if problem.head_size > LARGEST_FLOYD_HEAD_ON_TRITON:
        return False
    batch, heads, *_ = problem.args.score_shape
    # The LSE would get its slower kernels, with fp32 scores.
    wants_lse = not problem.options.isdisjoint({"return_lse", "return_stats"})
    return batch * heads > HEADS_IN_ONE_WAVE and not wants_lse


def _triton_learns_bias_faster(problem: Problem) -> bool:
    if "bias" not in problem.gradients or problem.head_size > 64:
        return False
    return bool(min(problem.args.score_shape[2:]) > MOST_NODES_WITH_LEARNED_BIAS)


def _packs_badly(problem: Problem) -> bool:
    batch, heads, *nodes = problem.args.score_shape
    if min(nodes) <= MOST_NODES_THAT_PACK:
        return False
    if batch * heads <= HEADS_IN_FEW_WAVES:
        return True
    if problem.dtype == torch.float16 and problem.head_size > 64:
        return False  # Here the low bits of its scores cost it its lead.
    return max(nodes) <= MOST_NODES_THAT_WASTE_ROOM or "lengths" in problem.options


def floyd_forward_rank(problem: Problem) -> int:
    """It decides for the backward too, since Triton's fast forward pairs only with its own."""
    if not _triton_may_win_floyd(problem):
        return usual_rank(problem)
    if _packs_badly(problem):
        return _slower(problem, f"graphs of over {MOST_NODES_THAT_PACK} nodes fill the card badly")
    if _triton_learns_bias_faster(problem):
        return _slower(problem, "the bias's gradient needs Triton's backward")
    return usual_rank(problem)
