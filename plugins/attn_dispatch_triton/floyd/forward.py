"""The forward: k_jk scores, attention over the ij tensors, then the v_jk term."""

import functools
import operator

import torch
from triton import cdiv

from attn_dispatch.plugin import FloydArgs, Problem, Result
from attn_dispatch_triton.floyd import products, softmax
from attn_dispatch_triton.floyd.pieces import pieces
from attn_dispatch_triton.floyd.pipeline import Buffer, Pipeline
from attn_dispatch_triton.floyd.plan import INPUTS, Plan, aligned_args, by_i, by_k, score_bytes
from attn_dispatch_triton.limits import dot_precision

# More than the backward's, at no higher peak: the gradients do not exist yet.
BUDGET_IN_INPUTS = 9


def _pipeline(plan: Plan, args: FloydArgs, result: Result) -> Pipeline:
    jk_products = plan.launch(
        products.jk_products,
        plan.nk,
        [plan.ni],
        grad_out_strides=None,
        v_strides=None,
        out_strides=None,
        **plan.score_arguments,
    )
    # Without fused multiply-adds, the two value terms go through the very same roundings.
    ij_attention = plan.launch(
        softmax.ij_attention,
        plan.ni,
        [plan.nk],
        out_strides=by_i(result.out),
        enable_fp_fusion=False,
        **plan.softmax_arguments,
    )
    jk_output = plan.launch(
        products.jk_output,
        plan.nk,
        [plan.ni],
        v_strides=by_k(args.v_jk),
        out_strides=by_k(result.out),
        enable_fp_fusion=False,
    )
    steps = cdiv(plan.nj, plan.tilings.ij_attention.step)
    rescales = Buffer(result.lse.numel() * (steps + 1), torch.float32)
    return Pipeline(
        f"{INPUTS} out lse row_max",
        plan.dtype,
        plan.score_buffers() | {"rescales": rescales},
        [
            (jk_products, "q k_jk scores None None None None None None"),
            (ij_attention, "q k_ij v_ij scores weights rescales mask bias seed out lse row_max"),
            (jk_output, "weights rescales v_jk out"),
        ],
    )


def _forward(score_dtype: torch.dtype, problem: Problem, args: FloydArgs, result: Result) -> None:
    key = ("floyd forward", score_dtype, dot_precision(problem), result.row_max is None)
    # The usual call is one piece that needs no copies, and its pipeline is kept under `key` alone.
    if (whole := problem.memo.get(key)) and whole.replay(args[:8] + result):
        return

    given, args = args, aligned_args(args)
    pipelines = problem.memo.setdefault((key, *(tensor.stride() for tensor in args[:5])), {})
    # Pieces of i are independent.
    parts = pieces(problem, "i", score_bytes(problem.dtype, score_dtype), BUDGET_IN_INPUTS)
    for piece in parts:
        inputs = piece.cut_args(args)
        outputs = Result._make(None if t is None else piece.cut(t, "bhi") for t in result)
        if piece not in pipelines:
            pipelines[piece] = _pipeline(Plan(problem, piece, inputs, score_dtype), inputs, outputs)
        pipelines[piece](inputs[:8] + outputs)
    if len(parts) == 1 and all(map(operator.is_, given, args)):
        problem.memo[key] = pipelines[parts[0]]


fast = functools.partial(_forward, torch.float16)
exact = functools.partial(_forward, torch.float32)
