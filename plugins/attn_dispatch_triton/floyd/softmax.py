"""The stages, batched over i, where the two terms of a score meet: the softmax and its gradient.

`weights` may be the same memory as `jk_scores`: a tile is read before it is written.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from attn_dispatch_triton.floyd.scores import cap_and_bias, exp, kept, slab_hash, visible
from attn_dispatch_triton.floyd.tiles import (
    load_rows, load_scores, locate, matrix, padded, pair_index, sheet, store_rows, store_scores,
)


@triton.jit(do_not_specialize=["heads", "ni", "nk", "nj", "threshold"])
def ij_attention(
    q, k_ij, v_ij, jk_scores, weights, rescales, mask, bias, seed, out, lse, row_max,
    q_strides, k_strides, v_strides, work_strides, mask_strides, bias_strides, out_strides,
    heads, ni, nk, nj, scale, jk_unit, softcap, origin, threshold, keep_scale,
    D: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Flash attention over k_ij and v_ij, with the k_jk scores as a bias.

    It leaves what `jk_output` needs to weigh v_jk in just the same way: each step's unnormalised
    `weights`, and in `rescales` [B,H,I,steps+1,K] each step's correction and then the normaliser.
    """
    head, i, tile = locate(tl.cdiv(nk, ROWS), ni)
    k = tile * ROWS + tl.arange(0, ROWS)
    queries = load_rows(matrix(q, q_strides, head, heads, i), k, nk, D, ALIGN)
    key_slab = matrix(k_ij, k_strides, head, heads, i)
    value_slab = matrix(v_ij, v_strides, head, heads, i)
    score_slab = sheet(jk_scores, work_strides, head, i)
    weight_slab = sheet(weights, work_strides, head, i)
    rescales += pair_index(head, i, 0, ni, nk) * (tl.cdiv(nj, STEP) + 1)
    if seed is not None:
        state = slab_hash(seed, origin, head, heads, i)

    peak = tl.full((ROWS,), -float("inf"), tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, padded(D)), tl.float32)
    for first in range(0, nj, STEP):
        j = first + tl.arange(0, STEP)
        seen = visible(mask, mask_strides, head, heads, i, k[:, None], nk, j[None, :], nj)
        keys = load_rows(key_slab, j, nj, D, ALIGN)
        ij_term = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
        jk_term = load_scores(score_slab, k, nk, j, nj).to(tl.float32) * jk_unit
        scores, _ = cap_and_bias(
            tl.fma(ij_term, scale, jk_term), softcap, bias, bias_strides,
            head, heads, i, k[:, None], nk, j[None, :], nj,
        )  # fmt: skip
        scores = tl.where(seen, scores, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
        rescale = exp(peak - shift)
        weight = exp(scores - shift[:, None])
        mass = mass * rescale + tl.sum(weight, 1)
        peak = new_peak
        if seed is not None:
            weight = tl.where(kept(state, origin, threshold, k[:, None], j[None, :]), weight, 0.0)
        weight = weight.to(queries.dtype)
        values = load_rows(value_slab, j, nj, D, ALIGN)
        total = tl.dot(weight, values, total * rescale[:, None], input_precision=PRECISION)
        store_scores(weight_slab, k, nk, j, nj, weight)
        tl.store(rescales + k, rescale, mask=k < nk)
        rescales += nk

    mass = tl.where(mass == 0.0, 1.0, mass)  # an empty row: its peak makes the LSE -inf
    normaliser = keep_scale / mass
    tl.store(rescales + k, normaliser, mask=k < nk)
    store_rows(matrix(out, out_strides, head, heads, i), k, nk, total * normaliser[:, None], D, ALIGN)
    pair = pair_index(head, i, k, ni, nk)
    tl.store(lse + pair, peak + tl.log(mass), mask=k < nk)
    if row_max is not None:
        tl.store(row_max + pair, peak, mask=k < nk)


@triton.jit(do_not_specialize=["heads", "ni", "nk", "nj", "threshold"])
def ij_gradients(
    q, k_ij, v_ij, grad_out, lse, delta, jk_scores, weights, grad_scores, mask, bias, seed,
    grad_k, grad_v,
    q_strides, k_strides, v_strides, grad_out_strides, work_strides, mask_strides, bias_strides,
    grad_k_strides, grad_v_strides, heads, ni, nk, nj, scale, jk_unit, softcap, origin, threshold, keep_scale,
    D: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, FLIP: tl.constexpr = True,
):  # fmt: skip
    """The gradients of k_ij and v_ij. A program owns ROWS pivots and walks over k.

    `grad_scores` comes in holding the v_jk term of the weights' gradient and leaves holding the
    gradient of the scores; `weights` gets the probabilities that dropout keeps.
    """
    head, i, tile = locate(tl.cdiv(nj, ROWS), ni)
    j = tile * ROWS + tl.arange(0, ROWS)
    keys = load_rows(matrix(k_ij, k_strides, head, heads, i), j, nj, D, ALIGN)
    values = load_rows(matrix(v_ij, v_strides, head, heads, i), j, nj, D, ALIGN)
    query_slab = matrix(q, q_strides, head, heads, i)
    grad_out_slab = matrix(grad_out, grad_out_strides, head, heads, i)
    score_slab = sheet(jk_scores, work_strides, head, i)
    weight_slab = sheet(weights, work_strides, head, i)
    grad_slab = sheet(grad_scores, work_strides, head, i)
    first_pair = pair_index(head, i, 0, ni, nk)
    if seed is not None:
        state = slab_hash(seed, origin, head, heads, i)

    key_total = tl.zeros((ROWS, padded(D)), tl.float32)
    value_total = tl.zeros((ROWS, padded(D)), tl.float32)
    for first in range(0, nk, STEP):
        k = first + tl.arange(0, STEP)
        queries = load_rows(query_slab, k, nk, D, ALIGN)
        upstream = load_rows(grad_out_slab, k, nk, D, ALIGN)
        jk_term = load_scores(score_slab, k, nk, j, nj)
        jk_grad = load_scores(grad_slab, k, nk, j, nj)
        row_lse = tl.load(lse + first_pair + k, mask=k < nk, other=-float("inf"))
        row_delta = tl.load(delta + first_pair + k, mask=k < nk, other=0.0)
        # Empty rows, and those past the end, get weights of zero.
        row_delta = tl.where(row_lse == -float("inf"), 0.0, row_delta)
        row_lse = tl.where(row_lse == -float("inf"), float("inf"), row_lse)
        if FLIP:
            k2, j2, row_lse, row_delta = k[None, :], j[:, None], row_lse[None, :], row_delta[None, :]
            jk_term, jk_grad = tl.trans(jk_term), tl.trans(jk_grad)
            ij_term = tl.dot(keys, tl.trans(queries), input_precision=PRECISION)
            grad_weight = tl.dot(values, tl.trans(upstream), input_precision=PRECISION)
        else:
            k2, j2, row_lse, row_delta = k[:, None], j[None, :], row_lse[:, None], row_delta[:, None]
            ij_term = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
            grad_weight = tl.dot(upstream, tl.trans(values), input_precision=PRECISION)
        scores, slope = cap_and_bias(
            tl.fma(ij_term, scale, jk_term.to(tl.float32) * jk_unit), softcap, bias, bias_strides,
            head, heads, i, k2, nk, j2, nj,
        )  # fmt: skip
        seen = visible(mask, mask_strides, head, heads, i, k2, nk, j2, nj)
        probability = tl.where(seen, exp(scores - row_lse), 0.0)
        grad_weight += jk_grad.to(tl.float32)
        weight = probability
        if seed is not None:
            keep = kept(state, origin, threshold, k2, j2)
            weight = tl.where(keep, weight, 0.0)
            grad_weight = tl.where(keep, grad_weight * keep_scale, 0.0)
        grad_score = (probability * (grad_weight - row_delta) * slope).to(keys.dtype)
        weight = weight.to(keys.dtype)
        if FLIP:
            value_total = tl.dot(weight, upstream, value_total, input_precision=PRECISION)
            key_total = tl.dot(grad_score, queries, key_total, input_precision=PRECISION)
            store_scores(weight_slab, k, nk, j, nj, tl.trans(weight))
            store_scores(grad_slab, k, nk, j, nj, tl.trans(grad_score))
        else:
            value_total = tl.dot(tl.trans(weight), upstream, value_total, input_precision=PRECISION)
            key_total = tl.dot(tl.trans(grad_score), queries, key_total, input_precision=PRECISION)
            store_scores(weight_slab, k, nk, j, nj, weight)
            store_scores(grad_slab, k, nk, j, nj, grad_score)

    store_rows(matrix(grad_k, grad_k_strides, head, heads, i), j, nj, scale * key_total, D, ALIGN)
    store_rows(matrix(grad_v, grad_v_strides, head, heads, i), j, nj, keep_scale * value_total, D, ALIGN)
