"""The tile shapes of the stages, from sweeps on an H200."""

from typing import NamedTuple

from triton import cdiv

from attn_dispatch.plugin import Problem
from attn_dispatch_triton.limits import has_tensor_memory


class Tiling(NamedTuple):
    rows: int
    """The rows of the result that one program owns."""
    step: int
    """How far it moves along the summed axis at a time."""
    warps: int
    stages: int
    registers: int | None = None
    """A cap that makes room for one more block on a Hopper multiprocessor."""


class Tilings(NamedTuple):
    """By kernel name. `ij_attention` and `jk_output` must take the same step."""

    jk_products: Tiling
    ij_attention: Tiling
    jk_output: Tiling
    ij_gradients: Tiling
    jk_gradients: Tiling
    ij_query_gradient: Tiling


# 16-bit inputs with D up to 64. Tall tiles halve what the keys and values take of L2's bandwidth.
_LARGE = Tilings(
    jk_products=Tiling(128, 64, 4, 3),
    ij_attention=Tiling(128, 64, 8, 3, 128),
    jk_output=Tiling(64, 64, 4, 3),
    ij_gradients=Tiling(64, 64, 4, 3),
    jk_gradients=Tiling(128, 64, 4, 3),
    ij_query_gradient=Tiling(64, 64, 4, 3),
)
# The same, for sizes at which large tiles would be mostly padding.
_SMALL = _LARGE._replace(
    jk_products=Tiling(64, 32, 4, 3),
    ij_attention=Tiling(64, 32, 4, 3, 96),
    jk_output=Tiling(64, 32, 4, 3),
    jk_gradients=Tiling(64, 32, 4, 3),
)
_SMALL_COST = 1.2  # for each score, padding included, relative to _LARGE

_WIDE_HEADS = Tilings(
    jk_products=Tiling(64, 64, 4, 3),
    ij_attention=Tiling(64, 32, 4, 3, 168),
    jk_output=Tiling(64, 32, 4, 3),
    ij_gradients=Tiling(64, 32, 4, 2),
    jk_gradients=Tiling(128, 64, 8, 3),
    ij_query_gradient=Tiling(64, 64, 4, 3),
)
# Split products take three times the registers for their operands.
_FP32 = Tilings(
    jk_products=Tiling(64, 32, 4, 3, 128),
    ij_attention=Tiling(64, 32, 4, 2, 168),
    jk_output=Tiling(64, 32, 4, 3, 128),
    ij_gradients=Tiling(32, 32, 4, 2),
    jk_gradients=Tiling(64, 16, 4, 3, 128),
    ij_query_gradient=Tiling(64, 16, 4, 3, 128),
)

# The tables above need this much shared memory, and leave none for a bias. The next two fit 64 KiB.
_AMPLE_SHARED_MEMORY = 160 << 10
_LEAN = Tilings(*[Tiling(64, 32, 4, 2)] * 6)
_LEAN_FP32 = Tilings(*[Tiling(32, 32, 4, 1)] * 6)._replace(ij_gradients=Tiling(32, 16, 4, 1))
# fp32 with D over 64 takes this much even in _LEAN's tiles.
_WIDE_FP32_SHARED_MEMORY = 200 << 10


def _padded_scores(problem: Problem, tiling: Tiling) -> int:
    """The scores of one head, once the tiles of both batchings have been filled up."""
    units = (tiling.rows, tiling.rows, tiling.step)
    ni, nk, nj = problem.args.score_shape[2:]
    padded_i, padded_k, padded_j = (
        cdiv(size, unit) * unit for size, unit in zip((ni, nk, nj), units, strict=True)
    )
    return int((padded_i * nk + ni * padded_k) * padded_j)


def _table(problem: Problem) -> Tilings:
    fp32, wide = problem.dtype.itemsize == 4, problem.head_size > 64
    needed = _WIDE_FP32_SHARED_MEMORY if fp32 and wide else _AMPLE_SHARED_MEMORY
    if 0 < problem.device.shared_memory < needed:
        return _LEAN_FP32 if fp32 else _LEAN
    if fp32 and wide and has_tensor_memory(problem.device):
        return _LEAN_FP32  # The six products of taller tiles would overflow it.
    if fp32:
        return _LEAN._replace(ij_gradients=_FP32.ij_gradients) if wide else _FP32
    if problem.args.bias is not None:
        return _LEAN
    if wide:
        return _WIDE_HEADS
    small, large = (_padded_scores(problem, table.ij_attention) for table in (_SMALL, _LARGE))
    return _SMALL if small * _SMALL_COST < large else _LARGE


def tilings(problem: Problem) -> Tilings:
    table = _table(problem)
    if problem.device.architecture == "sm_90":
        return table
    return Tilings._make(tiling._replace(registers=None) for tiling in table)
