"""Tile sizes and launch options, chosen from the properties of a problem."""

from __future__ import annotations

import enum
from typing import NamedTuple

from attn_dispatch.plugin import Problem
from attn_dispatch_triton.limits import has_tensor_memory

SMALLEST_DOT = 16
LONGEST_STEP = 128
MOST_ROWS = 128


class Stage(enum.IntEnum):
    FORWARD = 0
    QUERIES = 1  # the backward pass that owns queries
    KEYS = 2  # the backward pass that owns keys
    BIAS = 3  # the pass that sums score gradients for the biases


class Tiling(NamedTuple):
    rows: int
    step: int
    warps: int
    stages: int
    registers: int | None = None  # a cap, which lets more programs share a multiprocessor
    descriptors: bool = False

    @property
    def options(self) -> dict[str, int]:
        options = {"num_warps": self.warps, "num_stages": self.stages}
        return options if self.registers is None else options | {"maxnreg": self.registers}


# One Tiling for each Stage, by padded head size. Narrow heads do little arithmetic between waits,
# so they gain most from running many programs at once.
_HALF = {
    32: (Tiling(64, 64, 4, 2, 96), Tiling(64, 64, 4, 3, 128), Tiling(64, 32, 4, 3, 128)),
    64: (Tiling(64, 64, 4, 3, 128), Tiling(64, 64, 4, 2, 128), Tiling(64, 64, 4, 3)),
    128: (Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 2), Tiling(64, 64, 4, 2)),
    256: (Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2), Tiling(64, 64, 8, 2)),
}
# A bias tile takes as many registers as the scores. At head size 64, a mask would spill too.
_HALF_BIASED = {
    32: (Tiling(64, 32, 4, 3, 80), Tiling(64, 32, 4, 3, 96), Tiling(64, 32, 4, 3, 128)),
    64: (Tiling(64, 32, 4, 3, 128), Tiling(64, 32, 4, 3, 128), Tiling(64, 32, 4, 3, 168)),
}
# A walk of a few steps waits mostly for its first loads, so it gains from more programs still.
_HALF_SHORT = {
    32: (Tiling(64, 64, 4, 1, 80), Tiling(64, 32, 4, 3, 80), Tiling(64, 32, 4, 3, 128)),
}
# Where 128 tokens walk together.
_HALF_WIDE = {
    64: (Tiling(64, 128, 4, 2, 168), *_HALF[64][1:]),
    128: (Tiling(128, 128, 8, 3), Tiling(128, 64, 8, 4), Tiling(128, 64, 8, 3)),
    256: (Tiling(128, 64, 8, 2), Tiling(128, 32, 8, 3), Tiling(64, 64, 8, 2)),
}
_SINGLE = {
    32: (Tiling(64, 32, 4, 2),) * 3,
    64: (Tiling(64, 32, 4, 2),) * 3,
    128: (Tiling(32, 16, 4, 2),) * 3,
    256: (Tiling(16, 16, 4, 2),) * 3,
}


class Walk(NamedTuple):
    """What is unusual about an op's walk."""

    biased: bool = False
    masked: bool = False
    short: bool = False
    tokens: int = MOST_ROWS  # at most this many share it


def padded_head_size(head_size: int) -> int:
    return max(SMALLEST_DOT, 1 << (head_size - 1).bit_length())


def _fastest(problem: Problem, stage: Stage, span: int, walk: Walk) -> Tiling:
    size = max(32, padded_head_size(problem.head_size))
    single = problem.dtype.itemsize == 4
    hopper = problem.device.architecture == "sm_90"
    descriptors = hopper and not single and size >= 64 and span % 64 == 0
    if single:
        tiling = _SINGLE[size][min(stage, Stage.KEYS)]
        if stage is Stage.KEYS and size > 32 and has_tensor_memory(problem.device):
            # The sums of four split products would overflow it. Those of fewer rows use registers.
            tiling = tiling._replace(rows=min(tiling.rows, 32))
    elif walk.tokens <= (16 if stage is Stage.BIAS else 32) and size <= 64:
        rows = 16 if walk.tokens <= 16 else 32
        tiling = Tiling(rows, rows if walk.short else 32, rows // 16, 2)
    elif stage is Stage.BIAS:
        tiling = Tiling(64, 64, 4, 3, 168) if size == 32 else Tiling(64, 64, 4, 2)
    elif (walk.biased and size in _HALF_BIASED) or (walk.masked and size == 64):
        tiling = _HALF_BIASED[size][stage]
    elif walk.short and hopper and size in _HALF_SHORT:
        tiling = _HALF_SHORT[size][stage]
    elif span % 128 == 0 and size in _HALF_WIDE:
        tiling = _HALF_WIDE[size][stage]
        # The addresses of a longer step would spill.
        tiling = tiling if descriptors else tiling._replace(step=min(tiling.step, 64))
    else:
        tiling = _HALF[size][stage]
    return tiling._replace(descriptors=descriptors, registers=tiling.registers if hopper else None)


def _shared_bytes(problem: Problem, stage: Stage, tiling: Tiling) -> int:
    """An upper estimate, which the tests hold against the compiler's figure."""
    owned = {Stage.FORWARD: 1, Stage.BIAS: 2 * tiling.stages}.get(stage, 2) * tiling.rows
    tokens = owned + 2 * tiling.stages * tiling.step
    if problem.dtype.itemsize == 4:
        tokens += owned // 2 + 3 * tiling.step  # the 16-bit pieces of split products
    elif stage in (Stage.QUERIES, Stage.KEYS) and has_tensor_memory(problem.device):
        tokens += 2 * tiling.step  # products there run on into the next step
    return tokens * padded_head_size(problem.head_size) * problem.dtype.itemsize + 3072


def choose_tiling(
    problem: Problem, stage: Stage, span: int = 1, walk: Walk | None = None
) -> Tiling:
    """`span` is the size of the regular blocks whose tokens walk together, if there are any."""
    tiling = _fastest(problem, stage, span, walk or Walk())
    while 0 < problem.device.shared_memory < _shared_bytes(problem, stage, tiling):
        if tiling.stages > 2:
            tiling = tiling._replace(stages=tiling.stages - 1)
        elif tiling.step > max(SMALLEST_DOT, tiling.rows // 2):
            tiling = tiling._replace(step=tiling.step // 2)
        elif tiling.rows > SMALLEST_DOT:
            tiling = tiling._replace(rows=tiling.rows // 2, warps=4)
        else:
            return tiling._replace(stages=1)
    return tiling
