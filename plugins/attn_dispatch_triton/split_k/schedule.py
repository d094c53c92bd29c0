"""Tile sizes, and how a problem is shared among programs. Nothing here imports Triton.

A *lane* is one key/value head of one batch row. Its *rows* are all the queries of all the query
heads that read it, so that they share one read of its keys.
"""

from __future__ import annotations

from dataclasses import dataclass

from attn_dispatch.plugin import Device, SplitKArgs

SMALLEST_DOT = 16
KEY_TILE_BYTES = 16 << 10
MOST_TILE_KEYS = 128
# The fp32 accumulator, in elements, that four warps hold without spilling.
ACCUMULATOR_PER_FOUR_WARPS = 64 * 128
# The kernel may take all 255 registers of a thread, which leaves room for this many warps.
RESIDENT_WARPS = 8
# A caller's `num_splits` is cut to this many programs for each that the chip runs at once.
MOST_WAVES = 4
# Equal splits are used when they fill at least this share of the chip.
GOOD_FILL = 0.85
MERGE_TILE = 4096
# For a device that does not say, such as the CPU under the interpreter.
ASSUMED_MULTIPROCESSORS = 4
ASSUMED_SHARED_MEMORY = 163 << 10


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two(n: int, least: int, most: int) -> int:
    return max(least, min(most, 1 << (n - 1).bit_length()))


@dataclass(frozen=True)
class Tiling:
    rows: int
    keys: int
    channels: int
    warps: int
    stages: int
    resident: int
    """How many programs the chip runs at once."""


@dataclass(frozen=True)
class Schedule:
    programs: int
    """For each tile of rows."""
    splits: int | None
    """Equal parts for each lane, or None to share all key tiles out by real length."""
    merge_parts: int
    merge_channels: int
    """The tile of the merge kernel."""


def choose_tiling(args: SplitKArgs, device: Device) -> Tiling:
    _, heads, queries, head_size = args.q.shape
    channels = _power_of_two(head_size, SMALLEST_DOT, 256)
    row_bytes = channels * args.q.element_size()
    shared = device.shared_memory or ASSUMED_SHARED_MEMORY
    # fp32 is multiplied as three bf16 pieces, which leaves registers for a quarter of the rows.
    most_rows = min(128, 2 * ACCUMULATOR_PER_FOUR_WARPS // channels) // (args.q.itemsize // 2) ** 2
    rows = _power_of_two(heads // args.k.shape[1] * queries, SMALLEST_DOT, most_rows)
    keys = min(MOST_TILE_KEYS, KEY_TILE_BYTES // row_bytes, ACCUMULATOR_PER_FOUR_WARPS // rows)
    warps = 8 if rows * channels > ACCUMULATOR_PER_FOUR_WARPS else 4
    stages = 3 if shared > 128 << 10 else 2
    buffers = stages if rows >= 64 else stages - 1
    footprint = (2 * keys * buffers + rows) * row_bytes + (4 << 10)
    per_multiprocessor = max(1, min(shared // footprint, RESIDENT_WARPS // warps))
    resident = per_multiprocessor * (device.multiprocessors or ASSUMED_MULTIPROCESSORS)
    if args.page_table is not None:
        # Triton divides the stages between the load of page numbers and the loads that use them.
        stages = 2 * stages - 1
    return Tiling(rows, keys, channels, warps, stages, resident)


def choose_schedule(args: SplitKArgs, tiling: Tiling) -> Schedule:
    batch, heads, queries, _ = args.q.shape
    lanes = batch * args.k.shape[1]
    row_tiles = cdiv(heads // args.k.shape[1] * queries, tiling.rows)
    programs = max(1, tiling.resident // row_tiles)
    tiles = max(1, cdiv(args.capacity, tiling.keys))

    wanted = args.num_splits or programs // lanes
    splits = max(1, min(wanted, tiles, MOST_WAVES * programs // lanes))
    splits = cdiv(tiles, cdiv(tiles, splits))  # No more than the longest part needs.
    ragged = batch > 1 and (args.kv_lens is not None or args.kv_starts is not None)
    fill = lanes * splits / (cdiv(lanes * splits, programs) * programs)
    balanced = (
        args.num_splits is None
        and (ragged or fill < GOOD_FILL)
        # Below this a program has at most two tiles anyway. Above it, counts need 64 bits.
        and 2 * programs < lanes * tiles < 1 << 30
    )
    parts = _power_of_two(cdiv(programs, lanes) if balanced else splits, 1, 128)
    parts = 8 if parts <= 8 else 32 if parts <= 32 else 128
    channels = min(tiling.channels, MERGE_TILE // parts)
    if balanced:
        return Schedule(programs, None, parts, channels)
    return Schedule(lanes * splits, splits, parts, channels)
