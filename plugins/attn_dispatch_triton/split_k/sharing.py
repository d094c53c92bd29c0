"""Which keys a tile of rows needs, and which of them fall to a program."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

# Batch rows whose lengths are read at a time.
SCAN = tl.constexpr(256)
# Starting and finishing a lane takes as long as this many key tiles, so a balanced lane ends in as
# many units without keys. They also see to it that an empty lane gets its zeros written.
LANE_COST = tl.constexpr(2)


@triton.jit
def stored_keys(lengths, batch, exists):
    """The first key and the end of each of the rows `batch`, clamped into the cache."""
    lens, starts, lens_stride, starts_stride, capacity = lengths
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
def visible_keys(begin, end, reach):
    """What is left of stored keys for queries whose `reach` is as follows.

    Causality hides so many last keys from the first of the queries, and so many from the last.
    Then comes the window, or None.
    """
    hidden_from_first, hidden_from_last, window = reach
    if window is not None:
        begin = tl.maximum(begin, end - hidden_from_first - window)
    return begin, tl.maximum(end - hidden_from_last, begin)


@triton.jit
def key_tiles(begin, end, C: tl.constexpr):
    """The key at which the first tile starts, and the number of tiles."""
    origin = begin // C.GRAIN * C.GRAIN
    return origin, tl.cdiv(end - origin, C.BLOCK_N)


@triton.jit
def _lane_costs(lengths, reach, first, batches, C: tl.constexpr):
    """The units in one lane of each of SCAN batch rows."""
    batch = first + tl.arange(0, SCAN)
    exists = batch < batches
    begin, end = stored_keys(lengths, batch, exists)
    begin, end = visible_keys(begin, end, reach)
    return tl.where(exists, key_tiles(begin, end, C)[1] + LANE_COST, 0)


@triton.jit
def share_out(lengths, reach, program, programs, batches, kv_heads, C: tl.constexpr):
    """Lays the units of all lanes end to end, and gives each program an equal stretch.

    Returns the stretch's length, the total, and the batch row in which this program's stretch
    begins, with that row's own position.
    """
    total = 0
    for first in range(0, batches, SCAN):
        total += tl.sum(_lane_costs(lengths, reach, first, batches, C)) * kv_heads
    share = tl.maximum(tl.cdiv(total, programs), LANE_COST + 1)
    batch, batch_position, passed = 0, 0, 0
    for first in range(0, batches, SCAN):
        units = _lane_costs(lengths, reach, first, batches, C) * kv_heads
        before = passed + tl.cumsum(units, 0) <= program * share
        batch += tl.sum(before.to(tl.int32))
        batch_position += tl.sum(tl.where(before, units, 0))
        passed += tl.sum(units)
    return share, total, batch, batch_position
