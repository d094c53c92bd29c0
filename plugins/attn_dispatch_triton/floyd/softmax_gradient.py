"""The backward's stage, batched over i, where the two terms of a score meet.

Its workspace and its loop follow the same rules as those in `softmax.py`.

With BY_PIVOT the tiles are turned to [j, k]. The weights then multiply straight from registers, and
a step may be 16 pairs, with which twice as many blocks fit a multiprocessor.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from attn_dispatch_triton.floyd.dot import dot
from attn_dispatch_triton.floyd.scores import bias_tile, capped, exp, kept, slab_hash, visible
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
    store_tile,
    with_low_bits,
)


@triton.jit
def _turned(tile, BY_PIVOT: tl.constexpr):
    if BY_PIVOT:
        tile = tl.trans(tile)
    return tile


@triton.jit
def _identity(SIZE: tl.constexpr, DTYPE: tl.constexpr):
    index = tl.arange(0, SIZE)
    return (index[:, None] == index[None, :]).to(tl.float32).to(DTYPE)


@triton.jit
def _load_turned(workspace, sheet, k, j, BY_PIVOT: tl.constexpr):
    """A tile, widened to 32 bits.

    An exact product turns it, since Triton prefetches only an operand of one into shared memory.
    """
    tile = load_tile(workspace, sheet, k, j)
    if not BY_PIVOT:
        wide = tile.to(tl.int32 if tile.dtype == tl.int8 else tl.float32)
    elif tile.dtype == tl.int8:
        # Hopper multiplies bytes only along their contiguous axis.
        wide = tl.dot(_identity(tile.shape[1], tile.dtype), tl.trans(tile))
    else:
        wide = tl.dot(tl.trans(tile), _identity(tile.shape[0], tile.dtype))
    return wide


@triton.jit
def _for_each_pivot(values, BY_PIVOT: tl.constexpr):
    return tl.expand_dims(values, 0 if BY_PIVOT else 1)


@triton.jit
def _pair_products(pairs, pivots, total, PRECISION: tl.constexpr, BY_PIVOT: tl.constexpr):
    if BY_PIVOT:
        product = dot(pivots, pairs, total, PRECISION, TRANSPOSE_B=True)
    else:
        product = dot(pairs, pivots, total, PRECISION, TRANSPOSE_B=True)
    return product


@triton.jit(do_not_specialize=["ni", "nk", "nj", "threshold"])
def ij_gradients(
    q, k_ij, v_ij, grad_out, lse, means, jk_scores, low_bits, grad_weights, mask, bias, seed,
    weights, grad_scores, grad_q, grad_k, grad_v, bias_terms, lengths,
    q_strides, k_ij_strides, v_ij_strides, grad_out_strides, mask_strides, bias_strides,
    grad_q_strides, grad_k_strides, grad_v_strides, bias_layout,
    layout, origin, ni, nk, nj, scale, softcap, threshold, keep_scale,
    UNIT: tl.constexpr, BY_PIVOT: tl.constexpr,
    D: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The gradients of k_ij and v_ij. A program owns ROWS pivots and walks over k.

    `grad_weights` holds the v_jk term of the weights' gradient. `grad_scores`, which may be the
    same memory, gets the gradient of the scores, and `weights` those weights that dropout keeps.
    `bias_terms` gets the gradient of the biased scores: in `bias_layout`, or without one its sums
    over k, [B,H,I,J].

    A program that owns all pivots can do more. With `grad_q` it writes the k_ij term of that, and
    without `means` it takes them from its own weights.
    """
    head, i, tile = locate(tl.cdiv(nj, ROWS), True)
    _, real_k, real_j = real_sizes(lengths, origin, head, i, 0, ni, nk, nj)
    j = span(tile * ROWS, real_j, ROWS)
    summed_bias: tl.constexpr = bias_terms is not None and bias_layout is None
    if lengths is not None:
        clear_padding(matrix(grad_k, grad_k_strides, head, i), j, nj, D, ALIGN)
        clear_padding(matrix(grad_v, grad_v_strides, head, i), j, nj, D, ALIGN)
        if grad_q is not None:
            for first in range(real_k, nk, STEP):
                target = matrix(grad_q, grad_q_strides, head, i)
                clear_padding(target, span(first, real_k, STEP), nk, D, ALIGN)
        if j[0] >= real_j:
            return
    keys = load_rows(matrix(k_ij, k_ij_strides, head, i), j, D, ALIGN)
    values = load_rows(matrix(v_ij, v_ij_strides, head, i), j, D, ALIGN)
    query_slab = matrix(q, q_strides, head, i)
    upstream_slab = matrix(grad_out, grad_out_strides, head, i)
    sheet = sheet_at_i(layout, head, i, ni)
    first_pair = pair_index(head, i, 0, ni, nk)
    if seed is not None:
        state = slab_hash(seed, origin, head, i)
    mask_row: tl.constexpr = mask is None or mask_strides[3] is None
    if mask_row:
        seen = _turned(visible(mask, mask_strides, head, i, None, j), BY_PIVOT)
    bias_row: tl.constexpr = bias is not None and bias_strides[3] is None
    if bias_row:
        biases = _turned(bias_tile(bias, bias_strides, head, i, None, j, UNIT), BY_PIVOT)

    key_total = tl.zeros((ROWS, padded(D)), tl.float32)
    value_total = tl.zeros((ROWS, padded(D)), tl.float32)
    bias_total = tl.zeros((ROWS,), tl.float32)
    tl.assume(real_k > 0)
    # Naming the stages makes Triton prefetch the loads that are no operand of a product, too.
    for first in tl.range(0, real_k, STEP, num_stages=STAGES):
        k = span(first, real_k, STEP)
        if not mask_row:
            seen = _turned(visible(mask, mask_strides, head, i, k, j), BY_PIVOT)
        if bias is not None and not bias_row:
            biases = _turned(bias_tile(bias, bias_strides, head, i, k, j, UNIT), BY_PIVOT)
        queries = load_rows(query_slab, k, D, ALIGN)
        upstream = load_rows(upstream_slab, k, D, ALIGN)
        shift = tl.load(lse + first_pair + indices(k), mask=inside(k), other=0.0) * (1.0 / UNIT)
        if means is not None:
            mean = tl.load(means + first_pair + indices(k), mask=inside(k), other=0.0)
        if mask is not None or bias is not None:
            # An empty row gets weights of zero.
            empty = shift == -float("inf")
            shift = tl.where(empty, float("inf"), shift)
            if means is not None:
                mean = tl.where(empty, 0.0, mean)

        ij_term = _pair_products(queries, keys, None, PRECISION, BY_PIVOT)
        jk_term = _load_turned(jk_scores, sheet, k, j, BY_PIVOT)
        if low_bits is not None:
            jk_term = with_low_bits(jk_term, _load_turned(low_bits, sheet, k, j, BY_PIVOT))
        scores, slope = capped(tl.fma(ij_term, scale * (1.0 / UNIT), jk_term), softcap, UNIT)
        if bias is not None:
            scores += biases
        scores -= _for_each_pivot(shift, BY_PIVOT)
        # A huge score can pass an LSE that was rounded otherwise.
        if BY_PIVOT and mask is None:
            ceiling = tl.where(seen, 0.0, -float("inf"))
            probability = exp(tl.minimum(scores, ceiling, tl.PropagateNan.ALL), UNIT)
        else:
            probability = exp(tl.minimum(scores, 0.0, tl.PropagateNan.ALL), UNIT)
            probability = tl.where(seen, probability, 0.0)
        grad_weight = _load_turned(grad_weights, sheet, k, j, BY_PIVOT)
        grad_weight = _pair_products(upstream, values, grad_weight, PRECISION, BY_PIVOT)
        weight = probability
        if seed is not None:
            keep = _turned(kept(state, origin, threshold, k, j), BY_PIVOT)
            weight = tl.where(keep, weight, 0.0)
            grad_weight = tl.where(keep, grad_weight * keep_scale, 0.0)
        if means is None:
            mean = tl.sum(probability * grad_weight, 0 if BY_PIVOT else 1)
        weight = weight.to(keys.dtype)
        grad_biased = probability * (grad_weight - _for_each_pivot(mean, BY_PIVOT))
        grad_score = (grad_biased * slope).to(keys.dtype)

        value_total = dot(weight, upstream, value_total, PRECISION, TRANSPOSE_A=not BY_PIVOT)
        key_total = dot(grad_score, queries, key_total, PRECISION, TRANSPOSE_A=not BY_PIVOT)
        store_tile(weights, sheet, k, j, _turned(weight, BY_PIVOT), OWN_MASK=True)
        store_tile(grad_scores, sheet, k, j, _turned(grad_score, BY_PIVOT), OWN_MASK=True)
        if summed_bias:
            bias_total += tl.sum(grad_biased, 1 if BY_PIVOT else 0)
        elif bias_terms is not None:
            terms = _turned(grad_biased.to(keys.dtype), BY_PIVOT)
            store_tile(bias_terms, sheet_at_i(bias_layout, head, i, ni), k, j, terms, True)
        if grad_q is not None:
            if BY_PIVOT:
                term = tl.trans(dot(keys, grad_score, None, PRECISION, TRANSPOSE_A=True))
            else:
                term = dot(grad_score, keys, None, PRECISION)
            store_rows(matrix(grad_q, grad_q_strides, head, i), k, scale * term, D, ALIGN)

    store_rows(matrix(grad_k, grad_k_strides, head, i), j, scale * key_total, D, ALIGN)
    store_rows(matrix(grad_v, grad_v_strides, head, i), j, keep_scale * value_total, D, ALIGN)
    if summed_bias:
        tl.store(bias_terms + pair_index(head, i, indices(j), ni, nj), bias_total, mask=inside(j))
