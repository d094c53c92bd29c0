"""The backward. Every sum belongs to one program, so it needs no atomics and is deterministic."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch.plugin import FloydArgs, Problem, Result, Upstream
from attn_dispatch_triton.floyd import products, softmax
from attn_dispatch_triton.floyd.pieces import AXES, Piece, pieces
from attn_dispatch_triton.floyd.plan import Plan, aligned_args, by_i, by_k, score_bytes
from attn_dispatch_triton.launch import aligned
from attn_dispatch_triton.limits import dot_precision

# As much as the output and the five gradients take.
BUDGET_IN_INPUTS = 6


class Outputs(NamedTuple):
    """What the forward returned, and the gradients that arrive for it."""

    out: Tensor
    lse: Tensor
    grad_out: Tensor
    grad_lse: Tensor | None


class BackwardPlan(Plan):
    def __init__(
        self,
        problem: Problem,
        piece: Piece,
        args: FloydArgs,
        outputs: Outputs,
        grads: Mapping[str, Tensor],
        score_dtype: torch.dtype,
    ) -> None:
        super().__init__(problem, piece, args, score_dtype)
        self.jk_products = self.launch(
            products.jk_products,
            self.nk,
            [self.ni, self.ni],
            grad_out_strides=by_k(outputs.grad_out),
            v_strides=by_k(args.v_jk),
            out_strides=by_k(outputs.out),
            **self.score_arguments,
        )
        self.ij_gradients = self.launch(
            softmax.ij_gradients,
            self.ni,
            [self.nj],
            grad_out_strides=by_i(outputs.grad_out),
            grad_k_strides=by_i(grads["k_ij"]),
            grad_v_strides=by_i(grads["v_ij"]),
            STAGES=self.tilings.ij_gradients.stages,
            **self.softmax_arguments,
        )
        self.jk_gradients = self.launch(
            products.jk_gradients,
            self.nk,
            [self.nj, self.nj, self.ni],
            q_strides=by_k(args.q),
            grad_out_strides=by_k(outputs.grad_out),
            k_strides=by_k(args.k_jk),
            grad_q_strides=by_k(grads["q"]),
            grad_k_strides=by_k(grads["k_jk"]),
            grad_v_strides=by_k(grads["v_jk"]),
            scale=args.scale,
            keep_scale=self.keep_scale,
            ACCUMULATE=piece.j.start > 0,
        )
        self.ij_query_gradient = self.launch(
            products.ij_query_gradient,
            self.ni,
            [self.nk],
            k_strides=by_i(args.k_ij),
            grad_q_strides=by_i(grads["q"]),
            scale=args.scale,
        )

    def run(self, args: FloydArgs, outputs: Outputs, grads: Mapping[str, Tensor]) -> None:
        q, k_ij, v_ij, k_jk, v_jk, mask, bias, seed = args[:8]
        out, lse, grad_out, grad_lse = outputs
        scores, weights = self.score_buffers(q)
        grad_scores = q.new_empty(self.scores)
        delta = lse.new_empty(lse.shape)
        self.jk_products(q, k_jk, scores, grad_out, v_jk, grad_scores, out, grad_lse, delta)
        self.ij_gradients(
            q, k_ij, v_ij, grad_out, lse, delta, scores, weights, grad_scores, mask, bias, seed,
            grads["k_ij"], grads["v_ij"],
        )  # fmt: skip
        self.jk_gradients(
            weights, grad_scores, q, grad_out, k_jk, grads["q"], grads["k_jk"], grads["v_jk"]
        )
        self.ij_query_gradient(grad_scores, k_ij, grads["q"])


def _backward(
    score_dtype: torch.dtype,
    problem: Problem,
    args: FloydArgs,
    result: Result,
    upstream: Upstream,
    grads: Mapping[str, Tensor],
) -> None:
    args = aligned_args(args)
    outputs = Outputs(aligned(result.out), result.lse, aligned(upstream.out), upstream.lse)
    strides = [tensor.stride() for tensor in (*args[:5], outputs.out, outputs.grad_out)]
    key = ("floyd backward", score_dtype, dot_precision(problem), upstream.lse is None, *strides)
    plans = problem.memo.setdefault(key, {})
    # Pieces of j finish four of the gradients, and add up to q's.
    bytes_per_score = score_bytes(problem.dtype, score_dtype) + problem.dtype.itemsize
    parts = pieces(problem, "j", bytes_per_score, BUDGET_IN_INPUTS)
    grad_q = grads["q"]
    if parts[-1].j.start > 0 and grad_q.dtype != torch.float32:
        grads = {**grads, "q": torch.empty_like(grad_q, dtype=torch.float32)}
    for piece in parts:
        inputs, pairs, targets = args, outputs, grads
        if len(parts) > 1:
            inputs = piece.cut_args(args)
            pairs = Outputs._make(None if t is None else piece.cut(t, "bh") for t in outputs)
            targets = {name: piece.cut(grad, AXES[name]) for name, grad in grads.items()}
        if (plan := plans.get(piece)) is None:
            plan = plans[piece] = BackwardPlan(problem, piece, inputs, pairs, targets, score_dtype)
        plan.run(inputs, pairs, targets)
    if grads["q"] is not grad_q:
        grad_q.copy_(grads["q"])


fast = functools.partial(_backward, torch.float16)
exact = functools.partial(_backward, torch.float32)
