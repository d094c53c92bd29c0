"""The backward. Every sum belongs to one program, so it needs no atomics and is deterministic."""

import functools
import operator
from collections.abc import Mapping

import torch
from torch import Tensor

from attn_dispatch.plugin import FloydArgs, Problem, Result, Upstream
from attn_dispatch_triton.floyd import bias, products, softmax_gradient
from attn_dispatch_triton.floyd.pieces import AXES, Piece, pieces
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
from attn_dispatch_triton.launch import aligned
from attn_dispatch_triton.limits import dot_precision

# As much as the output and the five gradients take.
BUDGET_IN_INPUTS = 6

_VALUES = FloydArgs._fields[:5]
_in_order = operator.itemgetter(*_VALUES)


def _pipeline(plan: Plan, tensors: tuple[Tensor | None, ...], first: bool, last: bool) -> Pipeline:
    """`tensors` follow the inputs. `first` and `last` say which span of j the piece has."""
    inputs = plan.inputs
    out, lse, grad_out, grad_lse, *grads, bias_terms = operands(tensors, len(inputs))
    grad_q, grad_k_ij, grad_v_ij, grad_k_jk, grad_v_jk = grads
    tiling = plan.tilings.ij_gradients
    # A program with all pivots needs no later stage for q. If the LSE is that of these very pivots,
    # it needs no output for the rows' means either.
    all_pivots = first and last and plan.nj <= tiling.rows
    own_means = all_pivots and plan.rounded
    means = ABSENT if own_means else Buffer(plan.pairs, torch.float32)
    grad_scores = Buffer(plan.weights.size, plan.dtype)

    jk_products = plan.stage(
        products.jk_products,
        plan.nk,
        [plan.ni, plan.ni],
        **plan.score_arguments,
        **by_k(grad_out=grad_out, v_jk=inputs.v_jk, out=ABSENT if own_means else out),
        grad_weights=grad_scores,
        grad_lse=grad_lse,
        means=means,
    )
    ij_gradients = plan.stage(
        softmax_gradient.ij_gradients,
        plan.ni,
        [plan.nj],
        **plan.softmax_arguments,
        **by_i(grad_out=grad_out, grad_k=grad_k_ij, grad_v=grad_v_ij),
        **by_i(grad_q=grad_q if all_pivots else ABSENT),
        means=means,
        lse=lse,
        grad_weights=grad_scores,
        grad_scores=grad_scores,
        bias_terms=bias_terms,
        bias_layout=bias.layout(tensors[-1]),
        BY_PIVOT=tiling.by_pivot,
        STAGES=tiling.stages,
    )
    jk_gradients = plan.stage(
        products.jk_gradients,
        plan.nk,
        [plan.nj, plan.nj, plan.ni],
        **by_k(q=inputs.q, grad_out=grad_out, k_jk=inputs.k_jk),
        **by_k(grad_q=grad_q, grad_k=grad_k_jk, grad_v=grad_v_jk),
        weights=plan.weights,
        grad_scores=grad_scores,
        scale=plan.scale,
        keep_scale=plan.keep_scale,
        ACCUMULATE=all_pivots or not first,
    )
    stages = [jk_products, ij_gradients, jk_gradients]
    if not all_pivots:
        ij_query_gradient = plan.stage(
            products.ij_query_gradient,
            plan.ni,
            [plan.nk],
            **by_i(k_ij=inputs.k_ij, grad_q=grad_q),
            grad_scores=grad_scores,
            scale=plan.scale,
        )
        stages.append(ij_query_gradient)
    return Pipeline(len(inputs) + len(tensors), plan.dtype, stages)


def _backward(
    rounded: bool,
    problem: Problem,
    args: FloydArgs,
    result: Result,
    upstream: Upstream,
    grads: Mapping[str, Tensor],
) -> None:
    given = (*input_tensors(args), result.out, result.lse, *upstream)
    grad_bias = grads.get("bias")
    settings = ("floyd backward", rounded, dot_precision(problem), upstream.lse is None, len(grads))
    # The usual call is one piece that needs no copies, and its pipeline is kept under `key`.
    key = (settings, result.out.stride(), upstream.out.stride())
    if whole := problem.memo.get(key):
        terms = None if grad_bias is None else bias.new_terms(args)
        if whole.replay((*given, *_in_order(grads), terms)):
            if grad_bias is not None and terms is not None:
                grad_bias.copy_(bias.total(terms, args.k_ij.shape[3], grad_bias.shape))
            return
        del terms

    args = aligned_args(args)
    out, grad_out = aligned(result.out), aligned(upstream.out_by_row())
    outputs = (out, result.lse, grad_out, upstream.lse)
    strides = [tensor.stride() for tensor in (*args[:5], out, grad_out)]
    pipelines: dict[Piece, Pipeline] = problem.memo.setdefault((settings, *strides), {})
    held = ScoreFormat.of(problem.dtype, rounded)
    score_bytes = held.nbytes + problem.dtype.itemsize + bias.score_bytes(grad_bias, problem.dtype)
    # Pieces of j finish four of the gradients, and add up to q's.
    parts = pieces(problem, "j", score_bytes, BUDGET_IN_INPUTS)
    totals = dict(grads)
    if parts[-1].j.start > 0 and problem.dtype != torch.float32:
        totals["q"] = torch.empty_like(grads["q"], dtype=torch.float32)
    if overlap := grad_bias is not None and bias.pieces_overlap(grad_bias, parts[-1]):
        totals["bias"] = torch.zeros_like(grads["bias"], dtype=torch.float32)
    for piece in parts:
        inputs = piece.cut_args(args)
        targets = {name: piece.cut(total, AXES[name]) for name, total in totals.items()}
        terms = None if grad_bias is None else bias.new_terms(inputs)
        pairs = (None if t is None else piece.cut(t, "bh") for t in outputs)
        tensors = (*pairs, *_in_order(targets), terms)
        if piece not in pipelines:
            ends = piece.j.start == 0, piece.j == parts[-1].j
            plan = Plan(problem, piece, inputs, held)
            pipelines[piece] = _pipeline(plan, tensors, *ends)
        pipelines[piece](input_tensors(inputs) + tensors)
        if terms is not None:
            store = targets["bias"].add_ if overlap else targets["bias"].copy_
            store(bias.total(terms, len(piece.j), targets["bias"].shape))
        del terms, tensors  # before the next piece's are made
    if len(parts) == 1 and all(map(operator.is_, given, input_tensors(args) + outputs)):
        problem.memo[key] = pipelines[parts[0]]
    for name, total in totals.items():
        if total is not grads[name]:
            grads[name].copy_(total)


fast = functools.partial(_backward, True)
exact = functools.partial(_backward, False)
