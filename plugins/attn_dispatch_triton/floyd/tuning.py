"""The tile shapes of the stages, from sweeps on an H200."""

from typing import NamedTuple

import torch
from torch import Tensor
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
    by_pivot: bool = False
    """For `ij_gradients`, which then needs 16-bit scores."""


class Tilings(NamedTuple):
    """By kernel name. In fp32, `ij_attention` and `jk_output` must take the same step."""

    jk_products: Tiling
    ij_attention: Tiling
    jk_output: Tiling
    ij_gradients: Tiling
    jk_gradients: Tiling
    ij_query_gradient: Tiling


class Family(NamedTuple):
    """The tables for 16-bit inputs and a range of head sizes."""

    usual: Tilings
    """A slab is a few steps long, so what counts is how many blocks run side by side."""
    all_pivots: Tilings
    """Where one tile holds them, and the backward's stages have more to keep in registers."""
    tall: Tilings
    """Where tiles of 128 rows add little padding. They halve what L2 must stream to a slab."""
    large: Tilings
    """Where steps of 64 add little, too."""
    by_pair: Tiling
    """For `ij_gradients` where it cannot go by pivot."""


def _all(tiling: Tiling) -> Tilings:
    return Tilings._make(tiling for _ in Tilings._fields)


_NARROW = Tilings(
    jk_products=Tiling(64, 32, 4, 3),
    ij_attention=Tiling(64, 32, 4, 3, 96),
    jk_output=Tiling(64, 32, 4, 3),
    ij_gradients=Tiling(64, 16, 4, 4, 128, by_pivot=True),
    jk_gradients=Tiling(64, 16, 4, 4, 64),
    ij_query_gradient=Tiling(64, 64, 4, 3),
)
_ROOMY_GRADIENTS = Tiling(64, 16, 4, 4, 168, by_pivot=True)
_NARROW_HEADS = Family(
    usual=_NARROW,
    all_pivots=_NARROW._replace(ij_gradients=_ROOMY_GRADIENTS, jk_gradients=Tiling(64, 32, 4, 3)),
    tall=_NARROW._replace(jk_products=Tiling(128, 32, 4, 4), jk_gradients=Tiling(128, 32, 4, 4)),
    large=_NARROW._replace(
        jk_products=Tiling(128, 64, 4, 3),
        ij_attention=Tiling(128, 64, 8, 3, 128),
        jk_output=Tiling(64, 64, 4, 3),
        jk_gradients=Tiling(128, 64, 4, 3),
    ),
    by_pair=Tiling(64, 64, 4, 3),
)

_WIDE = Tilings(
    jk_products=Tiling(64, 32, 4, 3),
    ij_attention=Tiling(64, 16, 4, 3, 128),
    jk_output=Tiling(64, 32, 4, 3),
    ij_gradients=Tiling(64, 16, 4, 4, by_pivot=True),
    jk_gradients=Tiling(64, 16, 4, 5, 96),
    ij_query_gradient=Tiling(64, 32, 4, 4),
)
_TALL_WIDE = _WIDE._replace(ij_attention=Tiling(128, 32, 8, 3, 128))
_WIDE_HEADS = Family(
    usual=_WIDE,
    all_pivots=_WIDE._replace(
        ij_attention=Tiling(64, 16, 4, 4, 128), jk_gradients=Tiling(64, 16, 4, 4, 128)
    ),
    tall=_TALL_WIDE,
    large=_TALL_WIDE._replace(
        jk_products=Tiling(128, 64, 8, 3),
        jk_gradients=Tiling(128, 64, 8, 3),
        ij_query_gradient=Tiling(64, 64, 4, 3),
    ),
    by_pair=Tiling(64, 32, 4, 2),
)
_USUAL_COST = 1.12  # for each score, padding included, relative to the large tiles

# Split products take three times the registers for their operands.
_FP32 = Tilings(
    jk_products=Tiling(64, 32, 4, 3, 128),
    ij_attention=Tiling(64, 32, 4, 2, 168),
    jk_output=Tiling(64, 32, 4, 3, 128),
    ij_gradients=Tiling(32, 32, 4, 2),
    jk_gradients=Tiling(64, 16, 4, 3, 128),
    ij_query_gradient=Tiling(64, 16, 4, 3, 128),
)

# The tables above need this much shared memory, and leave none for a tile of a bias. All that
# follow fit 64 KiB.
_AMPLE_SHARED_MEMORY = 160 << 10
_LEAN = _all(Tiling(64, 32, 4, 2))
_LEAN_FP32 = _all(Tiling(32, 32, 4, 1))._replace(ij_gradients=Tiling(32, 16, 4, 1))
# fp32 with D over 64 takes this much even in _LEAN's tiles.
_WIDE_FP32_SHARED_MEMORY = 200 << 10

# Small graphs, by the most nodes that they take. A slab is one tile.
_SMALL = {
    16: _all(Tiling(16, 16, 1, 1))._replace(ij_gradients=Tiling(16, 16, 2, 1)),
    32: _all(Tiling(32, 32, 2, 1))._replace(
        ij_attention=Tiling(32, 16, 2, 3),
        ij_gradients=Tiling(32, 16, 2, 3),
        jk_gradients=Tiling(32, 16, 2, 3),
    ),
}
_SMALL_FP32 = {16: _all(Tiling(16, 16, 2, 1)), 32: _LEAN_FP32}


def _padded_scores(problem: Problem, rows: int, step: int) -> int:
    """The scores of one head, once the tiles of both batchings have been filled up."""
    ni, nk, _ = sizes = problem.args.score_shape[2:]
    padded_i, padded_k, padded_j = (
        cdiv(size, unit) * unit for size, unit in zip(sizes, (rows, rows, step), strict=True)
    )
    return int((padded_i * nk + ni * padded_k) * padded_j)


def _varies_along_k(term: Tensor | None) -> bool:
    return term is not None and term.shape[3] > 1 and term.stride(3) != 0


def _with_low_bits(table: Tilings, head_size: int) -> Tilings:
    """The low bits of fp16's scores need registers that the caps for narrow heads do not leave."""
    if head_size > 64:
        return table
    if head_size <= 32:
        return table._replace(ij_attention=_NARROW.ij_attention)
    return table._replace(ij_attention=Tiling(64, 32, 4, 3, 128), ij_gradients=_ROOMY_GRADIENTS)


def _for_16_bits(problem: Problem, rounded: bool) -> Tilings:
    args, family = problem.args, _WIDE_HEADS if problem.head_size > 64 else _NARROW_HEADS
    usual_time = _USUAL_COST * _padded_scores(problem, 64, 32)
    if args.score_shape[4] <= family.usual.ij_gradients.rows:
        table = family.all_pivots
    elif _padded_scores(problem, 128, 64) <= usual_time:
        table = family.large
    elif _padded_scores(problem, 128, 32) <= usual_time:
        table = family.tall
    else:
        table = family.usual
    if rounded and problem.dtype == torch.float16:
        table = _with_low_bits(table, problem.head_size)
    if _varies_along_k(args.bias):
        return table._replace(ij_attention=_LEAN.ij_attention, ij_gradients=_LEAN.ij_gradients)
    if rounded and problem.device.architecture == "sm_90" and not _varies_along_k(args.mask):
        return table
    return table._replace(ij_gradients=family.by_pair)


def _table(problem: Problem, rounded: bool) -> Tilings:
    fp32, wide = problem.dtype.itemsize == 4, problem.head_size > 64
    for nodes, table in (_SMALL_FP32 if fp32 else _SMALL).items():
        if max(problem.args.score_shape[2:]) <= nodes:
            return table
    needed = _WIDE_FP32_SHARED_MEMORY if fp32 and wide else _AMPLE_SHARED_MEMORY
    if 0 < problem.device.shared_memory < needed:
        return _LEAN_FP32 if fp32 else _LEAN
    if fp32 and wide and has_tensor_memory(problem.device):
        return _LEAN_FP32  # The six products of taller tiles would overflow it.
    if fp32:
        return _LEAN._replace(ij_gradients=_FP32.ij_gradients) if wide else _FP32
    return _for_16_bits(problem, rounded)


def tilings(problem: Problem, rounded: bool) -> Tilings:
    """`rounded` says that the k_jk scores are held in fp16."""
    table = _table(problem, rounded)
    if problem.device.architecture == "sm_90":
        return table
    return Tilings._make(tiling._replace(registers=None) for tiling in table)
