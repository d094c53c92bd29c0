"""The forward: k_jk scores, attention over the ij tensors, then the v_jk term."""

import functools

import torch
from triton import cdiv

from attn_dispatch.plugin import FloydArgs, Problem, Result
from attn_dispatch_triton.floyd import products, softmax
from attn_dispatch_triton.floyd.pieces import Piece, pieces
from attn_dispatch_triton.floyd.plan import Plan, aligned_args, by_i, by_k, score_bytes
from attn_dispatch_triton.limits import dot_precision

# More than the backward's, at no higher peak: the gradients do not exist yet.
BUDGET_IN_INPUTS = 9


class ForwardPlan(Plan):
    def __init__(
        self,
        problem: Problem,
        piece: Piece,
        args: FloydArgs,
        result: Result,
        score_dtype: torch.dtype,
    ) -> None:
        super().__init__(problem, piece, args, score_dtype)
        self.jk_products = self.launch(
            products.jk_products,
            self.nk,
            [self.ni],
            grad_out_strides=None,
            v_strides=None,
            out_strides=None,
            **self.score_arguments,
        )
        # Without fused multiply-adds, the two value terms go through the very same roundings.
        self.attention = self.launch(
            softmax.ij_attention,
            self.ni,
            [self.nk],
            out_strides=by_i(result.out),
            enable_fp_fusion=False,
            **self.softmax_arguments,
        )
        self.output = self.launch(
            products.jk_output,
            self.nk,
            [self.ni],
            v_strides=by_k(args.v_jk),
            out_strides=by_k(result.out),
            enable_fp_fusion=False,
        )
        steps = cdiv(self.nj, self.tilings.ij_attention.step)
        self.rescales = self.all_heads * self.ni * (steps + 1) * self.nk

    def run(self, args: FloydArgs, result: Result) -> None:
        q, k_ij, v_ij, k_jk, v_jk, mask, bias, seed = args[:8]
        scores, weights = self.score_buffers(q)
        self.jk_products(q, k_jk, scores, None, None, None, None, None, None)
        rescales = result.lse.new_empty(self.rescales)
        self.attention(q, k_ij, v_ij, scores, weights, rescales, mask, bias, seed, *result)
        self.output(weights, rescales, v_jk, result.out)


def _forward(score_dtype: torch.dtype, problem: Problem, args: FloydArgs, result: Result) -> None:
    args = aligned_args(args)
    strides = [tensor.stride() for tensor in args[:5]]
    key = ("floyd forward", score_dtype, dot_precision(problem), result.row_max is None, *strides)
    plans = problem.memo.setdefault(key, {})
    # Pieces of i are independent.
    parts = pieces(problem, "i", score_bytes(problem.dtype, score_dtype), BUDGET_IN_INPUTS)
    for piece in parts:
        inputs, outputs = args, result
        if len(parts) > 1:
            inputs = piece.cut_args(args)
            outputs = Result._make(None if t is None else piece.cut(t, "bhi") for t in result)
        if (plan := plans.get(piece)) is None:
            plan = plans[piece] = ForwardPlan(problem, piece, inputs, outputs, score_dtype)
        plan.run(inputs, outputs)


fast = functools.partial(_forward, torch.float16)
exact = functools.partial(_forward, torch.float32)
