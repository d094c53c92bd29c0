"""The forward main loop: flash attention over the key tiles that a schedule names."""

# mypy: allow-untyped-defs

from __future__ import annotations

import triton
import triton.language as tl

from attn_dispatch_triton.tiled.schedule import divide, program_place, revealed
from attn_dispatch_triton.tiled.tiles import (
    LN_2,
    LOG2_E,
    channels_of,
    fetch,
    load_rows,
    masked,
    packed_plane,
    plane_of,
    store_result,
)

# The running maximum starts finite, so that a row with no key so far never computes inf - inf.
LOWEST = tl.constexpr(-3.0e38)


@triton.jit
def _attend(
    S: tl.constexpr,
    geometry,
    tables,
    place,
    q_tile,
    planes,
    descriptors,
    state,
    factor,
    PRECISION: tl.constexpr,
    POSITIVE: tl.constexpr,
):
    """Add a walk's keys to `state`: the top score, and the sums of weights and weighted values."""
    peak, total, weighted = state
    steps, walk, cursor = S.start(S, geometry, tables, *place)
    for step in range(steps):
        visit = S.visit(S, walk, cursor, step)
        cursor = visit.cursor
        # Ahead of the product, which hides the time that its loads take.
        bias = None if S.bias is None else S.bias(S, walk, step)
        k_tile = fetch(planes[0], descriptors[0], visit)
        scores = tl.dot(q_tile, k_tile.T, input_precision=PRECISION)
        if POSITIVE and S.bias is None:
            # A positive factor keeps the maximum in place, so it can wait for a fused multiply-add.
            scores = masked(S, scores, walk, step, visit, True)
            new_peak = tl.maximum(peak, tl.max(scores, 1) * factor)
            weights = tl.exp2(scores * factor - new_peak[:, None])
        else:
            scores *= factor
            if S.bias is not None:
                scores += bias
            scores = masked(S, scores, walk, step, visit, S.bias is None)
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        peak = new_peak
        total = total * decay + tl.sum(weights, 1)
        v_tile = fetch(planes[1], descriptors[1], visit)
        weighted = tl.dot(
            weights.to(v_tile.dtype), v_tile, weighted * decay[:, None], input_precision=PRECISION
        )
    state = (peak, total, weighted)
    THEN: tl.constexpr = S.then
    if THEN is not None:
        state = _attend(
            THEN,
            geometry,
            tables,
            place,
            q_tile,
            planes,
            (None, None),
            state,
            factor,
            PRECISION,
            POSITIVE,
        )
    return state


@triton.jit(do_not_specialize_on_alignment=["second_table"])
def tiled_forward(
    q,
    k,
    v,
    out,
    lse,
    partial_out,
    partial_lse,
    first_table,
    second_table,
    k_descriptor,
    v_descriptor,
    strides,
    programs,
    sizes,
    geometry,
    scale,
    S: tl.constexpr,
    PADDED: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    POSITIVE: tl.constexpr,
):
    _heads, group, by_group, queries, width, partial_rows = revealed(sizes)
    matrix, batch, head, tile = program_place(programs)
    kv_head = divide(head, group, by_group)[0]
    channels = channels_of(width, PADDED, ALIGN)
    keys = plane_of(k, strides[1], batch, kv_head, channels, ALIGN)
    values = plane_of(v, strides[2], batch, kv_head, channels, ALIGN)
    tables = (first_table, second_table)
    rows = S.own(S, geometry, tables, batch, head, tile)
    q_plane = plane_of(q, strides[0], batch, head, channels, ALIGN)
    q_tile = load_rows(q_plane, rows.token, rows.valid)

    state = (
        tl.full((S.rows,), LOWEST, tl.float32),
        tl.full((S.rows,), 0, tl.float32),
        tl.full((S.rows, PADDED), 0, tl.float32),
    )
    place, descriptors = (batch, head, tile), (k_descriptor, v_descriptor)
    peak, total, weighted = _attend(
        S,
        geometry,
        tables,
        place,
        q_tile,
        (keys, values),
        descriptors,
        state,
        scale * LOG2_E,
        PRECISION,
        POSITIVE,
    )

    empty = total == 0
    total = tl.where(empty, 1.0, total)
    store_result(
        S,
        plane_of(out, strides[3], batch, head, channels, ALIGN),
        packed_plane(partial_out, matrix, partial_rows, channels),
        rows,
        weighted * (1 / total)[:, None],
    )
    row_lse = tl.where(empty, float("-inf"), (peak + tl.log2(total)) * LN_2)
    tl.store(
        lse + matrix.to(tl.int64) * queries + rows.token, row_lse, rows.exists & (rows.partial < 0)
    )
    if S.shares_rows:
        partial_row = matrix.to(tl.int64) * partial_rows + rows.partial + rows.token
        tl.store(partial_lse + partial_row, row_lse, rows.exists & (rows.partial >= 0))
