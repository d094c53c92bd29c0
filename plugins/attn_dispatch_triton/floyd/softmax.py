"""The stages, batched over i, where the two terms of a score meet: the softmax and its gradient.

`weights` may be the same memory as `jk_scores`: a tile is read before it is written. Scores
are counted in multiples of UNIT, as the workspace holds them.

Each loop is declared to run at least once. Otherwise ptxas finds a second definition of the
accumulators on the path around it, and makes every Hopper matrix instruction wait for the last.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from attn_dispatch_triton.floyd.dot import dot
from attn_dispatch_triton.floyd.scores import cap_and_bias, exp, kept, slab_hash, visible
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
    span,
    store_rows,
    store_scores,
)


@triton.jit(do_not_specialize=["heads", "ni", "nk", "nj", "threshold"])
def ij_attention(
    q, k_ij, v_ij, jk_scores, weights, rescales, mask, bias, seed, out, lse, row_max,
    q_strides, k_strides, v_strides, mask_strides, bias_strides, out_strides,
    heads, ni, nk, nj, scale, softcap, origin, threshold, keep_scale,
    UNIT: tl.constexpr, D: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Flash attention over k_ij and v_ij, with the k_jk scores as a bias.

    It leaves what `jk_output` needs to weigh v_jk in just the same way: each step's unnormalised
    `weights`, and in `rescales` [B,H,I,steps+1,K] each step's correction and then the normaliser.
    """
    head, i, tile = locate(tl.cdiv(nk, ROWS), ni, REVERSED=True)
    k = span(tile * ROWS, nk, ROWS)
    queries = load_rows(matrix(q, q_strides, head, heads, i), k, D, ALIGN)
    key_slab = matrix(k_ij, k_strides, head, heads, i)
    value_slab = matrix(v_ij, v_strides, head, heads, i)
    sheet = sheet_at_i(head, i, ni, nk, nj)
    rescales += pair_index(head, i, 0, ni, nk) * (tl.cdiv(nj, STEP) + 1)
    rescales += indices(k)  # for AMD, Triton 3.6 fails on a loop that advances a scalar pointer
    if seed is not None:
        state = slab_hash(seed, origin, head, heads, i)

    peak = tl.full((ROWS,), -float("inf"), tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, padded(D)), tl.float32)
    tl.assume(nj > 0)
    for first in range(0, nj, STEP):
        j = span(first, nj, STEP)
        seen = visible(mask, mask_strides, head, heads, i, k, j)
        keys = load_rows(key_slab, j, D, ALIGN)
        ij_term = dot(queries, keys, None, PRECISION, TRANSPOSE_B=True)
        jk_term = load_scores(jk_scores, sheet, k, j).to(tl.float32)
        scores = tl.fma(ij_term, scale * (1.0 / UNIT), jk_term)
        scores, _ = cap_and_bias(scores, UNIT, softcap, bias, bias_strides, head, heads, i, k, j)
        scores = tl.where(seen, scores, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
        rescale = exp(peak - shift, UNIT)
        weight = exp(scores - shift[:, None], UNIT)
        mass = mass * rescale + tl.sum(weight, 1)
        peak = new_peak
        if seed is not None:
            weight = tl.where(kept(state, origin, threshold, k, j), weight, 0.0)
        weight = weight.to(queries.dtype)
        values = load_rows(value_slab, j, D, ALIGN)
        total = dot(weight, values, total * rescale[:, None], PRECISION)
        store_scores(weights, sheet, k, j, weight)
        tl.store(rescales, rescale, mask=inside(k))
        rescales += nk

    mass = tl.where(mass == 0.0, 1.0, mass)  # an empty row: its peak makes the LSE -inf
    normaliser = keep_scale / mass
    tl.store(rescales, normaliser, mask=inside(k))
    store_rows(matrix(out, out_strides, head, heads, i), k, total * normaliser[:, None], D, ALIGN)
    pair = pair_index(head, i, indices(k), ni, nk)
    peak *= UNIT
    tl.store(lse + pair, peak + tl.log(mass), mask=inside(k))
    if row_max is not None:
        tl.store(row_max + pair, peak, mask=inside(k))


@triton.jit(do_not_specialize=["heads", "ni", "nk", "nj", "threshold"])
def ij_gradients(
    q, k_ij, v_ij, grad_out, lse, delta, jk_scores, weights, grad_scores, mask, bias, seed,
    grad_k, grad_v,
    q_strides, k_strides, v_strides, grad_out_strides, mask_strides, bias_strides,
    grad_k_strides, grad_v_strides,
    heads, ni, nk, nj, scale, softcap, origin, threshold, keep_scale,
    UNIT: tl.constexpr, D: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The gradients of k_ij and v_ij. A program owns ROWS pivots and walks over k.

    `grad_scores` comes in holding the v_jk term of the weights' gradient and leaves holding the
    gradient of the scores; `weights` gets the probabilities that dropout keeps.
    """
    head, i, tile = locate(tl.cdiv(nj, ROWS), ni, REVERSED=True)
    j = span(tile * ROWS, nj, ROWS)
    keys = load_rows(matrix(k_ij, k_strides, head, heads, i), j, D, ALIGN)
    values = load_rows(matrix(v_ij, v_strides, head, heads, i), j, D, ALIGN)
    query_slab = matrix(q, q_strides, head, heads, i)
    upstream_slab = matrix(grad_out, grad_out_strides, head, heads, i)
    sheet = sheet_at_i(head, i, ni, nk, nj)
    lse += pair_index(head, i, 0, ni, nk)
    delta += pair_index(head, i, 0, ni, nk)
    if seed is not None:
        state = slab_hash(seed, origin, head, heads, i)

    key_total = tl.zeros((ROWS, padded(D)), tl.float32)
    value_total = tl.zeros((ROWS, padded(D)), tl.float32)
    one_row: tl.constexpr = mask is None or mask_strides[3] is None
    if one_row:
        seen = visible(mask, mask_strides, head, heads, i, None, j)
    tl.assume(nk > 0)
    # Naming the stages makes Triton prefetch the loads that are no operand of a product, too.
    for first in tl.range(0, nk, STEP, num_stages=STAGES):
        k = span(first, nk, STEP)
        if not one_row:
            seen = visible(mask, mask_strides, head, heads, i, k, j)
        queries = load_rows(query_slab, k, D, ALIGN)
        upstream = load_rows(upstream_slab, k, D, ALIGN)
        row_lse = tl.load(lse + indices(k), mask=inside(k), other=0.0)
        row_delta = tl.load(delta + indices(k), mask=inside(k), other=0.0)
        # Empty rows, and those past the end, get weights of zero.
        live = inside(k) & (row_lse != -float("inf"))
        row_lse = tl.where(live, row_lse * (1.0 / UNIT), float("inf"))[:, None]
        row_delta = tl.where(live, row_delta, 0.0)[:, None]

        ij_term = dot(queries, keys, None, PRECISION, TRANSPOSE_B=True)
        jk_term = load_scores(jk_scores, sheet, k, j).to(tl.float32)
        scores = tl.fma(ij_term, scale * (1.0 / UNIT), jk_term)
        scores, slope = cap_and_bias(
            scores, UNIT, softcap, bias, bias_strides, head, heads, i, k, j
        )
        # A huge score can pass an LSE that was rounded otherwise.
        exponent = tl.minimum(scores - row_lse, 0.0, tl.PropagateNan.ALL)
        probability = tl.where(seen, exp(exponent, UNIT), 0.0)
        grad_weight = load_scores(grad_scores, sheet, k, j).to(tl.float32)
        grad_weight = dot(upstream, values, grad_weight, PRECISION, TRANSPOSE_B=True)
        weight = probability
        if seed is not None:
            keep = kept(state, origin, threshold, k, j)
            weight = tl.where(keep, weight, 0.0)
            grad_weight = tl.where(keep, grad_weight * keep_scale, 0.0)
        weight = weight.to(keys.dtype)
        grad_score = (probability * (grad_weight - row_delta) * slope).to(keys.dtype)

        value_total = dot(weight, upstream, value_total, PRECISION, TRANSPOSE_A=True)
        key_total = dot(grad_score, queries, key_total, PRECISION, TRANSPOSE_A=True)
        store_scores(weights, sheet, k, j, weight)
        store_scores(grad_scores, sheet, k, j, grad_score)

    store_rows(matrix(grad_k, grad_k_strides, head, heads, i), j, scale * key_total, D, ALIGN)
    store_rows(
        matrix(grad_v, grad_v_strides, head, heads, i), j, keep_scale * value_total, D, ALIGN
    )
