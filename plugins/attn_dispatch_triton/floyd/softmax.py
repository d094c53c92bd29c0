"""The forward's stage, batched over i, where the two terms of a score meet.

`weights` may be the same memory as `jk_scores`: a tile is read before it is written. Scores
are counted in multiples of UNIT, as the workspace holds them.

The loop is declared to run at least once. Otherwise ptxas finds a second definition of the
accumulators on the path around it, and makes every Hopper matrix instruction wait for the last.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from attn_dispatch_triton.floyd.dot import dot
from attn_dispatch_triton.floyd.scores import (
    bias_tile,
    capped,
    exp,
    hide_pivots,
    kept,
    load_broadcast,
    slab_hash,
    visible,
)
from attn_dispatch_triton.floyd.tiles import (
    clear_padding,
    in_padding,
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
    load_scores,
    sheet_at_i,
    store_tile,
)

# Scores may pass a row's peak by this much before the peak follows them: e ** 8 fits fp16.
HEADROOM = tl.constexpr(8.0)


@triton.jit(do_not_specialize=["ni", "nk", "nj", "threshold"])
def ij_attention(
    q, k_ij, v_ij, jk_scores, low_bits, weights, rescales, mask, bias, seed, out, lse, row_max,
    lengths,
    q_strides, k_ij_strides, v_ij_strides, mask_strides, bias_strides, out_strides,
    layout, origin, ni, nk, nj, scale, softcap, threshold, keep_scale,
    UNIT: tl.constexpr,
    D: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Flash attention over k_ij and v_ij, with the k_jk scores as a bias.

    It leaves what `jk_output` needs to weigh v_jk in just the same way: each step's unnormalised
    `weights`, and in `rescales` [B,H,I,steps+1,K] each step's correction and then the normaliser.
    The normaliser is negated if any correction mattered, which HEADROOM makes rare.
    """
    head, i, tile = locate(tl.cdiv(nk, ROWS), True)
    _, real_k, real_j = real_sizes(lengths, origin, head, i, 0, ni, nk, nj)
    k = span(tile * ROWS, real_k, ROWS)
    if lengths is not None:
        clear_padding(matrix(out, out_strides, head, i), k, nk, D, ALIGN)
        padding = pair_index(head, i, indices(k), ni, nk)
        tl.store(lse + padding, -float("inf"), mask=in_padding(k, nk))
        if row_max is not None:
            tl.store(row_max + padding, -float("inf"), mask=in_padding(k, nk))
        if k[0] >= real_k:
            return
    queries = load_rows(matrix(q, q_strides, head, i), k, D, ALIGN)
    key_slab = matrix(k_ij, k_ij_strides, head, i)
    value_slab = matrix(v_ij, v_ij_strides, head, i)
    sheet = sheet_at_i(layout, head, i, ni)
    rescales += pair_index(head, i, 0, ni, nk) * (tl.cdiv(nj, STEP) + 1)
    rescales += indices(k)  # for AMD, Triton 3.6 fails on a loop that advances a scalar pointer
    if seed is not None:
        state = slab_hash(seed, origin, head, i)

    peak = tl.full((ROWS,), -float("inf"), tl.float32)
    largest = peak
    mass = tl.zeros((ROWS,), tl.float32)  # negated once corrected: a flag would spill
    total = tl.zeros((ROWS, padded(D)), tl.float32)
    short_row: tl.constexpr = mask is not None and mask_strides[3] is None and STEP <= 32
    if short_row:
        next_row = load_broadcast(mask, mask_strides, head, i, k, span(0, real_j, STEP))
    tl.assume(real_j > 0)
    for first in range(0, real_j, STEP):
        j = span(first, real_j, STEP)
        if short_row:
            seen, next_j = next_row != 0, span(first + STEP, real_j, STEP)
            next_row = load_broadcast(mask, mask_strides, head, i, k, next_j)
        elif mask is not None:
            seen = visible(mask, mask_strides, head, i, k, j)
        if bias is not None:
            biases = bias_tile(bias, bias_strides, head, i, k, j, UNIT)
        keys = load_rows(key_slab, j, D, ALIGN)
        ij_term = dot(queries, keys, None, PRECISION, TRANSPOSE_B=True)
        jk_term = load_scores(jk_scores, low_bits, sheet, k, j)
        scores = capped(tl.fma(ij_term, scale * (1.0 / UNIT), jk_term), softcap, UNIT)[0]
        if bias is not None:
            scores += biases
        if short_row:
            scores = hide_pivots(scores, seen)
        elif mask is not None:
            scores = tl.where(seen, scores, -float("inf"))
        elif first + STEP > real_j:
            scores = tl.where(inside(j)[None, :], scores, -float("inf"))

        highest = tl.max(scores, 1)
        if row_max is not None:
            largest = tl.maximum(largest, highest)
        rises = highest > peak + HEADROOM / UNIT
        new_peak = tl.where(rises, highest, peak)
        shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
        rescale = exp(peak - shift, UNIT)
        weight = exp(scores - shift[:, None], UNIT)
        corrected = (mass < 0.0) | (rises & (mass > 0.0))
        mass = tl.abs(mass) * rescale + tl.sum(weight, 1)
        mass = tl.where(corrected, -mass, mass)
        peak = new_peak
        if seed is not None:
            weight = tl.where(kept(state, origin, threshold, k, j), weight, 0.0)
        weight = weight.to(queries.dtype)
        values = load_rows(value_slab, j, D, ALIGN)
        total = dot(weight, values, total * rescale[:, None], PRECISION)
        store_tile(weights, sheet, k, j, weight)
        tl.store(rescales, rescale, mask=inside(k))
        rescales += nk

    mass = tl.where(mass == 0.0, 1.0, mass)  # an empty row: its peak makes the LSE -inf
    normaliser = keep_scale / mass
    tl.store(rescales, normaliser, mask=inside(k))
    total *= tl.abs(normaliser)[:, None]
    store_rows(matrix(out, out_strides, head, i), k, total, D, ALIGN)
    pair = pair_index(head, i, indices(k), ni, nk)
    tl.store(lse + pair, peak * UNIT + tl.log(tl.abs(mass)), mask=inside(k))
    if row_max is not None:
        tl.store(row_max + pair, largest * UNIT, mask=inside(k))
