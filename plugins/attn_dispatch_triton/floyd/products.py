"""The stages that are plain matrix products into and out of the workspace."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from attn_dispatch_triton.floyd.dot import dot
from attn_dispatch_triton.floyd.tiles import (
    clear_padding,
    indices,
    inside,
    load_rows,
    locate,
    matrix,
    padded,
    pair_index,
    real_sizes,
    span,
    store_rows,
)
from attn_dispatch_triton.floyd.workspace import (
    load_tile,
    sheet_at_i,
    sheet_at_k,
    store_scores,
    store_tile,
)


@triton.jit(do_not_specialize=["ni", "nk", "nj"])
def jk_products(
    q, k_jk, scores, low_bits, grad_out, v_jk, grad_weights, out, grad_lse, means, lengths,
    q_strides, k_jk_strides, grad_out_strides, v_jk_strides, out_strides,
    layout, origin, ni, nk, nj, scale,
    D: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The k_jk term of the scores, batched over k.

    With `grad_out`, as many programs again write the v_jk term of the weights' gradient. With
    `means`, they also write its weighted mean, which the derivative of the softmax subtracts.
    """
    tiles = tl.cdiv(ni, ROWS)
    head, k, tile = locate(tiles if grad_out is None else 2 * tiles, False)
    real_i, _, real_j = real_sizes(lengths, origin, head, 0, k, ni, nk, nj)
    i = span(tl.where(tile < tiles, tile, tile - tiles) * ROWS, real_i, ROWS)
    if lengths is not None and i[0] >= real_i:
        return
    sheet = sheet_at_k(layout, head, k, ni)
    tl.assume(real_j > 0)
    if grad_out is None or tile < tiles:
        queries = load_rows(matrix(q, q_strides, head, k), i, D, ALIGN)
        key_slab = matrix(k_jk, k_jk_strides, head, k)
        for first in range(0, real_j, STEP):
            j = span(first, real_j, STEP)
            keys = load_rows(key_slab, j, D, ALIGN)
            product = dot(queries, keys, None, PRECISION, TRANSPOSE_B=True)
            store_scores(scores, low_bits, sheet, i, j, product * scale)
    else:
        upstream = load_rows(matrix(grad_out, grad_out_strides, head, k), i, D, ALIGN)
        if means is not None:
            outputs = load_rows(matrix(out, out_strides, head, k), i, D, ALIGN)
            mean = tl.sum(upstream.to(tl.float32) * outputs.to(tl.float32), 1)
            pair = pair_index(head, indices(i), k, ni, nk)
            if grad_lse is not None:
                mean -= tl.load(grad_lse + pair, mask=inside(i))
            tl.store(means + pair, mean, mask=inside(i))
        value_slab = matrix(v_jk, v_jk_strides, head, k)
        for first in range(0, real_j, STEP):
            j = span(first, real_j, STEP)
            values = load_rows(value_slab, j, D, ALIGN)
            product = dot(upstream, values, None, PRECISION, TRANSPOSE_B=True)
            # Unlike a score, it must not saturate: the loss scaler looks for an overflow.
            store_tile(grad_weights, sheet, i, j, product)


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
            # A step ahead, since these scattered loads are slow.
            rescales += nk
            rescale = tl.load(rescales, mask=inside(rows), other=0.0)
        tile = load_tile(weights, sheet, rows, j)
        total = dot(tile, load_rows(source, j, D, ALIGN), total, PRECISION)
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
        tile = load_tile(weights, sheet, i, j)
        total = dot(tile, load_rows(source, i, D, ALIGN), total, PRECISION, TRANSPOSE_A=True)
    return total


@triton.jit(do_not_specialize=["ni", "nk", "nj"])
def jk_output(
    weights, rescales, v_jk, out, lengths,
    v_jk_strides, out_strides, layout, origin, ni, nk, nj, REPLAY_STEP: tl.constexpr,
    D: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Adds the v_jk term to the output, batched over k. REPLAY_STEP is `ij_attention`'s STEP."""
    head, k, tile = locate(tl.cdiv(ni, ROWS), False)
    real_i, _, real_j = real_sizes(lengths, origin, head, 0, k, ni, nk, nj)
    i = span(tile * ROWS, real_i, ROWS)
    if lengths is not None and i[0] >= real_i:
        return
    target = matrix(out, out_strides, head, k)
    ij_term = load_rows(target, i, D, ALIGN)
    sheet, source = sheet_at_k(layout, head, k, ni), matrix(v_jk, v_jk_strides, head, k)
    rescales += pair_index(head, indices(i), 0, ni, nk) * (tl.cdiv(nj, REPLAY_STEP) + 1) + k
    normaliser = tl.load(
        rescales + tl.cdiv(real_j, REPLAY_STEP).to(tl.int64) * nk, mask=inside(i), other=0.0
    )
    if tl.min(normaliser, 0) < 0:
        total = _sum_over_pivots(
            weights, sheet, source, rescales, nk, i, real_j, D, ALIGN, PRECISION, REPLAY_STEP
        )
    else:
        total = _sum_over_pivots(
            weights, sheet, source, None, nk, i, real_j, D, ALIGN, PRECISION, STEP
        )
    total *= tl.abs(normaliser)[:, None]
    # Rounded like the other term, so that opposite values cancel exactly.
    jk_term = total.to(ij_term.dtype)
    store_rows(target, i, ij_term.to(tl.float32) + jk_term.to(tl.float32), D, ALIGN)


@triton.jit
def _either(first, one, other):
    """One of two slabs."""
    return (
        tl.where(first, one[0], other[0]),
        tl.where(first, one[1], other[1]),
        tl.where(first, one[2], other[2]),
    )


@triton.jit(do_not_specialize=["ni", "nk", "nj"])
def jk_gradients(
    weights, grad_scores, q, grad_out, k_jk, grad_q, grad_k, grad_v, lengths,
    q_strides, grad_out_strides, k_jk_strides, grad_q_strides, grad_k_strides, grad_v_strides,
    layout, origin, ni, nk, nj, scale, keep_scale,
    ACCUMULATE: tl.constexpr,
    D: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The gradients of v_jk and k_jk, and the k_jk term of q's, batched over k.

    The three share a launch so that the second reader of a slab of `grad_scores` finds it in L2.
    The first two share a loop as well: with three loops, Triton 3.8 takes twice the shared memory.
    """
    pivot_tiles = tl.cdiv(nj, ROWS)
    head, k, tile = locate(2 * pivot_tiles + tl.cdiv(ni, ROWS), False)
    real_i, _, real_j = real_sizes(lengths, origin, head, 0, k, ni, nk, nj)
    sheet = sheet_at_k(layout, head, k, ni)
    if tile < 2 * pivot_tiles:
        of_values = tile < pivot_tiles
        j = span(tl.where(of_values, tile, tile - pivot_tiles) * ROWS, real_j, ROWS)
        source = _either(
            of_values,
            matrix(grad_out, grad_out_strides, head, k),
            matrix(q, q_strides, head, k),
        )
        target = _either(
            of_values,
            matrix(grad_v, grad_v_strides, head, k),
            matrix(grad_k, grad_k_strides, head, k),
        )
        if lengths is not None:
            clear_padding(target, j, nj, D, ALIGN)
            if j[0] >= real_j:
                return
        factors = tl.where(of_values, weights, grad_scores)
        total = _sum_over_pairs(factors, sheet, source, j, real_i, D, ALIGN, PRECISION, STEP)
        store_rows(target, j, tl.where(of_values, keep_scale, scale) * total, D, ALIGN)
    else:
        i = span((tile - 2 * pivot_tiles) * ROWS, real_i, ROWS)
        q_target = matrix(grad_q, grad_q_strides, head, k)
        if lengths is not None:
            if not ACCUMULATE:
                clear_padding(q_target, i, ni, D, ALIGN)
            if i[0] >= real_i:
                return
        if ACCUMULATE:
            earlier = load_rows(q_target, i, D, ALIGN)
        total = scale * _sum_over_pivots(
            grad_scores, sheet, matrix(k_jk, k_jk_strides, head, k),
            None, nk, i, real_j, D, ALIGN, PRECISION, STEP,
        )  # fmt: skip
        if ACCUMULATE:
            total += earlier
        store_rows(q_target, i, total, D, ALIGN)


@triton.jit(do_not_specialize=["ni", "nk", "nj"])
def ij_query_gradient(
    grad_scores, k_ij, grad_q, lengths,
    k_ij_strides, grad_q_strides, layout, origin, ni, nk, nj, scale,
    D: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Adds the k_ij term to q's gradient, batched over i."""
    head, i, tile = locate(tl.cdiv(nk, ROWS), True)
    _, real_k, real_j = real_sizes(lengths, origin, head, i, 0, ni, nk, nj)
    k = span(tile * ROWS, real_k, ROWS)
    if lengths is not None and k[0] >= real_k:
        return
    target = matrix(grad_q, grad_q_strides, head, i)
    jk_term = load_rows(target, k, D, ALIGN)
    total = _sum_over_pivots(
        grad_scores, sheet_at_i(layout, head, i, ni), matrix(k_ij, k_ij_strides, head, i),
        None, nk, k, real_j, D, ALIGN, PRECISION, STEP,
    )  # fmt: skip
    store_rows(target, k, jk_term.to(tl.float32) + scale * total, D, ALIGN)
