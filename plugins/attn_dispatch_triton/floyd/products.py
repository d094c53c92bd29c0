"""The stages that are plain matrix products into and out of the workspace."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from attn_dispatch_triton.floyd.tiles import (
    indices, inside, load_rows, load_scores, locate, matrix, padded, pair_index, sheet_at_i,
    sheet_at_k, span, store_rows, store_scores,
)

FP16_MAX = tl.constexpr(65504.0)


@triton.jit(do_not_specialize=["heads", "ni", "nk", "nj"])
def jk_products(
    pairs, pivots, products, out, grad_lse, delta,
    pair_strides, pivot_strides, out_strides, heads, ni, nk, nj, factor,
    SATURATE: tl.constexpr, D: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """products[i,k,j] = factor * pairs[i,k] . pivots[j,k], batched over k.

    With `delta`, `pairs` is the output's gradient, and delta[i,k] gets the term that the softmax's
    derivative subtracts.
    """
    head, k, tile = locate(tl.cdiv(ni, ROWS), nk, False)
    i = span(tile * ROWS, ni, ROWS)
    left = load_rows(matrix(pairs, pair_strides, head, heads, k), i, D, ALIGN)
    if delta is not None:
        outputs = load_rows(matrix(out, out_strides, head, heads, k), i, D, ALIGN)
        pair = pair_index(head, indices(i), k, ni, nk)
        term = tl.sum(left.to(tl.float32) * outputs.to(tl.float32), 1)
        if grad_lse is not None:
            term -= tl.load(grad_lse + pair, mask=inside(i))
        tl.store(delta + pair, term, mask=inside(i))

    source = matrix(pivots, pivot_strides, head, heads, k)
    sheet = sheet_at_k(head, k, ni, nk, nj)
    tl.assume(nj > 0)
    for first in range(0, nj, STEP):
        j = span(first, nj, STEP)
        right = load_rows(source, j, D, ALIGN)
        product = factor * tl.dot(left, tl.trans(right), input_precision=PRECISION)
        if SATURATE:
            product = tl.clamp(product, -FP16_MAX, FP16_MAX, propagate_nan=tl.PropagateNan.ALL)
        store_scores(products, sheet, i, j, product)


@triton.jit
def _sum_over_pivots(
    weights, sheet, source, rescales, nk, rows, nj,
    D: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """sum_j weights[row,j] * source[j]. `rescales` replays the steps of an online softmax."""
    total = tl.zeros((rows[2].shape[0], padded(D)), tl.float32)
    if rescales is not None:
        rescale = tl.zeros(rows[2].shape, tl.float32)
    tl.assume(nj > 0)
    for first in range(0, nj, STEP):
        j = span(first, nj, STEP)
        if rescales is not None:
            total *= rescale[:, None]
            # A step ahead, since these scattered loads are slow. The last is the normaliser.
            rescale = tl.load(rescales, mask=inside(rows), other=0.0)
            rescales += nk
        tile = load_scores(weights, sheet, rows, j)
        total = tl.dot(tile, load_rows(source, j, D, ALIGN), total, input_precision=PRECISION)
    if rescales is not None:
        total *= rescale[:, None]
    return total


@triton.jit
def _sum_over_pairs(
    weights, sheet, source, j, ni,
    D: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """sum_i weights[i,j] * source[i]."""
    total = tl.zeros((j[2].shape[0], padded(D)), tl.float32)
    tl.assume(ni > 0)
    for first in range(0, ni, STEP):
        i = span(first, ni, STEP)
        tile = tl.trans(load_scores(weights, sheet, i, j))
        total = tl.dot(tile, load_rows(source, i, D, ALIGN), total, input_precision=PRECISION)
    return total


@triton.jit(do_not_specialize=["heads", "ni", "nk", "nj"])
def jk_output(
    weights, rescales, v_jk, out,
    v_strides, out_strides, heads, ni, nk, nj,
    D: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Adds the v_jk term to the output, batched over k. STEP must be that of `ij_attention`."""
    head, k, tile = locate(tl.cdiv(ni, ROWS), nk, False)
    i = span(tile * ROWS, ni, ROWS)
    rescales += pair_index(head, indices(i), 0, ni, nk) * (tl.cdiv(nj, STEP) + 1) + nk + k
    target = matrix(out, out_strides, head, heads, k)
    ij_term = load_rows(target, i, D, ALIGN)
    total = _sum_over_pivots(
        weights, sheet_at_k(head, k, ni, nk, nj), matrix(v_jk, v_strides, head, heads, k),
        rescales, nk, i, nj, D, ALIGN, PRECISION, STEP,
    )  # fmt: skip
    store_rows(target, i, ij_term.to(tl.float32) + total, D, ALIGN)


@triton.jit(do_not_specialize=["heads", "ni", "nk", "nj"])
def jk_gradients(
    weights, grad_scores, q, grad_out, k_jk, grad_q, grad_k, grad_v,
    q_strides, grad_out_strides, k_strides, grad_q_strides, grad_k_strides, grad_v_strides,
    heads, ni, nk, nj, scale, keep_scale,
    ACCUMULATE: tl.constexpr, D: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The gradients of k_jk and v_jk, and the k_jk term of q's, batched over k.

    The three share a launch so that the second reader of a slab of `grad_scores` finds it in L2.
    """
    pivot_tiles = tl.cdiv(nj, ROWS)
    head, k, tile = locate(2 * pivot_tiles + tl.cdiv(ni, ROWS), nk, False)
    sheet = sheet_at_k(head, k, ni, nk, nj)
    if tile < pivot_tiles:
        j = span(tile * ROWS, nj, ROWS)
        upstream = matrix(grad_out, grad_out_strides, head, heads, k)
        total = _sum_over_pairs(weights, sheet, upstream, j, ni, D, ALIGN, PRECISION, STEP)
        store_rows(matrix(grad_v, grad_v_strides, head, heads, k), j, keep_scale * total, D, ALIGN)
    elif tile < 2 * pivot_tiles:
        j = span((tile - pivot_tiles) * ROWS, nj, ROWS)
        queries = matrix(q, q_strides, head, heads, k)
        total = _sum_over_pairs(grad_scores, sheet, queries, j, ni, D, ALIGN, PRECISION, STEP)
        store_rows(matrix(grad_k, grad_k_strides, head, heads, k), j, scale * total, D, ALIGN)
    else:
        i = span((tile - 2 * pivot_tiles) * ROWS, ni, ROWS)
        total = scale * _sum_over_pivots(
            grad_scores, sheet, matrix(k_jk, k_strides, head, heads, k),
            None, nk, i, nj, D, ALIGN, PRECISION, STEP,
        )  # fmt: skip
        target = matrix(grad_q, grad_q_strides, head, heads, k)
        if ACCUMULATE:
            total += load_rows(target, i, D, ALIGN)
        store_rows(target, i, total, D, ALIGN)


@triton.jit(do_not_specialize=["heads", "ni", "nk", "nj"])
def ij_query_gradient(
    grad_scores, k_ij, grad_q,
    k_strides, grad_q_strides, heads, ni, nk, nj, scale,
    D: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Adds the k_ij term to q's gradient, batched over i."""
    head, i, tile = locate(tl.cdiv(nk, ROWS), ni, True)
    k = span(tile * ROWS, nk, ROWS)
    target = matrix(grad_q, grad_q_strides, head, heads, i)
    jk_term = load_rows(target, k, D, ALIGN)
    total = _sum_over_pivots(
        grad_scores, sheet_at_i(head, i, ni, nk, nj), matrix(k_ij, k_strides, head, heads, i),
        None, nk, k, nj, D, ALIGN, PRECISION, STEP,
    )  # fmt: skip
    store_rows(target, k, jk_term.to(tl.float32) + scale * total, D, ALIGN)
