"""What the forward and the backward share in setting up the launches for one piece."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from attn_dispatch.plugin import FloydArgs, Problem, dropout
from attn_dispatch_triton.floyd.pieces import RUN, Piece
from attn_dispatch_triton.floyd.pipeline import Buffer
from attn_dispatch_triton.floyd.scores import SPREAD
from attn_dispatch_triton.floyd.tiles import TALLEST_TILE
from attn_dispatch_triton.floyd.tuning import tilings
from attn_dispatch_triton.launch import Launch, aligned, row_alignment
from attn_dispatch_triton.limits import dot_precision

# fp16 scores are held in this unit. A softmax feels only absolute errors, and the subnormals still
# resolve 2**-12, while the largest score rises from 65,504 to 2.7e8. Larger ones saturate.
FP16_SCORE_UNIT = 4096.0

# The tensors of FloydArgs, as the pipelines name them.
INPUTS = "q k_ij v_ij k_jk v_jk mask bias seed"

Strides = tuple[int, ...]


def by_i(tensor: Tensor) -> Strides:
    """(batch, head, slab, row) strides, for the stages that batch over the first matrix axis."""
    batch, head, slab, row, _ = tensor.stride()
    return batch, head, slab, row * TALLEST_TILE.value


def by_k(tensor: Tensor) -> Strides:
    """The same for the stages that batch over the second."""
    batch, head, row, slab, _ = tensor.stride()
    return batch, head, slab, row * TALLEST_TILE.value


def aligned_args(args: FloydArgs) -> FloydArgs:
    return FloydArgs._make((*map(aligned, args[:5]), *args[5:]))


def _broadcast_strides(term: Tensor | None) -> tuple[int | None, ...] | None:
    if term is None:
        return None
    *outer, k, j = (
        0 if size == 1 else stride for size, stride in zip(term.shape, term.stride(), strict=True)
    )
    return *(stride * SPREAD.value for stride in outer), k * SPREAD.value or None, j


class Plan:
    """Makes the launches for one piece of a call. `args` are already cut to the piece."""

    def __init__(
        self, problem: Problem, piece: Piece, args: FloydArgs, score_dtype: torch.dtype
    ) -> None:
        batch, heads, ni, nk, nj = args.score_shape
        self.tilings = tilings(problem)
        self.dtype = problem.dtype
        self.score_dtype = score_dtype
        self.all_heads = batch * heads
        self.ni, self.nk, self.nj = ni, nk, nj
        self.keep_scale = 1 / (1 - args.dropout_p)

        self.scores = self.all_heads * ni * nk * cdiv(nj, RUN) * RUN
        self._common = {
            "heads": heads,
            "ni": ni,
            "nk": nk,
            "nj": nj,
            "D": problem.head_size,
            "ALIGN": row_alignment(problem.head_size, problem.dtype),
            "PRECISION": dot_precision(problem),
        }
        unit = FP16_SCORE_UNIT if score_dtype == torch.float16 else 1.0
        threshold = dropout.threshold(args.dropout_p)
        self.softmax_arguments = {
            "q_strides": by_i(args.q),
            "k_strides": by_i(args.k_ij),
            "v_strides": by_i(args.v_ij),
            "mask_strides": _broadcast_strides(args.mask),
            "bias_strides": _broadcast_strides(args.bias),
            "scale": args.scale,
            "UNIT": unit,
            "softcap": args.softcap,
            "origin": tuple(span.start * SPREAD.value for span in piece),
            "threshold": threshold - (threshold >> 31 << 32),  # the same bits as an int32
            "keep_scale": self.keep_scale,
        }
        self.score_arguments = {
            "q_strides": by_k(args.q),
            "k_strides": by_k(args.k_jk),
            "scale": args.scale / unit,
        }

    def launch(self, kernel: Any, slabs: int, extents: list[int], **arguments: Any) -> Launch:
        """A launch with a program for each tile of each of `extents` in every slab."""
        tiling = getattr(self.tilings, kernel.__name__)
        tiles = sum(cdiv(extent, tiling.rows) for extent in extents)
        if tiling.registers is not None:
            arguments["maxnreg"] = tiling.registers
        return Launch(
            kernel,
            (self.all_heads * slabs * tiles,),
            ROWS=tiling.rows,
            STEP=tiling.step,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **self._common,
            **arguments,
        )

    def score_buffers(self) -> dict[str, Buffer]:
        """The k_jk scores, and the weights, which overwrite them if they are as wide."""
        shared = self.score_dtype.itemsize == self.dtype.itemsize
        return {
            "scores": Buffer(self.scores, self.score_dtype),
            "weights": Buffer(self.scores, self.dtype, over="scores" if shared else None),
        }


def score_bytes(dtype: torch.dtype, score_dtype: torch.dtype) -> int:
    """What `Plan.score_buffers` takes for one score."""
    shared = score_dtype.itemsize == dtype.itemsize
    return dtype.itemsize + (0 if shared else score_dtype.itemsize)
