"""The forward: k_jk scores, attention over the ij tensors, then the v_jk term."""

import functools
import operator

import torch
from triton import cdiv

from attn_dispatch.plugin import FloydArgs, Problem, Result
from attn_dispatch_triton.floyd import products, softmax
from attn_dispatch_triton.floyd.pieces import pieces
from attn_dispatch_triton.floyd.pipeline import ABSENT, Buffer, Pipeline
from attn_dispatch_triton.floyd.plan import (
    Plan,
    ScoreFormat,
    aligned_args,
    by_i,
    by_k,
    input_tensors,
    operands,
)
from attn_dispatch_triton.limits import dot_precision

# More than the backward's, at no higher peak: the gradients do not exist yet.
BUDGET_IN_INPUTS = 9


def _pipeline(plan: Plan, result: Result) -> Pipeline:
    out, lse, row_max = operands(result, len(plan.inputs))
    steps = cdiv(plan.nj, plan.tilings.ij_attention.step)
    rescales = Buffer(plan.pairs * (steps + 1), torch.float32)
    jk_products = plan.stage(
        products.jk_products,
        plan.nk,
        [plan.ni],
        **plan.score_arguments,
        **by_k(grad_out=ABSENT, v_jk=ABSENT, out=ABSENT),
        grad_weights=ABSENT,
        grad_lse=ABSENT,
        means=ABSENT,
    )
    # Without fused multiply-adds, the two value terms go through the very same roundings.
    ij_attention = plan.stage(
        softmax.ij_attention,
        plan.ni,
        [plan.nk],
        **plan.softmax_arguments,
        **by_i(out=out),
        lse=lse,
        row_max=row_max,
        rescales=rescales,
        enable_fp_fusion=False,
    )
    jk_output = plan.stage(
        products.jk_output,
        plan.nk,
        [plan.ni],
        **by_k(v_jk=plan.inputs.v_jk, out=out),
        weights=plan.weights,
        REPLAY_STEP=plan.tilings.ij_attention.step,
        rescales=rescales,
        enable_fp_fusion=False,
    )
    count = len(plan.inputs) + len(result)
    return Pipeline(count, plan.dtype, [jk_products, ij_attention, jk_output])


def _forward(rounded: bool, problem: Problem, args: FloydArgs, result: Result) -> None:
    given = input_tensors(args)
    key = ("floyd forward", rounded, dot_precision(problem), result.row_max is None)
    # The usual call is one piece that needs no copies, and its pipeline is kept under `key` alone.
    if (whole := problem.memo.get(key)) and whole.replay(given + result):
        return

    args = aligned_args(args)
    pipelines = problem.memo.setdefault((key, *(tensor.stride() for tensor in args[:5])), {})
    held = ScoreFormat.of(problem.dtype, rounded)
    # Pieces of i are independent.
    parts = pieces(problem, "i", held.nbytes, BUDGET_IN_INPUTS)
    for piece in parts:
        inputs = piece.cut_args(args)
        outputs = Result._make(None if t is None else piece.cut(t, "bhi") for t in result)
        if piece not in pipelines:
            pipelines[piece] = _pipeline(Plan(problem, piece, inputs, held), outputs)
        pipelines[piece](input_tensors(inputs) + outputs)
    if len(parts) == 1 and all(map(operator.is_, given, input_tensors(args))):
        problem.memo[key] = pipelines[parts[0]]


fast = functools.partial(_forward, True)
exact = functools.partial(_forward, False)
