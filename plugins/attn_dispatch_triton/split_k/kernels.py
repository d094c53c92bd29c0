"""The two kernels of `split_k`: attention over parts of the cache, and the merge of the parts.

A program that covers a whole lane writes the result itself. Otherwise it leaves a *part* in the
workspace: for each row, the unnormalised output, then the largest score and the sum of weights.
Strides arrive in units of ALIGN elements, which tells the compiler that rows are aligned without
a variant for each stride.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

LN_2 = tl.constexpr(0.6931471805599453)
# Floats after a part's output: two statistics, padded to a whole memory sector.
PART_TAIL = tl.constexpr(8)
# Batch rows whose lengths are read at a time.
SCAN = tl.constexpr(256)
# Starting and finishing a lane takes as long as this many key tiles, so a balanced lane ends in as
# many units without keys. They also see to it that an empty lane gets its zeros written.
LANE_COST = tl.constexpr(2)

_OUTPUT_SCALARS = ("out_batch", "out_head", "out_query", "kv_heads", "group", "queries")


@triton.jit
def _wide(index, stride):
    """The 64-bit product of an index that is not negative and a stride."""
    return tl.cast(index, tl.uint32).to(tl.int64) * stride


@triton.jit
def _key_range(lens, starts, batch, exists, lens_stride, starts_stride, capacity):
    """The first key and the end of each of the rows `batch`, clamped into the cache."""
    begin = tl.zeros_like(batch)
    end = begin + capacity
    if lens is not None:
        given = tl.load(lens + batch.to(tl.int64) * lens_stride, exists, 0)
        end = tl.minimum(tl.maximum(given, 0), capacity).to(tl.int32)
    if starts is not None:
        given = tl.load(starts + batch.to(tl.int64) * starts_stride, exists, 0)
        begin = tl.minimum(tl.maximum(given, 0), end).to(tl.int32)
    return begin, end


@triton.jit
def _tile_count(begin, end, BLOCK_N: tl.constexpr):
    return tl.cdiv(end, BLOCK_N) - begin // BLOCK_N


@triton.jit
def _lane_costs(lengths, first, batches, BLOCK_N: tl.constexpr):
    """The units in one lane of each of SCAN batch rows."""
    lens, starts, lens_stride, starts_stride, capacity = lengths
    batch = first + tl.arange(0, SCAN)
    exists = batch < batches
    begin, end = _key_range(lens, starts, batch, exists, lens_stride, starts_stride, capacity)
    return tl.where(exists, _tile_count(begin, end, BLOCK_N) + LANE_COST, 0)


@triton.jit
def _share_out(lengths, program, programs, batches, kv_heads, BLOCK_N: tl.constexpr):
    """Lays the units of all lanes end to end, and gives each program an equal stretch.

    Returns the stretch's length, the total, and the batch row in which this program's stretch
    begins, with that row's own position.
    """
    total = 0
    for first in range(0, batches, SCAN):
        total += tl.sum(_lane_costs(lengths, first, batches, BLOCK_N)) * kv_heads
    share = tl.maximum(tl.cdiv(total, programs), LANE_COST + 1)
    batch, batch_position, passed = 0, 0, 0
    for first in range(0, batches, SCAN):
        units = _lane_costs(lengths, first, batches, BLOCK_N) * kv_heads
        before = passed + tl.cumsum(units, 0) <= program * share
        batch += tl.sum(before.to(tl.int32))
        batch_position += tl.sum(tl.where(before, units, 0))
        passed += tl.sum(units)
    return share, total, batch, batch_position


@triton.jit
def _row_offsets(batch, kv_head, row, group, queries, strides, ALIGN: tl.constexpr):
    """Where a lane's rows are in q or the output."""
    head, query = (kv_head * group + row // queries).to(tl.int64), (row % queries).to(tl.int64)
    return (batch.to(tl.int64) * strides[0] + head * strides[1] + query * strides[2]) * ALIGN


@triton.jit
def _cache_offsets(slab, first, place, slab_stride, key_stride, ALIGN: tl.constexpr):
    """Where keys `first + place` of a batch row or page are. `place` is hoisted out of the loop."""
    moving = _wide(slab, slab_stride) + _wide(first, key_stride)
    return moving * ALIGN + _wide(place, key_stride) * ALIGN


@triton.jit
def _finish(largest, weight):
    """The factor that normalises an output, and the natural LSE. A row without keys gives 0."""
    divisor = tl.where(weight == 0, 1.0, weight)
    return 1 / divisor, (largest + tl.log2(divisor)) * LN_2


@triton.jit
def _rebase(largest, scores, axis: tl.constexpr):
    """One step of the online softmax: the new maximum, the old sums' factor, and the weights."""
    new_largest = tl.maximum(largest, tl.max(scores, axis))
    base = tl.where(new_largest == float("-inf"), 0.0, new_largest)
    return new_largest, tl.exp2(largest - base), tl.exp2(scores - tl.expand_dims(base, axis))


@triton.jit(
    do_not_specialize=[
        *_OUTPUT_SCALARS,
        *("q_batch", "q_head", "q_query", "k_slab", "k_head", "k_key", "v_slab", "v_head", "v_key"),
        *("lens_stride", "starts_stride", "table_batch", "table_page", "pages"),
        *("batches", "capacity", "causal", "programs", "splits"),
    ]
)
def attend_parts(
    q, k, v, lens, starts, table, out, lse, workspace,
    q_batch, q_head, q_query, k_slab, k_head, k_key, v_slab, v_head, v_key,
    out_batch, out_head, out_query, lens_stride, starts_stride, table_batch, table_page,
    batches, kv_heads, group, queries, capacity, pages, causal, programs, splits,
    scale_log2,
    HEAD_SIZE: tl.constexpr, ALIGN: tl.constexpr, BALANCED: tl.constexpr, OVERLAP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, PRECISION: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
):  # fmt: skip
    """Attends over a stretch of *units*: key tiles if BALANCED, or else one of `splits` parts."""
    if OVERLAP:
        gdc_launch_dependents()
    rows = group * queries
    # Neighbouring programs take the same keys for other rows, and find them in the cache.
    row_tiles = tl.cdiv(rows, BLOCK_M)
    program = tl.program_id(0) // row_tiles
    row = tl.program_id(0) % row_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    channel = tl.arange(0, BLOCK_D)[None, :]
    in_tile = tl.arange(0, BLOCK_N)
    in_rows = (row < rows)[:, None] & (channel < HEAD_SIZE)

    if BALANCED:
        lengths = (lens, starts, lens_stride, starts_stride, capacity)
        share, total, batch, batch_position = _share_out(
            lengths, program, programs, batches, kv_heads, BLOCK_N
        )
    else:
        share, total, batch = 1, programs, program // (splits * kv_heads)
        batch_position = batch * splits * kv_heads
    position = program * share
    stop = tl.minimum(position + share, total)
    open_lane, open_parts = 0, 0

    while position < stop:
        begin, end = _key_range(lens, starts, batch, True, lens_stride, starts_stride, capacity)
        tiles = _tile_count(begin, end, BLOCK_N)
        units = tiles + LANE_COST if BALANCED else splits
        unit_tiles = 1 if BALANCED else tl.cdiv(tiles, splits)
        kv_head = (position - batch_position) // units
        lane_position = batch_position + kv_head * units
        next_position = tl.minimum(stop, lane_position + units)
        first_tile = begin // BLOCK_N + (position - lane_position) * unit_tiles
        end_tile = first_tile + (next_position - position) * unit_tiles
        row_end = end - causal * (queries - 1 - row % queries)

        q_strides = (q_batch, q_head, q_query)
        q_rows = _row_offsets(batch, kv_head, row, group, queries, q_strides, ALIGN)
        q_tile = tl.load(q + q_rows[:, None] + channel, in_rows, 0.0)
        largest = tl.full([BLOCK_M], float("-inf"), tl.float32)
        weight = tl.zeros([BLOCK_M], tl.float32)
        acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
        k_lane = k + kv_head.to(tl.int64) * k_head * ALIGN + channel
        v_lane = v + kv_head.to(tl.int64) * v_head * ALIGN + channel
        for tile in range(first_tile, tl.minimum(end_tile, tl.cdiv(end, BLOCK_N))):
            key = tile * BLOCK_N + in_tile
            real = key < end if starts is None else (key >= begin) & (key < end)
            slab, first, place = batch, tile * BLOCK_N, in_tile
            if table is not None:
                page = key.to(tl.uint32) // PAGE_SIZE
                first, place = 0, key.to(tl.uint32) % PAGE_SIZE
                entry = table + _wide(batch, table_batch) + _wide(page, table_page)
                slab = tl.minimum(tl.maximum(tl.load(entry, real, 0), 0), pages - 1)
            k_rows = _cache_offsets(slab, first, place, k_slab, k_key, ALIGN)
            v_rows = _cache_offsets(slab, first, place, v_slab, v_key, ALIGN)
            # Padding is never loaded, so it may hold NaN.
            in_keys = real[:, None] & (channel < HEAD_SIZE)
            k_tile = tl.load(k_lane + k_rows[:, None], in_keys, 0.0)
            v_tile = tl.load(v_lane + v_rows[:, None], in_keys, 0.0)
            scores = tl.dot(q_tile, tl.trans(k_tile), input_precision=PRECISION) * scale_log2
            seen = key[None, :] < row_end[:, None]
            if starts is not None:
                seen &= key[None, :] >= begin
            scores = tl.where(seen, scores, float("-inf"))
            largest, factor, weights = _rebase(largest, scores, 1)
            weight = weight * factor + tl.sum(weights, 1)
            acc *= factor[:, None]
            acc = tl.dot(weights.to(v_tile.dtype), v_tile, acc, input_precision=PRECISION)

        lane = batch * kv_heads + kv_head
        first_program = lane_position // share
        parts = (lane_position + units - 1) // share - first_program + 1
        if parts == 1:
            normaliser, row_lse = _finish(largest, weight)
            strides = (out_batch, out_head, out_query)
            out_rows = _row_offsets(batch, kv_head, row, group, queries, strides, ALIGN)
            tl.store(out + out_rows[:, None] + channel, acc * normaliser[:, None], in_rows)
            tl.store(lse + lane.to(tl.int64) * rows + row, row_lse, row < rows)
        else:
            # A stretch has at most two parts: the end of one lane and the beginning of another.
            opens = program == first_program
            slot = 2 * program + opens.to(tl.int32) if BALANCED else program
            part = workspace + (slot.to(tl.int64) * rows + row) * (BLOCK_D + PART_TAIL)
            tl.store(part[:, None] + channel, acc, (row < rows)[:, None])
            tl.store(part + BLOCK_D, largest, row < rows)
            tl.store(part + BLOCK_D + 1, weight, row < rows)
            open_lane, open_parts = lane, tl.where(opens, parts, 0)

        position = next_position
        if position == batch_position + units * kv_heads:
            batch, batch_position = batch + 1, position

    if BALANCED:
        # Tells the merge which lane this program left open, and among how many programs.
        note = _note(workspace, program, programs, rows, BLOCK_D)
        tl.store(note, open_lane)
        tl.store(note + 1, open_parts)


@triton.jit
def _note(workspace, program, programs, rows, BLOCK_D: tl.constexpr):
    """A program's two integers, which follow all the parts."""
    notes = workspace + 2 * programs.to(tl.int64) * rows * (BLOCK_D + PART_TAIL)
    return notes.to(tl.pointer_type(tl.int32)) + 2 * program


@triton.jit(do_not_specialize=[*_OUTPUT_SCALARS, "programs", "splits"])
def merge_parts(
    workspace, out, lse, out_batch, out_head, out_query, kv_heads, group, queries, programs, splits,
    HEAD_SIZE: tl.constexpr, ALIGN: tl.constexpr, BALANCED: tl.constexpr, OVERLAP: tl.constexpr,
    BLOCK_D: tl.constexpr, PARTS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Merges CHANNELS channels of one row: of a lane, or if BALANCED of a program's open lane."""
    rows = group * queries
    owner, row = tl.program_id(0) // rows, tl.program_id(0) % rows
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    if OVERLAP:
        gdc_wait()
    lane, parts = owner, splits
    if BALANCED:
        note = _note(workspace, owner, programs, rows, BLOCK_D)
        lane, parts = tl.load(note), tl.load(note + 1)

    largest, weight = float("-inf"), 0.0
    acc = tl.zeros([CHANNELS], tl.float32)
    for first in range(0, parts, PARTS):
        index = first + tl.arange(0, PARTS)
        slot = (
            2 * (owner + index) + (index == 0).to(tl.int32) if BALANCED else owner * parts + index
        )
        part = workspace + (slot.to(tl.int64) * rows + row) * (BLOCK_D + PART_TAIL)
        outputs = tl.load(part[:, None] + channel[None, :], (index < parts)[:, None], 0.0)
        maxima = tl.load(part + BLOCK_D, index < parts, float("-inf"))
        sums = tl.load(part + BLOCK_D + 1, index < parts, 0.0)
        largest, factor, weights = _rebase(largest, maxima, 0)
        weight = weight * factor + tl.sum(weights * sums)
        acc = acc * factor + tl.sum(weights[:, None] * outputs, 0)

    if parts > 0:
        normaliser, row_lse = _finish(largest, weight)
        strides = (out_batch, out_head, out_query)
        at = _row_offsets(lane // kv_heads, lane % kv_heads, row, group, queries, strides, ALIGN)
        tl.store(out + at + channel, acc * normaliser, channel < HEAD_SIZE)
        tl.store(lse + lane.to(tl.int64) * rows + row, row_lse, tl.program_id(1) == 0)
