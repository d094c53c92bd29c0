"""The stages that are plain matrix products into and out of the workspace."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from attn_dispatch_triton.floyd.dot import dot
from attn_dispatch_triton.floyd.tiles import (
    indices,
    inside,
    load_rows,
    load_scores,
    locate,
    matrix,
    padded,
    pair_index,
    sheet_at_i,
    sheet_at_k,
    span,
    store_rows,
    store_scores,
)

FP16_MAX = tl.constexpr(65504.0)


@triton.jit
def _store_products(
    products, sheet, left, source, i, nj, scale,
    D: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """products[i,j] = left[i] . source[j]. With a `scale` they are scores."""
    tl.assume(nj > 0)
    for first in range(0, nj, STEP):
        j = span(first, nj, STEP)
        product = dot(left, load_rows(source, j, D, ALIGN), None, PRECISION, TRANSPOSE_B=True)
        if scale is not None:
            product *= scale
            # Scores saturate. An overflowing gradient must not: the loss scaler looks for it.
            if products.dtype.element_ty == tl.float16:
                product = tl.clamp(product, -FP16_MAX, FP16_MAX, tl.PropagateNan.ALL)
        store_scores(products, sheet, i, j, product)


@triton.jit(do_not_specialize=["heads", "ni", "nk", "nj"])
def jk_products(
    q, k_jk, scores, grad_out, v_jk, grad_weights, out, grad_lse, delta,
    q_strides, k_strides, grad_out_strides, v_strides, out_strides, heads, ni, nk, nj, scale,
    D: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The k_jk term of the scores, batched over k.

    With `grad_out`, as many programs again write the v_jk term of the weights' gradient, and
    `delta`, which the derivative of the softmax subtracts from it.
    """
    tiles = tl.cdiv(ni, ROWS)
    head, k, tile = locate(tiles if grad_out is None else 2 * tiles, nk, REVERSED=False)
    sheet = sheet_at_k(head, k, ni, nk, nj)
    if tile < tiles:
        i = span(tile * ROWS, ni, ROWS)
        queries = load_rows(matrix(q, q_strides, head, heads, k), i, D, ALIGN)
        keys = matrix(k_jk, k_strides, head, heads, k)
        _store_products(scores, sheet, queries, keys, i, nj, scale, D, ALIGN, PRECISION, STEP)
    elif grad_out is not None:
        i = span((tile - tiles) * ROWS, ni, ROWS)
        upstream = load_rows(matrix(grad_out, grad_out_strides, head, heads, k), i, D, ALIGN)
        outputs = load_rows(matrix(out, out_strides, head, heads, k), i, D, ALIGN)
        pair = pair_index(head, indices(i), k, ni, nk)
        term = tl.sum(upstream.to(tl.float32) * outputs.to(tl.float32), 1)
        if grad_lse is not None:
            term -= tl.load(grad_lse + pair, mask=inside(i))
        tl.store(delta + pair, term, mask=inside(i))
        values = matrix(v_jk, v_strides, head, heads, k)
        _store_products(
            grad_weights, sheet, upstream, values, i, nj, None, D, ALIGN, PRECISION, STEP
        )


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
        total = dot(tile, load_rows(source, j, D, ALIGN), total, PRECISION)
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
        tile = load_scores(weights, sheet, i, j)
        total = dot(tile, load_rows(source, i, D, ALIGN), total, PRECISION, TRANSPOSE_A=True)
    return total


@triton.jit(do_not_specialize=["heads", "ni", "nk", "nj"])
def jk_output(
    weights, rescales, v_jk, out,
    v_strides, out_strides, heads, ni, nk, nj,
    D: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Adds the v_jk term to the output, batched over k. STEP must be that of `ij_attention`."""
    head, k, tile = locate(tl.cdiv(ni, ROWS), nk, REVERSED=False)
    i = span(tile * ROWS, ni, ROWS)
    rescales += pair_index(head, indices(i), 0, ni, nk) * (tl.cdiv(nj, STEP) + 1) + nk + k
    target = matrix(out, out_strides, head, heads, k)
    ij_term = load_rows(target, i, D, ALIGN)
    total = _sum_over_pivots(
        weights, sheet_at_k(head, k, ni, nk, nj), matrix(v_jk, v_strides, head, heads, k),
        rescales, nk, i, nj, D, ALIGN, PRECISION, STEP,
    )  # fmt: skip
    # Rounded like the other term, so that opposite values cancel exactly.
    jk_term = total.to(ij_term.dtype)
    store_rows(target, i, ij_term.to(tl.float32) + jk_term.to(tl.float32), D, ALIGN)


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
    head, k, tile = locate(2 * pivot_tiles + tl.cdiv(ni, ROWS), nk, REVERSED=False)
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
    head, i, tile = locate(tl.cdiv(nk, ROWS), ni, REVERSED=True)
    k = span(tile * ROWS, nk, ROWS)
    target = matrix(grad_q, grad_q_strides, head, heads, i)
    jk_term = load_rows(target, k, D, ALIGN)
    total = _sum_over_pivots(
        grad_scores, sheet_at_i(head, i, ni, nk, nj), matrix(k_ij, k_strides, head, heads, i),
        None, nk, k, nj, D, ALIGN, PRECISION, STEP,
    )  # fmt: skip
    store_rows(target, k, jk_term.to(tl.float32) + scale * total, D, ALIGN)
