"""The first kernel of `split_k`: attention over parts of the cache.

A program that covers a whole lane writes the result itself. Otherwise it leaves a *part* in the
workspace, for the merge.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from attn_dispatch_triton.limits import interpreting
from attn_dispatch_triton.split_k import fp8
from attn_dispatch_triton.split_k.addresses import (
    load_pieces,
    lse_offsets,
    note_of,
    part_of,
    row_offsets,
    wide,
)
from attn_dispatch_triton.split_k.loop import attend_tiles
from attn_dispatch_triton.split_k.merge import OUTPUT_SCALARS
from attn_dispatch_triton.split_k.scores import with_sink
from attn_dispatch_triton.split_k.sharing import (
    LANE_COST,
    key_tiles,
    share_out,
    stored_keys,
    visible_keys,
)
from attn_dispatch_triton.split_k.softmax import finish

_INTERPRETED = tl.constexpr(interpreting())


@triton.jit
def _attend(q_pieces, scale, k_scale, span, caches, changes, C: tl.constexpr):
    """The main loop, in the fastest dtype that holds the query."""
    if C.FP8 and q_pieces[0].dtype == tl.bfloat16:
        narrow, factor, exact = fp8.as_fp16(q_pieces)
        if exact:
            row_scale = (factor * k_scale * scale)[:, None]
            state = attend_tiles(narrow, row_scale, span, caches, changes, C, None)
        else:
            shrunk, factor = fp8.as_bf16(q_pieces)
            row_scale = (factor * k_scale * scale)[:, None]
            state = attend_tiles(shrunk, row_scale, span, caches, changes, C, 1)
    else:
        state = attend_tiles(q_pieces, k_scale * scale, span, caches, changes, C, None)
    return state


@triton.jit(
    do_not_specialize=[
        *OUTPUT_SCALARS,
        *("q_batch", "q_head", "q_query", "k_slab", "k_head", "k_key", "v_slab", "v_head", "v_key"),
        *("lens_stride", "starts_stride", "table_batch", "table_page", "pages"),
        *("bias_batch", "bias_head", "bias_query", "bias_key"),
        *("sinks_stride", "k_scale_stride"),
        *("batches", "capacity", "causal", "window"),
    ],
    do_not_specialize_on_alignment=["lens", "starts", "table", "sinks", "k_scales", "v_scales"],
)
def attend_parts(
    q, k, v, lens, starts, table, bias, sinks, k_scales, v_scales, out, lse, workspace,
    q_batch, q_head, q_query, k_slab, k_head, k_key, v_slab, v_head, v_key,
    out_batch, out_head, out_query, lens_stride, starts_stride, table_batch, table_page,
    bias_batch, bias_head, bias_query, bias_key, sinks_stride, k_scale_stride, v_scale_stride,
    batches, kv_heads, group, queries, capacity, pages, causal, window, programs, splits,
    scale, softcap, C: tl.constexpr,
):  # fmt: skip
    """Attends over a stretch of *units*: key tiles if BALANCED, or else one of `splits` parts."""
    if C.OVERLAP:
        gdc_launch_dependents()
    rows = group * queries
    # Neighbouring programs take the same keys for other rows, and find them in the cache. The last
    # queries see the most keys, so they start first.
    row_tiles = tl.cdiv(rows, C.BLOCK_M)
    program = tl.program_id(0) // row_tiles
    row_tile = row_tiles - 1 - tl.program_id(0) % row_tiles
    first_row = row_tile * C.BLOCK_M
    row = first_row + tl.arange(0, C.BLOCK_M)
    query, exists = row // group, row < rows
    hidden = causal * (queries - 1 - query)
    rows_after = tl.maximum(rows - first_row - C.BLOCK_M, 0)
    reach = (causal * (queries - 1 - first_row // group), causal * (rows_after // group), window)

    bias_strides = (bias_batch, bias_head, bias_query, bias_key)
    lengths = (lens, starts, lens_stride, starts_stride, capacity)
    if C.BALANCED:
        share, total, batch, batch_position = share_out(
            lengths, reach, program, programs, batches, kv_heads, C
        )
    else:
        share, total, batch = 1, programs, program // (splits * kv_heads)
        batch_position = batch * splits * kv_heads
    position = program * share
    stop = tl.minimum(position + share, total)
    open_lane, open_parts = 0, 0

    # Whatever is hoisted out of this loop is spilled. Triton 3.6's interpreter lacks `condition`.
    while position < stop if _INTERPRETED else tl.condition(position < stop, disable_licm=True):
        start, length = stored_keys(lengths, batch, True)
        begin, end = visible_keys(start, length, reach)
        origin, tiles = key_tiles(begin, end, C)
        units = tiles + LANE_COST if C.BALANCED else splits
        unit_tiles = 1 if C.BALANCED else tl.cdiv(tiles, splits)
        kv_head = (position - batch_position) // units
        lane_position = batch_position + kv_head * units
        next_position = tl.minimum(stop, lane_position + units)
        first_tile = (position - lane_position) * unit_tiles
        end_tile = first_tile + (next_position - position) * unit_tiles
        span = (batch, origin, first_tile, tl.minimum(end_tile, tiles), begin, end)
        opens = position == lane_position

        head = kv_head * group + row % group
        q_rows = q + row_offsets(batch, head, query, (q_batch, q_head, q_query), C.Q_ALIGN)
        q_pieces = load_pieces(q_rows, exists, C.BLOCK_D, C.REST_D, C.HEAD_SIZE)
        caches = (
            (k + wide(kv_head, k_head) * C.K_ALIGN, k_slab, k_key),
            (v + wide(kv_head, v_head) * C.V_ALIGN, v_slab, v_key),
            (table, table_batch, table_page, pages),
        )
        row_keys = visible_keys(start + tl.zeros_like(row), length, (hidden, hidden, window))
        changes = (softcap, (bias, bias_strides, (batch, head, query), exists, capacity), row_keys)
        k_scale = fp8.head_scale(k_scales, kv_head, k_scale_stride)
        v_scale = fp8.head_scale(v_scales, kv_head, v_scale_stride)
        if sinks is not None:
            sink = tl.load(sinks + wide(head, sinks_stride)).to(tl.float32)

        largest, weight, acc = _attend(q_pieces, scale, k_scale, span, caches, changes, C)
        if sinks is not None:
            # Only a lane's first part counts the sink.
            sink = tl.where(opens, sink, float("-inf"))
            largest, weight, acc = with_sink(largest, weight, acc, sink)

        lane, channel = batch * kv_heads + kv_head, tl.arange(0, C.BLOCK_V)[None, :]
        parts = (lane_position + units - 1) // share - lane_position // share + 1
        if parts == 1:
            normaliser, row_lse = finish(largest, weight)
            at = row_offsets(batch, head, query, (out_batch, out_head, out_query), C.OUT_ALIGN)
            inside = exists[:, None] & (channel < C.VALUE_SIZE)
            tl.store(out + at[:, None] + channel, acc * normaliser[:, None] * v_scale, inside)
            tl.store(lse + lse_offsets(lane, row, group, queries), row_lse, exists)
        else:
            # A stretch has at most two parts: the end of one lane and the beginning of another.
            slot = 2 * program + opens.to(tl.int32) if C.BALANCED else program
            part = part_of(workspace, slot, row, rows, C.BLOCK_V)
            tl.store(part[:, None] + channel, acc, exists[:, None])
            tl.store(part + C.BLOCK_V, largest, exists)
            tl.store(part + C.BLOCK_V + 1, weight, exists)
            open_lane, open_parts = lane, tl.where(opens, parts, 0)

        position = next_position
        if position == batch_position + units * kv_heads:
            batch, batch_position = batch + 1, position

    if C.BALANCED:
        # Tells the merge which lane this program left open, and among how many programs.
        note = note_of(workspace, program, programs, row_tile, rows, C.BLOCK_V)
        tl.store(note, open_lane)
        tl.store(note + 1, open_parts)
