"""The tile shape of each stage."""

from typing import NamedTuple

from attn_dispatch.plugin import Problem


class Tiling(NamedTuple):
    rows: int
    """The rows of the result that one program owns."""
    step: int
    """How far it moves along the summed axis at a time."""
    warps: int
    stages: int


def tiling(stage: str, problem: Problem) -> Tiling:
    if problem.dtype.itemsize == 4:
        return Tiling(64, 32, 4, 2)
    return Tiling(64, 64, 4, 3)
