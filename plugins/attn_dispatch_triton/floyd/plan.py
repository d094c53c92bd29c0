"""What the forward and the backward share in setting up the stages for one piece."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv
from triton.language import constexpr

from attn_dispatch.plugin import FloydArgs, Problem, dropout
from attn_dispatch_triton.floyd.pieces import RUN, Piece, offset_type, row_length
from attn_dispatch_triton.floyd.pipeline import ABSENT, Buffer, Operand, Stage
from attn_dispatch_triton.floyd.tiles import SPREAD
from attn_dispatch_triton.floyd.tuning import tilings
from attn_dispatch_triton.launch import Launch, aligned, row_alignment
from attn_dispatch_triton.limits import dot_precision
from attn_dispatch_triton.triton_private import parameter_names

# fp16 scores are held in this unit. A softmax feels only absolute errors, and the subnormals still
# resolve 2**-12, while the largest score rises from 65,504 to 2.7e8. Larger ones saturate.
FP16_SCORE_UNIT = 4096.0


class Inputs(NamedTuple):
    """The tensors of FloydArgs. They are the first operands of both directions."""

    q: Operand
    k_ij: Operand
    v_ij: Operand
    k_jk: Operand
    v_jk: Operand
    mask: Operand
    bias: Operand
    seed: Operand
    lengths: Operand


def input_tensors(args: FloydArgs) -> tuple[Tensor | None, ...]:
    return (*args[:8], args.lengths)


def aligned_args(args: FloydArgs) -> FloydArgs:
    lengths = None if args.lengths is None else aligned(args.lengths)
    return FloydArgs._make((*map(aligned, args[:5]), *args[5:]))._replace(lengths=lengths)


def operands(tensors: Sequence[Tensor | None], first: int = 0) -> list[Operand]:
    return [
        Operand(n, None if t is None else t.stride(), None if t is None else t.shape)
        for n, t in enumerate(tensors, first)
    ]


def _batched(slab: int, row: int, tensors: dict[str, Operand]) -> dict[str, Any]:
    arguments: dict[str, Any] = dict(tensors)
    for name, (_, strides, shape) in tensors.items():
        arguments[f"{name}_strides"] = None
        if strides and shape:
            within = strides[row] * SPREAD.value, offset_type(strides[row] * shape[row])
            arguments[f"{name}_strides"] = *strides[:2], strides[slab], *within
    return arguments


def by_i(**tensors: Operand) -> dict[str, Any]:
    """Each tensor, and its strides as `tiles.matrix` takes them, with a slab for each i."""
    return _batched(2, 3, tensors)


def by_k(**tensors: Operand) -> dict[str, Any]:
    """The same with a slab for each k."""
    return _batched(3, 2, tensors)


def _broadcast_strides(term: Tensor | None) -> tuple[int | None, ...] | None:
    if term is None:
        return None
    *outer, k, j = (
        0 if size == 1 else stride for size, stride in zip(term.shape, term.stride(), strict=True)
    )
    return *(stride * SPREAD.value for stride in outer), k * SPREAD.value or None, j


class ScoreFormat(NamedTuple):
    """How the workspace holds the k_jk scores, and the weights that come of them."""

    scores: torch.dtype
    low_bits: bool
    """A further byte for each score."""
    weights: torch.dtype

    @classmethod
    def of(cls, dtype: torch.dtype, rounded: bool) -> "ScoreFormat":
        # Beside fp16 inputs, fp16 scores can make the result twice as wrong as the plain formula's.
        low_bits = rounded and dtype == torch.float16
        return cls(torch.float16 if rounded else torch.float32, low_bits, dtype)

    @property
    def rounded(self) -> bool:
        return self.scores == torch.float16

    @property
    def overwritten(self) -> bool:
        """Whether the weights take the place of the scores."""
        return self.scores.itemsize == self.weights.itemsize

    @property
    def nbytes(self) -> int:
        weights = 0 if self.overwritten else self.weights.itemsize
        return self.scores.itemsize + self.low_bits + weights


class Plan:
    """Makes the stages for one piece of a call. `args` are already cut to the piece."""

    def __init__(self, problem: Problem, piece: Piece, args: FloydArgs, held: ScoreFormat) -> None:
        batch, heads, ni, nk, nj = args.score_shape
        self.tilings = tilings(problem, held.rounded)
        self.dtype, self.rounded = problem.dtype, held.rounded
        self._heads = heads, batch
        self.ni, self.nk, self.nj = ni, nk, nj
        self.scale, self.keep_scale = args.scale, 1 / (1 - args.dropout_p)
        self.inputs = inputs = Inputs._make(operands(input_tensors(args)))

        row = row_length(nj)
        self.pairs = batch * heads * ni * nk
        scores = Buffer(self.pairs * row, held.scores)
        low_bits = Buffer(scores.size, torch.int8) if held.low_bits else ABSENT
        self.weights = Buffer(scores.size, held.weights, scores if held.overwritten else None)
        placed = args.seed is not None or args.lengths is not None
        self._common = {
            "lengths": inputs.lengths,
            # As a constant, the stride of k costs no registers. It changes only with the tilings.
            "layout": (nk * row, nk * RUN, constexpr(min(row, RUN)), offset_type(ni * nk * row)),
            "origin": tuple(span.start * SPREAD.value for span in piece) if placed else None,
            "ni": ni,
            "nk": nk,
            "nj": nj,
            "D": problem.head_size,
            "ALIGN": row_alignment(problem.head_size, problem.dtype),
            "PRECISION": dot_precision(problem),
        }
        unit = FP16_SCORE_UNIT if held.rounded else 1.0
        threshold = dropout.threshold(args.dropout_p)
        self.score_arguments = by_k(q=inputs.q, k_jk=inputs.k_jk) | {
            "scores": scores,
            "low_bits": low_bits,
            "scale": args.scale / unit,
        }
        self.softmax_arguments = by_i(q=inputs.q, k_ij=inputs.k_ij, v_ij=inputs.v_ij) | {
            "jk_scores": scores,
            "low_bits": low_bits,
            "weights": self.weights,
            "mask": inputs.mask,
            "mask_strides": _broadcast_strides(args.mask),
            "bias": inputs.bias,
            "bias_strides": _broadcast_strides(args.bias),
            "seed": inputs.seed,
            "scale": args.scale,
            "UNIT": unit,
            "softcap": args.softcap,
            "threshold": threshold - (threshold >> 31 << 32),  # the same bits as an int32
            "keep_scale": self.keep_scale,
        }

    def stage(self, kernel: Any, slabs: int, extents: list[int], /, **arguments: Any) -> Stage:
        """A stage with a program for each tile of each of `extents` in every slab."""
        tiling = getattr(self.tilings, kernel.__name__)
        tiles = sum(cdiv(extent, tiling.rows) for extent in extents)
        arguments |= self._common | {"ROWS": tiling.rows, "STEP": tiling.step}
        if tiling.registers is not None:
            arguments["maxnreg"] = tiling.registers
        names = parameter_names(kernel) or inspect.signature(kernel.fn).parameters
        tensors = [arguments.pop(n) for n in names if isinstance(arguments[n], Operand | Buffer)]
        grid = (slabs * tiles, *self._heads)
        launch = Launch(kernel, grid, num_warps=tiling.warps, num_stages=tiling.stages, **arguments)
        return Stage(launch, tensors)
