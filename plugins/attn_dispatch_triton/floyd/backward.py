"""The backward. Every sum belongs to one program, so it needs no atomics and is deterministic."""

import functools
import operator
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch.plugin import FloydArgs, Problem, Result, Upstream
from attn_dispatch_triton.floyd import products, softmax
from attn_dispatch_triton.floyd.pieces import AXES, pieces
from attn_dispatch_triton.floyd.pipeline import Buffer, Pipeline
from attn_dispatch_triton.floyd.plan import INPUTS, Plan, aligned_args, by_i, by_k, score_bytes
from attn_dispatch_triton.launch import aligned
from attn_dispatch_triton.limits import dot_precision

# As much as the output and the five gradients take.
BUDGET_IN_INPUTS = 6

_in_order = operator.itemgetter(*FloydArgs._fields[:5])


class Outputs(NamedTuple):
    """What the forward returned, and the gradients that arrive for it."""

    out: Tensor
    lse: Tensor
    grad_out: Tensor
    grad_lse: Tensor | None


def _pipeline(
    plan: Plan, args: FloydArgs, outputs: Outputs, grads: Mapping[str, Tensor], accumulate: bool
) -> Pipeline:
    jk_products = plan.launch(
        products.jk_products,
        plan.nk,
        [plan.ni, plan.ni],
        grad_out_strides=by_k(outputs.grad_out),
        v_strides=by_k(args.v_jk),
        out_strides=by_k(outputs.out),
        **plan.score_arguments,
    )
    ij_gradients = plan.launch(
        softmax.ij_gradients,
        plan.ni,
        [plan.nj],
        grad_out_strides=by_i(outputs.grad_out),
        grad_k_strides=by_i(grads["k_ij"]),
        grad_v_strides=by_i(grads["v_ij"]),
        STAGES=plan.tilings.ij_gradients.stages,
        **plan.softmax_arguments,
    )
    jk_gradients = plan.launch(
        products.jk_gradients,
        plan.nk,
        [plan.nj, plan.nj, plan.ni],
        q_strides=by_k(args.q),
        grad_out_strides=by_k(outputs.grad_out),
        k_strides=by_k(args.k_jk),
        grad_q_strides=by_k(grads["q"]),
        grad_k_strides=by_k(grads["k_jk"]),
        grad_v_strides=by_k(grads["v_jk"]),
        scale=args.scale,
        keep_scale=plan.keep_scale,
        ACCUMULATE=accumulate,
    )
    ij_query_gradient = plan.launch(
        products.ij_query_gradient,
        plan.ni,
        [plan.nk],
        k_strides=by_i(args.k_ij),
        grad_q_strides=by_i(grads["q"]),
        scale=args.scale,
    )
    buffers = {
        "d_scores": Buffer(plan.scores, plan.dtype),
        "delta": Buffer(outputs.lse.numel(), torch.float32),
    }
    return Pipeline(
        f"{INPUTS} out lse d_out d_lse d_q d_k_ij d_v_ij d_k_jk d_v_jk",
        plan.dtype,
        plan.score_buffers() | buffers,
        [
            (jk_products, "q k_jk scores d_out v_jk d_scores out d_lse delta"),
            (
                ij_gradients,
                "q k_ij v_ij d_out lse delta scores weights d_scores mask bias seed d_k_ij d_v_ij",
            ),
            (jk_gradients, "weights d_scores q d_out k_jk d_q d_k_jk d_v_jk"),
            (ij_query_gradient, "d_scores k_ij d_q"),
        ],
    )


def _backward(
    score_dtype: torch.dtype,
    problem: Problem,
    args: FloydArgs,
    result: Result,
    upstream: Upstream,
    grads: Mapping[str, Tensor],
) -> None:
    given = (*args[:8], result.out, result.lse, *upstream, *_in_order(grads))
    settings = ("floyd backward", score_dtype, dot_precision(problem), upstream.lse is None)
    # The usual call is one piece that needs no copies, and its pipeline is kept under `key`.
    key = (settings, result.out.stride(), upstream.out.stride())
    if (whole := problem.memo.get(key)) and whole.replay(given):
        return

    args = aligned_args(args)
    outputs = Outputs(aligned(result.out), result.lse, aligned(upstream.out_by_row()), upstream.lse)
    strides = [tensor.stride() for tensor in (*args[:5], outputs.out, outputs.grad_out)]
    pipelines = problem.memo.setdefault((settings, *strides), {})
    # Pieces of j finish four of the gradients, and add up to q's.
    bytes_per_score = score_bytes(problem.dtype, score_dtype) + problem.dtype.itemsize
    parts = pieces(problem, "j", bytes_per_score, BUDGET_IN_INPUTS)
    grad_q = grads["q"]
    if parts[-1].j.start > 0 and grad_q.dtype != torch.float32:
        grads = {**grads, "q": torch.empty_like(grad_q, dtype=torch.float32)}
    for piece in parts:
        inputs = piece.cut_args(args)
        pairs = Outputs._make(None if t is None else piece.cut(t, "bh") for t in outputs)
        targets = {name: piece.cut(grad, AXES[name]) for name, grad in grads.items()}
        if piece not in pipelines:
            plan = Plan(problem, piece, inputs, score_dtype)
            pipelines[piece] = _pipeline(plan, inputs, pairs, targets, piece.j.start > 0)
        pipelines[piece](inputs[:8] + pairs + _in_order(targets))
    if len(parts) == 1 and all(map(operator.is_, given, args[:8] + outputs)):
        problem.memo[key] = pipelines[parts[0]]
    if grads["q"] is not grad_q:
        grad_q.copy_(grads["q"])


fast = functools.partial(_backward, torch.float16)
exact = functools.partial(_backward, torch.float32)
