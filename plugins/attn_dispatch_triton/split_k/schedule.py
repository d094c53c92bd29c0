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
# The most fp32 elements of a program's output and of its scores, which live in registers.
OUTPUT_ELEMENTS = 128 * 128
SCORE_ELEMENTS = 128 * 64
# The kernel may take all 255 registers of a thread, which leaves room for this many warps.
RESIDENT_WARPS = 8
# Equal splits are cut to this many programs for each that the chip runs at once.
MOST_WAVES = 4
# With a program on this share of the multiprocessors, the memory is nearly saturated.
GOOD_FILL = 0.8
# In key tiles. Up to a short part, balancing costs more than it saves. Past a long one, a second
# program on each multiprocessor saves more than it costs.
SHORT_PART = 8
LONG_PART = 64
# The balanced schedule counts in 32 bits.
MOST_BALANCED_TILES = 1 << 29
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
    multiprocessors: int
    occupancy: int
    """How many programs a multiprocessor runs at once."""


@dataclass(frozen=True)
class Schedule:
    programs: int
    """For each tile of rows."""
    splits: int | None
    """Equal parts for each lane, or None to share all key tiles out by real length."""
    merge_parts: int
    """How many parts the merge reads at a time."""


def choose_tiling(args: SplitKArgs, device: Device) -> Tiling:
    _, heads, queries, head_size = args.q.shape
    channels = _power_of_two(head_size, SMALLEST_DOT, 256)
    row_bytes = channels * args.q.element_size()
    shared = device.shared_memory or ASSUMED_SHARED_MEMORY
    # fp32 is multiplied as three bf16 pieces, which leaves registers for a quarter of the rows.
    most_rows = min(128, OUTPUT_ELEMENTS // channels) // (args.q.itemsize // 2) ** 2
    rows = _power_of_two(heads // args.k.shape[1] * queries, SMALLEST_DOT, most_rows)
    keys = min(MOST_TILE_KEYS, KEY_TILE_BYTES // row_bytes, SCORE_ELEMENTS // rows)
    warps = 8 if rows > 64 else 4
    stages = 3 if shared > 128 << 10 else 2
    # Hopper multiplies 64 rows or more straight from shared memory, which takes a buffer more.
    buffers = stages if rows >= 64 else stages - 1
    footprint = (2 * keys * buffers + rows) * row_bytes + (4 << 10)
    occupancy = max(1, min(shared // footprint, RESIDENT_WARPS // warps))
    multiprocessors = device.multiprocessors or ASSUMED_MULTIPROCESSORS
    if args.page_table is not None:
        # Triton divides the stages between the load of page numbers and the loads that use them.
        stages = 2 * stages - 1
    return Tiling(rows, keys, channels, warps, stages, multiprocessors, occupancy)


def _automatic_splits(lanes: int, tiles: int, ragged: bool, chip: int, programs: int) -> int | None:
    """`chip` programs are enough to occupy the chip, and `programs` run at once."""
    # Short work is bound by latency, and fewer parts merge sooner.
    splits = chip // lanes
    if lanes * splits < GOOD_FILL * chip or tiles > LONG_PART * splits:
        splits = max(1, programs // lanes)
    if ragged:
        # Parts that are short even in the longest row need no balancing.
        splits = max(splits, cdiv(tiles, SHORT_PART))
        return splits if splits == 1 or lanes * splits <= 2 * programs else None
    thin_last_wave = lanes > programs and 0 < lanes % programs < chip
    return None if thin_last_wave and tiles > SHORT_PART else splits


def choose_schedule(args: SplitKArgs, tiling: Tiling) -> Schedule:
    batch, heads, queries, _ = args.q.shape
    lanes = batch * args.k.shape[1]
    row_tiles = cdiv(heads // args.k.shape[1] * queries, tiling.rows)
    programs = max(1, tiling.multiprocessors * tiling.occupancy // row_tiles)
    # In fp32 the arithmetic is too slow for one program to keep a multiprocessor reading.
    chip = programs if args.q.itemsize == 4 else max(1, tiling.multiprocessors // row_tiles)
    tiles = cdiv(args.capacity, tiling.keys)
    ragged = batch > 1 and (args.kv_lens is not None or args.kv_starts is not None)

    splits = args.num_splits or _automatic_splits(lanes, tiles, ragged, chip, programs)
    if splits is None and lanes * tiles < MOST_BALANCED_TILES:
        # One row may hold most of the work, and so have far more parts than the average.
        return Schedule(programs, None, _merge_parts(4 * cdiv(programs, lanes), least=32))
    splits = max(1, min(splits or tiles, tiles, MOST_WAVES * programs // lanes))
    splits = cdiv(tiles, cdiv(tiles, splits))  # No more than the longest part needs.
    return Schedule(lanes * splits, splits, _merge_parts(splits, least=8))


def _merge_parts(expected: int, least: int) -> int:
    return max(least, 8 if expected <= 8 else 32 if expected <= 32 else 128)
