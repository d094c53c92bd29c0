"""The main loop: one tile of rows against a run of key tiles."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from attn_dispatch_triton.split_k.addresses import key_rows, load_pieces, load_values, locate_keys
from attn_dispatch_triton.split_k.fp8 import EVEN, ODD, WEIGHT_GAIN, widened
from attn_dispatch_triton.split_k.scores import biased, capped, masked
from attn_dispatch_triton.split_k.softmax import LN_2, LOG2_E, rebase


@triton.jit
def _product(rows, cached, acc, HALF: tl.constexpr, C: tl.constexpr):
    """`acc + rows @ cached`. Tensor cores take 16 rows but only 8 columns, so 8 rows go second."""
    if C.BLOCK_M < 16:
        acc = tl.dot(
            widened(cached.T, rows.dtype, HALF), rows.T, acc.T, input_precision=C.PRECISION
        ).T
    else:
        acc = tl.dot(rows, widened(cached, rows.dtype, HALF), acc, input_precision=C.PRECISION)
    return acc


@triton.jit
def attend_tiles(q_pieces, scale, span, caches, changes, C: tl.constexpr, STAGES: tl.constexpr):
    """Each row's largest natural score, sum of weights and unnormalised output."""
    batch, origin, first_tile, end_tile, begin, end = span
    k, v, paging = caches
    softcap, bias, row_keys = changes
    dtype: tl.constexpr = q_pieces[0].dtype
    # Scores in base 2 save a multiplication, but a bias of the lowest float would overflow there.
    TO_LOG2: tl.constexpr = LOG2_E if C.BIASED else 1.0
    scale *= LOG2_E / TO_LOG2
    if softcap is not None:
        softcap *= LOG2_E / TO_LOG2
    GAIN: tl.constexpr = WEIGHT_GAIN if C.FP8 and dtype == tl.float16 else 1.0

    in_tile = tl.arange(0, C.BLOCK_N)
    largest = tl.full([C.BLOCK_M], float("-inf"), tl.float32)
    weight = tl.zeros([C.BLOCK_M], tl.float32)
    if C.PAIRED:
        even = tl.zeros([C.BLOCK_M, C.BLOCK_V // 2], tl.float32)
        odd = even
    else:
        acc = tl.zeros([C.BLOCK_M, C.BLOCK_V], tl.float32)
    for tile in tl.range(first_tile, end_tile, num_stages=STAGES):
        first = origin + tile * C.BLOCK_N
        key = first + in_tile
        real = key < end if C.FROM_FIRST_KEY else (key >= begin) & (key < end)
        location = locate_keys(paging, batch, first, in_tile, real, C.PAGE_SIZE)
        k_rows = key_rows(k, location, C.K_ALIGN)
        k_pieces = load_pieces(k_rows, real, C.BLOCK_D, C.REST_D, C.HEAD_SIZE)
        if C.VALUES_IN_KEYS:
            v_tile = k_pieces[0]
        elif C.PAIRED:
            v_rows = key_rows(v, location, C.V_ALIGN).to(tl.pointer_type(tl.int16))
            v_tile = load_values(v_rows, real, C.BLOCK_V // 2, C.VALUE_SIZE // 2, C.BLOCK_M < 16)
        else:
            v_rows = key_rows(v, location, C.V_ALIGN)
            v_tile = load_values(v_rows, real, C.BLOCK_V, C.VALUE_SIZE, C.BLOCK_M < 16)

        scores = tl.zeros([C.BLOCK_M, C.BLOCK_N], tl.float32)
        for i in tl.static_range(len(q_pieces)):
            scores = _product(q_pieces[i], k_pieces[i].T, scores, None, C)
        scores = capped(scores * scale, softcap)
        scores = biased(scores, bias, key, C.BIAS_ALIGN)
        scores = masked(scores, key, row_keys, C.FROM_FIRST_KEY)

        largest, factor, weights = rebase(largest, scores, 1, TO_LOG2)
        weight = weight * factor + tl.sum(weights, 1)
        weights = (weights * GAIN).to(dtype)
        if C.PAIRED:
            even = _product(weights, v_tile, even * factor[:, None], EVEN, C)
            odd = _product(weights, v_tile, odd * factor[:, None], ODD, C)
        else:
            acc = _product(weights, v_tile, acc * factor[:, None], None, C)
    if C.PAIRED:
        acc = tl.interleave(even, odd)
    return largest * (1.0 if C.BIASED else LN_2), weight, acc * (1 / GAIN)
