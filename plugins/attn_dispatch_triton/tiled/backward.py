"""The backward main loop, run twice: owning queries for dq, then owning keys for dk and dv.

Each gradient row has one writer, so there are no atomics and the result is deterministic.
"""

# mypy: allow-untyped-defs

from __future__ import annotations

import triton
import triton.language as tl

from attn_dispatch_triton.tiled.schedule import divide, program_place, revealed
from attn_dispatch_triton.tiled.tiles import (
    LOG2_E,
    channels_of,
    fetch,
    load_rows,
    masked,
    packed_plane,
    plane_of,
    store_result,
)


@triton.jit
def weights_of(exponents, CHANNELS: tl.constexpr):
    """Capped at 1: the rounding of a huge LSE or score would multiply a weight by powers of 2."""
    if CHANNELS > 32:  # Beside shorter products the cap costs over 1% of a training step.
        exponents = tl.minimum(exponents, 0.0, tl.PropagateNan.ALL)
    return tl.exp2(exponents)


@triton.jit
def statistics_of(statistics, matrix, queries):
    """One head's pairs of base-2 LSE and delta, in a `[B, H, 1 + Sq, 2]` tensor.

    Pair -1 is (inf, 0). Whatever is no query reads that one, and so has no weight without a mask.
    """
    return statistics + 2 * (matrix.to(tl.int64) * (1 + queries) + 1)


@triton.jit
def _visited_statistics(S: tl.constexpr, statistics, visit):
    """The base-2 LSE and the delta of a step's queries, each `[1, step]`."""
    # A load of fewer elements than there are threads would be repeated by every thread for each of
    # its score columns. Padded with masked elements, it is done once, through shared memory.
    WIDTH: tl.constexpr = max(2, S.threads // S.step)
    lane = tl.arange(0, WIDTH)[None, :]
    token = tl.where(visit.valid, visit.token, -1)
    pairs = tl.load(statistics + 2 * token[:, None] + lane, lane < 2, other=0.0)
    for _ in tl.static_range(3):
        if pairs.shape[1] > 2:
            pairs = tl.split(pairs.reshape(S.step, 2, pairs.shape[1] // 2).permute(0, 2, 1))[0]
    lse, delta = tl.split(pairs)
    return lse[None, :], delta[None, :]


@triton.jit
def _walk(
    S: tl.constexpr,
    geometry,
    tables,
    place,
    owned,
    planes,
    descriptors,
    statistics,
    sums,
    factor,
    PRECISION: tl.constexpr,
):
    """Add one head's terms to the `sums` of a program.

    `owned` is (q, grad_out) and `planes` (k, v), or the other way round when transposed.
    `statistics` is the queries' base-2 LSE and delta, or when transposed, where to find them.
    """
    score_sum, value_sum = sums
    steps, walk, cursor = S.start(S, geometry, tables, *place)
    for step in range(steps):
        visit = S.visit(S, walk, cursor, step)
        cursor = visit.cursor
        bias = None if S.bias is None else S.bias(S, walk, step)
        score_side = fetch(planes[0], descriptors[0], visit)
        value_side = fetch(planes[1], descriptors[1], visit)
        scores = tl.dot(owned[0], score_side.T, input_precision=PRECISION)
        if S.transposed:
            lse, delta = _visited_statistics(S, statistics, visit)
        else:
            lse, delta = statistics[0][:, None], statistics[1][:, None]
        scores *= factor
        if S.bias is not None:
            scores += bias
        scores -= lse
        scores = masked(S, scores, walk, step, visit, S.bias is None and not S.transposed)
        weights = weights_of(scores, score_side.shape[1])
        grad_weights = tl.dot(owned[1], value_side.T, input_precision=PRECISION)
        if S.transposed:
            value_sum = tl.dot(
                weights.to(value_side.dtype), value_side, value_sum, input_precision=PRECISION
            )
        grad_scores = (weights * (grad_weights - delta)).to(score_side.dtype)
        score_sum = tl.dot(grad_scores, score_side, score_sum, input_precision=PRECISION)
    sums = (score_sum, value_sum)
    THEN: tl.constexpr = S.then
    if THEN is not None:
        sums = _walk(
            THEN,
            geometry,
            tables,
            place,
            owned,
            planes,
            (None, None),
            statistics,
            sums,
            factor,
            PRECISION,
        )
    return sums


@triton.jit(do_not_specialize_on_alignment=["lse", "grad_lse", "second_table"])
def tiled_backward_queries(
    q,
    k,
    v,
    grad_out,
    out,
    grad_q,
    lse,
    grad_lse,
    statistics,
    partials,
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
):
    """Write dq, and the statistics that the later passes read."""
    _heads, group, by_group, queries, width, partial_rows, has_grad_lse = revealed(sizes)
    matrix, batch, head, tile = program_place(programs)
    kv_head = divide(head, group, by_group)[0]
    channels = channels_of(width, PADDED, ALIGN)
    tables = (first_table, second_table)
    rows = S.own(S, geometry, tables, batch, head, tile)
    q_plane = plane_of(q, strides[0], batch, head, channels, ALIGN)
    grad_out_plane = plane_of(grad_out, strides[3], batch, head, channels, ALIGN)
    out_plane = plane_of(out, strides[4], batch, head, channels, ALIGN)
    q_tile = load_rows(q_plane, rows.token, rows.valid)
    grad_tile = load_rows(grad_out_plane, rows.token, rows.valid)
    out_tile = load_rows(out_plane, rows.token, rows.valid)

    first = matrix.to(tl.int64) * queries
    row_lse = tl.load(lse + first + rows.token, rows.valid, other=0.0)
    empty = row_lse == float("-inf")
    delta = tl.sum(out_tile.to(tl.float32) * grad_tile.to(tl.float32), 1)
    delta -= tl.load(grad_lse + first + rows.token, rows.valid & (has_grad_lse != 0), other=0.0)
    # An LSE of +inf makes every weight of an empty row zero.
    row_lse = tl.where(empty, float("inf"), row_lse * LOG2_E)
    delta = tl.where(empty, 0.0, delta)
    statistics = statistics_of(statistics, matrix, queries)
    tl.store(statistics + 2 * rows.token, row_lse, rows.exists)
    tl.store(statistics + 2 * rows.token + 1, delta, rows.exists)
    tl.store(statistics - 2, float("inf"), tile == 0)
    tl.store(statistics - 1, 0.0, tile == 0)

    planes = (
        plane_of(k, strides[1], batch, kv_head, channels, ALIGN),
        plane_of(v, strides[2], batch, kv_head, channels, ALIGN),
    )
    zeros = tl.full((S.rows, PADDED), 0, tl.float32)
    q_sum, _ = _walk(
        S,
        geometry,
        tables,
        (batch, head, tile),
        (q_tile, grad_tile),
        planes,
        (k_descriptor, v_descriptor),
        (row_lse, delta),
        (zeros, zeros),
        scale * LOG2_E,
        PRECISION,
    )
    store_result(
        S,
        plane_of(grad_q, strides[5], batch, head, channels, ALIGN),
        packed_plane(partials, matrix, partial_rows, channels),
        rows,
        q_sum * scale,
    )


@triton.jit(do_not_specialize_on_alignment=["second_table"])
def tiled_backward_keys(
    q,
    k,
    v,
    grad_out,
    grad_k,
    grad_v,
    statistics,
    partials,
    first_table,
    second_table,
    q_descriptor,
    grad_out_descriptor,
    strides,
    programs,
    sizes,
    geometry,
    scale,
    S: tl.constexpr,
    PADDED: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Write dk and dv, summed over the query heads of a group."""
    heads, group, _by_group, queries, width, partial_rows = revealed(sizes)
    matrix, batch, kv_head, tile = program_place(programs)
    channels = channels_of(width, PADDED, ALIGN)
    tables = (first_table, second_table)
    rows = S.own(S, geometry, tables, batch, kv_head * group, tile)
    k_plane = plane_of(k, strides[1], batch, kv_head, channels, ALIGN)
    v_plane = plane_of(v, strides[2], batch, kv_head, channels, ALIGN)
    owned = (load_rows(k_plane, rows.token, rows.valid), load_rows(v_plane, rows.token, rows.valid))

    k_sum = tl.full((S.rows, PADDED), 0, tl.float32)
    v_sum = tl.full((S.rows, PADDED), 0, tl.float32)
    for head in tl.range(kv_head * group, (kv_head + 1) * group, disable_licm=True):
        head = tl.cast(head, tl.int32)  # the interpreter counts with Python integers
        planes = (
            plane_of(q, strides[0], batch, head, channels, ALIGN),
            plane_of(grad_out, strides[3], batch, head, channels, ALIGN),
        )
        k_sum, v_sum = _walk(
            S,
            geometry,
            tables,
            (batch, head, tile),
            owned,
            planes,
            (q_descriptor, grad_out_descriptor),
            statistics_of(statistics, batch * heads + head, queries),
            (k_sum, v_sum),
            scale * LOG2_E,
            PRECISION,
        )

    # Padded keys took part as zeros. Whatever that gave stays in their own rows, and ends here.
    store_result(
        S,
        plane_of(grad_k, strides[4], batch, kv_head, channels, ALIGN),
        packed_plane(partials, 2 * matrix, partial_rows, channels),
        rows,
        tl.where(rows.valid[:, None], k_sum * scale, 0.0),
    )
    store_result(
        S,
        plane_of(grad_v, strides[5], batch, kv_head, channels, ALIGN),
        packed_plane(partials, 2 * matrix + 1, partial_rows, channels),
        rows,
        tl.where(rows.valid[:, None], v_sum, 0.0),
    )
