"""How a problem is shared among programs. Nothing here imports Triton."""

from __future__ import annotations

from dataclasses import dataclass

from attn_dispatch.plugin import SplitKArgs
from attn_dispatch_triton.split_k.tiling import Tiling

# Equal splits are cut to this many programs for each that the chip runs at once.
MOST_WAVES = 4
# A multiprocessor issues from this many warps at once.
SCHEDULERS = 4
# With a program on this share of the multiprocessors, the memory is nearly saturated.
GOOD_FILL = 0.8
# In key tiles. Up to a short part, balancing costs more than it saves. Past a long one, a second
# program on each multiprocessor saves more than it costs, and converting fp8 brings that on sooner.
SHORT_PART = 8
LONG_PART = 64
LONG_FP8_PART = 8
# The balanced schedule counts in 32 bits.
MOST_BALANCED_TILES = 1 << 29
# With more tiles of rows to a lane, the chip's own scheduler evens the work out better.
MOST_BALANCED_ROW_TILES = 8


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class Schedule:
    programs: int
    """For each tile of rows."""
    splits: int | None
    """Equal parts for each lane, or None to share all key tiles out by real length."""
    merge_parts: int
    """How many parts the merge reads at a time."""


def _automatic_splits(
    lanes: int, tiles: int, ragged: bool, chip: int, programs: int, long_part: int
) -> int | None:
    """`chip` programs are enough to occupy the chip, and `programs` run at once."""
    # Short work is bound by latency, and fewer parts merge sooner.
    splits = chip // lanes
    if lanes * splits < GOOD_FILL * chip or tiles > long_part * splits:
        splits = max(1, programs // lanes)
    if ragged:
        # Parts that are short even in the longest row need no balancing.
        splits = max(splits, cdiv(tiles, SHORT_PART))
        return splits if splits == 1 or lanes * splits <= 2 * programs else None
    thin_last_wave = lanes > programs and 0 < lanes % programs < chip
    return None if thin_last_wave and tiles > SHORT_PART else splits


def _most_tiles(args: SplitKArgs, tiling: Tiling) -> int:
    """How many key tiles a tile of rows can see."""
    tiles = cdiv(args.capacity, tiling.keys)
    if args.window is None:
        return tiles
    span = args.window + min(args.q.shape[2], tiling.rows) - 1
    return min(tiles, cdiv(span + tiling.grain - 1, tiling.keys))


def choose_schedule(args: SplitKArgs, tiling: Tiling) -> Schedule:
    batch, heads, queries, _ = args.q.shape
    lanes = batch * args.k.shape[1]
    row_tiles = cdiv(heads // args.k.shape[1] * queries, tiling.rows)
    programs = max(1, tiling.multiprocessors * tiling.occupancy // row_tiles)
    # In fp32 the arithmetic is too slow for one program to keep a multiprocessor reading.
    busy = tiling.occupancy if args.q.itemsize == 4 else cdiv(SCHEDULERS, tiling.warps)
    chip = max(1, tiling.multiprocessors * min(busy, tiling.occupancy) // row_tiles)
    long_part = LONG_FP8_PART if args.k.itemsize == 1 else LONG_PART
    tiles = _most_tiles(args, tiling)
    ragged = batch > 1 and (args.kv_lens is not None or args.kv_starts is not None)

    splits = args.num_splits or _automatic_splits(lanes, tiles, ragged, chip, programs, long_part)
    if splits is None and row_tiles > MOST_BALANCED_ROW_TILES:
        splits = cdiv(MOST_WAVES * programs, lanes)
    if splits is None and lanes * tiles < MOST_BALANCED_TILES:
        # One row may hold most of the work, and so have far more parts than the average.
        return Schedule(programs, None, _merge_parts(4 * cdiv(programs, lanes), least=16))
    splits = max(1, min(splits or tiles, tiles, MOST_WAVES * programs // lanes))
    splits = cdiv(tiles, cdiv(tiles, splits))  # No more than the longest part needs.
    return Schedule(lanes * splits, splits, _merge_parts(splits, least=8))


def _merge_parts(expected: int, least: int) -> int:
    return max(least, 8 if expected <= 8 else 32 if expected <= 32 else 128)
