"""Where the kernels stand against the other backends'. Those of `sm90` have 200."""

import math
import statistics

from attn_dispatch.plugin import Problem, Rank
from attn_dispatch_cudnn.layout import tokens_that_choose_alike

ABOVE_TRITON, BELOW_TRITON = 150, 50

# On an H200, less work does not pay for the host's time and the copies.
FEWEST_QUERIES, FEWEST_KEYS = 2**20, 2048


def _rank_on_hopper(problem: Problem) -> int:
    args = problem.args
    if problem.head_size == 64:
        return Rank(BELOW_TRITON, "no faster than Triton on Hopper at head size 64")
    if (queries := math.prod(args.q.shape[:3])) < FEWEST_QUERIES:
        cause = f"all heads hold {queries} queries, and it leads Triton from {FEWEST_QUERIES}"
        return Rank(BELOW_TRITON, f"slower here: {cause}")
    if problem.op == "sliding_tile":
        keys = statistics.fmean(map(math.prod, args.window)) * tokens_that_choose_alike(args)
        if keys < FEWEST_KEYS:
            cause = f"a window holds {keys:.0f} keys, and it leads Triton from {FEWEST_KEYS}"
            return Rank(BELOW_TRITON, f"slower here: {cause}")
    return ABOVE_TRITON


def rank(problem: Problem) -> int:
    return _rank_on_hopper(problem) if problem.device.architecture == "sm_90" else ABOVE_TRITON
