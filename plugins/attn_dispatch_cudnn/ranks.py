"""Where the kernels stand against the other backends'."""

from attn_dispatch.plugin import Problem, Rank

ABOVE_TRITON, BELOW_TRITON = 150, 50


def rank(problem: Problem) -> int:
    if problem.device.architecture == "sm_90":
        return Rank(BELOW_TRITON, "it compiles in each process, and sm90 is as fast on Hopper")
    return ABOVE_TRITON
