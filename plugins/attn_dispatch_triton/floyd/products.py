"""The stages that are plain matrix products into and out of the workspace."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from attn_dispatch_triton.floyd.tiles import (
    load_rows, load_scores, locate, matrix, padded, pair_index, sheet, store_rows, store_scores,
)

FP16_MAX = tl.constexpr(65504.0)


@triton.jit(do_not_specialize=["heads", "ni", "nk", "nj"])
def jk_products(
    pairs, pivots, products, out, grad_lse, delta,
    pair_strides, pivot_strides, work_strides, out_strides, heads, ni, nk, nj, factor,
    SATURATE: tl.constexpr, D: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """products[i,k,j] = factor * pairs[i,k] . pivots[j,k], batched over k.

    With `delta`, `pairs` is the output's gradient, and delta[i,k] gets the term that the softmax's
    derivative subtracts.
    """
    head, k, tile = locate(tl.cdiv(ni, ROWS), nk)
    i = tile * ROWS + tl.arange(0, ROWS)
    left = load_rows(matrix(pairs, pair_strides, head, heads, k), i, ni, D, ALIGN)
    if delta is not None:
        outputs = load_rows(matrix(out, out_strides, head, heads, k), i, ni, D, ALIGN)
        pair = pair_index(head, i, k, ni, nk)
        term = tl.sum(left.to(tl.float32) * outputs.to(tl.float32), 1)
        if grad_lse is not None:
            term -= tl.load(grad_lse + pair, mask=i < ni)
        tl.store(delta + pair, term, mask=i < ni)

    source = matrix(pivots, pivot_strides, head, heads, k)
    target = sheet(products, work_strides, head, k)
    for first in range(0, nj, STEP):
        j = first + tl.arange(0, STEP)
        right = load_rows(source, j, nj, D, ALIGN)
        product = factor * tl.dot(left, tl.trans(right), input_precision=PRECISION)
        if SATURATE:
            product = tl.clamp(product, -FP16_MAX, FP16_MAX, propagate_nan=tl.PropagateNan.ALL)
        store_scores(target, i, ni, j, nj, product)


@triton.jit
def _sum_over_pivots(
    weights, source, rescales, rescale_stride, rows, count, nj,
    D: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """sum_j weights[row,j] * source[j]. `rescales` replays the steps of an online softmax."""
    total = tl.zeros((rows.shape[0], padded(D)), tl.float32)
    for first in range(0, nj, STEP):
        j = first + tl.arange(0, STEP)
        if rescales is not None:
            step = rescales + tl.cast(first // STEP, tl.int64) * rescale_stride
            total *= tl.load(step, mask=rows < count, other=0.0)[:, None]
        tile = load_scores(weights, rows, count, j, nj)
        total = tl.dot(tile, load_rows(source, j, nj, D, ALIGN), total, input_precision=PRECISION)
    return total


@triton.jit
def _sum_over_pairs(
    weights, source, j, ni, nj,
    D: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """sum_i weights[i,j] * source[i]."""
    total = tl.zeros((j.shape[0], padded(D)), tl.float32)
    for first in range(0, ni, STEP):
        i = first + tl.arange(0, STEP)
        tile = tl.trans(load_scores(weights, i, ni, j, nj))
        total = tl.dot(tile, load_rows(source, i, ni, D, ALIGN), total, input_precision=PRECISION)
    return total


@triton.jit(do_not_specialize=["heads", "ni", "nk", "nj"])
def jk_output(
    weights, rescales, v_jk, out,
    work_strides, v_strides, out_strides, heads, ni, nk, nj,
    D: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Adds the v_jk term to the output, batched over k. STEP must be that of `ij_attention`."""
    head, k, tile = locate(tl.cdiv(ni, ROWS), nk)
    i = tile * ROWS + tl.arange(0, ROWS)
    steps = tl.cdiv(nj, STEP)
    rescales += pair_index(head, i, 0, ni, nk) * (steps + 1) + k
    target = matrix(out, out_strides, head, heads, k)
    ij_term = load_rows(target, i, ni, D, ALIGN)
    normaliser = tl.load(rescales + steps.to(tl.int64) * nk, mask=i < ni)
    total = _sum_over_pivots(
        sheet(weights, work_strides, head, k), matrix(v_jk, v_strides, head, heads, k),
        rescales, nk, i, ni, nj, D, ALIGN, PRECISION, STEP,
    )  # fmt: skip
    store_rows(target, i, ni, ij_term.to(tl.float32) + total * normaliser[:, None], D, ALIGN)


@triton.jit(do_not_specialize=["heads", "ni", "nk", "nj"])
def jk_gradients(
    weights, grad_scores, q, grad_out, k_jk, grad_q, grad_k, grad_v,
    work_strides, q_strides, grad_out_strides, k_strides, grad_q_strides, grad_k_strides,
    grad_v_strides, heads, ni, nk, nj, scale, keep_scale,
    ACCUMULATE: tl.constexpr, D: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The gradients of k_jk and v_jk, and the k_jk term of q's, batched over k.

    The three share a launch so that the second reader of a slab of `grad_scores` finds it in L2.
    """
    pivot_tiles = tl.cdiv(nj, ROWS)
    head, k, tile = locate(2 * pivot_tiles + tl.cdiv(ni, ROWS), nk)
    slab = sheet(grad_scores, work_strides, head, k)
    if tile < pivot_tiles:
        j = tile * ROWS + tl.arange(0, ROWS)
        total = keep_scale * _sum_over_pairs(
            sheet(weights, work_strides, head, k),
            matrix(grad_out, grad_out_strides, head, heads, k),
            j, ni, nj, D, ALIGN, PRECISION, STEP,
        )  # fmt: skip
        store_rows(matrix(grad_v, grad_v_strides, head, heads, k), j, nj, total, D, ALIGN)
    elif tile < 2 * pivot_tiles:
        j = (tile - pivot_tiles) * ROWS + tl.arange(0, ROWS)
        total = scale * _sum_over_pairs(
            slab, matrix(q, q_strides, head, heads, k), j, ni, nj, D, ALIGN, PRECISION, STEP
        )
        store_rows(matrix(grad_k, grad_k_strides, head, heads, k), j, nj, total, D, ALIGN)
    else:
        i = (tile - 2 * pivot_tiles) * ROWS + tl.arange(0, ROWS)
        total = scale * _sum_over_pivots(
            slab, matrix(k_jk, k_strides, head, heads, k),
            None, None, i, ni, nj, D, ALIGN, PRECISION, STEP,
        )  # fmt: skip
        target = matrix(grad_q, grad_q_strides, head, heads, k)
        if ACCUMULATE:
            total += load_rows(target, i, ni, D, ALIGN)
        store_rows(target, i, ni, total, D, ALIGN)


@triton.jit(do_not_specialize=["heads", "ni", "nk", "nj"])
def ij_query_gradient(
    grad_scores, k_ij, grad_q,
    work_strides, k_strides, grad_q_strides, heads, ni, nk, nj, scale,
    D: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Adds the k_ij term to q's gradient, batched over i."""
    head, i, tile = locate(tl.cdiv(nk, ROWS), ni)
    k = tile * ROWS + tl.arange(0, ROWS)
    target = matrix(grad_q, grad_q_strides, head, heads, i)
    jk_term = load_rows(target, k, nk, D, ALIGN)
    total = _sum_over_pivots(
        sheet(grad_scores, work_strides, head, i), matrix(k_ij, k_strides, head, heads, i),
        None, None, k, nk, nj, D, ALIGN, PRECISION, STEP,
    )  # fmt: skip
    store_rows(target, k, nk, jk_term.to(tl.float32) + scale * total, D, ALIGN)
