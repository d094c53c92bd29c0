"""The main loop: one tile of rows against a run of key tiles."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from attn_dispatch_triton.split_k import tiling
from attn_dispatch_triton.split_k.addresses import key_rows, load_channels, load_pieces, locate_keys
from attn_dispatch_triton.split_k.fp8 import EVEN, ODD, WEIGHT_GAIN, widened
from attn_dispatch_triton.split_k.scores import biased, capped, masked
from attn_dispatch_triton.split_k.softmax import LN_2, LOG2_E, rebase

FEWEST_ROWS = tl.constexpr(tiling.FEWEST_ROWS)


@triton.jit
def _product(rows, cached, acc, HALF: tl.constexpr, C: tl.constexpr):
    """`acc + rows @ cached`. Tensor cores take 16 rows but only 8 columns, so 8 rows go second."""
    if C.BLOCK_M == FEWEST_ROWS:
        cached = widened(cached.T, rows.dtype, HALF)
        acc = tl.dot(cached, rows.T, acc.T, input_precision=C.PRECISION).T
    else:
        acc = tl.dot(rows, widened(cached, rows.dtype, HALF), acc, input_precision=C.PRECISION)
    return acc


@triton.jit
def _load_values(v, location, real, C: tl.constexpr):
    rows = key_rows(v, location, C.V_ALIGN)
    WIDTH: tl.constexpr = 2 if C.PAIRED else 1
    if C.PAIRED:
        rows = rows.to(tl.pointer_type(tl.int16))
    if C.BLOCK_M == FEWEST_ROWS:
        # Loaded as `_product` will take it, or it would pass through shared memory twice.
        channel = tl.arange(0, C.BLOCK_V // WIDTH)[:, None]
        inside = real[None, :] & (channel < C.VALUE_SIZE // WIDTH)
        tile = tl.load(rows[None, :] + channel, inside, 0.0).T
    else:
        tile = load_channels(rows, real, 0, C.BLOCK_V // WIDTH, C.VALUE_SIZE // WIDTH)
    return tile


@triton.jit
def attend_tiles(q_pieces, scale, span, caches, changes, C: tl.constexpr, STAGES: tl.constexpr):
    """Each row's largest natural score, sum of weights and unnormalised output."""
    batch, origin, first_tile, end_tile, begin, end = span
    k, v, paging = caches
    softcap, bias, row_keys = changes
    dtype: tl.constexpr = q_pieces[0].dtype
    GAIN: tl.constexpr = WEIGHT_GAIN if C.FP8 and dtype == tl.float16 else 1.0
    # Scores in base 2 save a multiplication, but a bias of the lowest float would overflow there.
    TO_LOG2: tl.constexpr = LOG2_E if C.BIASED else 1.0
    scale *= LOG2_E / TO_LOG2
    if softcap is not None:
        softcap *= LOG2_E / TO_LOG2
    common_begin, common_end = tl.max(row_keys[0]), tl.min(row_keys[1])

    in_tile = tl.arange(0, C.BLOCK_N)
    largest = tl.full([C.BLOCK_M], float("-inf"), tl.float32)
    weight = tl.zeros([C.BLOCK_M], tl.float32)
    acc = tl.zeros([C.BLOCK_M, C.BLOCK_V // 2 if C.PAIRED else C.BLOCK_V], tl.float32)
    odd_acc = acc
    for tile in tl.range(first_tile, end_tile, num_stages=STAGES):
        first = origin + tile * C.BLOCK_N
        key = first + in_tile
        real = key < end if C.FROM_FIRST_KEY else (key >= begin) & (key < end)
        location = locate_keys(paging, batch, first, in_tile, real, C.PAGE_SIZE)
        k_rows = key_rows(k, location, C.K_ALIGN)
        k_pieces = load_pieces(k_rows, real, C.BLOCK_D, C.REST_D, C.HEAD_SIZE)
        v_tile = k_pieces[0] if C.VALUES_IN_KEYS else _load_values(v, location, real, C)

        scores = tl.zeros([C.BLOCK_M, C.BLOCK_N], tl.float32)
        for i in tl.static_range(len(q_pieces)):
            scores = _product(q_pieces[i], k_pieces[i].T, scores, None, C)
        scores = capped(scores * scale, softcap)
        scores = biased(scores, bias, key, C.BIAS_ALIGN)
        if not C.MASK_EDGES_ONLY or (first < common_begin) | (first + C.BLOCK_N > common_end):
            scores = masked(scores, key, row_keys, C.FROM_FIRST_KEY)

        largest, factor, weights = rebase(largest, scores, 1, TO_LOG2)
        weight = weight * factor + tl.sum(weights, 1)
        weights = (weights * GAIN).to(dtype)
        acc = _product(weights, v_tile, acc * factor[:, None], EVEN if C.PAIRED else None, C)
        if C.PAIRED:
            odd_acc = _product(weights, v_tile, odd_acc * factor[:, None], ODD, C)
    if C.PAIRED:
        acc = tl.interleave(acc, odd_acc)
    return largest * (1.0 if C.BIASED else LN_2), weight, acc * (1 / GAIN)
