"""The size of a program's tiles. Nothing here imports Triton.

A *lane* is one key/value head of one batch row. Its *rows* are all the queries of all the query
heads that read it, so that they share one read of its keys.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from torch import Tensor

from attn_dispatch.plugin import Device, SplitKArgs
from attn_dispatch_triton.launch import VECTOR_BYTES
from attn_dispatch_triton.limits import interpreting

SMALLEST_DOT = 16
KEY_TILE_BYTES = 16 << 10
MOST_TILE_KEYS = 128
# The most fp32 elements of a program's output and of its scores, which live in registers.
OUTPUT_ELEMENTS = 128 * 128
SCORE_ELEMENTS = 128 * 64
# The kernel may take all 255 registers of a thread, which leaves room for this many warps.
RESIDENT_WARPS = 8
# For a device that does not say, such as the CPU under the interpreter.
ASSUMED_MULTIPROCESSORS = 4
ASSUMED_SHARED_MEMORY = 163 << 10


def power_of_two(n: int, least: int = SMALLEST_DOT) -> int:
    return max(least, 1 << (n - 1).bit_length())


@dataclass(frozen=True)
class Tiling:
    rows: int
    keys: int
    channels: int
    more_channels: int
    """A second tile of q and k, or 0."""
    value_channels: int
    warps: int
    stages: int
    multiprocessors: int
    occupancy: int
    """How many programs a multiprocessor runs at once."""
    grain: int = 1
    """Key tiles start at multiples of this, which keeps their addresses cheap."""
    paired: bool = False
    maxnreg: int = 0


def key_channels(head_size: int) -> tuple[int, int]:
    """One tile, or two where a large one would be mostly padding."""
    whole = power_of_two(head_size)
    rest = power_of_two(head_size - whole // 2)
    return (whole // 2, rest) if whole > 128 and rest < whole // 2 else (whole, 0)


def bias_alignment(bias: Tensor | None) -> int:
    """The elements of a vector load if those can read the bias, or else 1. It is never copied."""
    if bias is None or bias.stride(3) != 1:
        return 1
    vector = VECTOR_BYTES // bias.itemsize
    outer = (
        stride for size, stride in zip(bias.shape[:3], bias.stride(), strict=False) if size > 1
    )
    return 1 if any(n % vector for n in (bias.shape[3], *outer)) else vector


def _footprint(args: SplitKArgs, tiling: Tiling, values_in_keys: bool) -> int:
    """About how much shared memory a program takes."""
    channels = tiling.channels + tiling.more_channels
    elements = tiling.keys * (channels + (0 if values_in_keys else tiling.value_channels))
    stage = elements * args.k.itemsize
    if args.bias is not None:
        stage += tiling.rows * tiling.keys * args.bias.itemsize
    # Hopper multiplies 64 rows or more straight from shared memory, which takes a buffer more.
    buffers = tiling.stages if tiling.rows >= 64 else max(1, tiling.stages - 1)
    return stage * buffers + tiling.rows * channels * args.q.itemsize + (4 << 10)


def choose_tiling(args: SplitKArgs, device: Device, values_in_keys: bool = False) -> Tiling:
    _, heads, queries, head_size = args.q.shape
    (channels, more), value_channels = key_channels(head_size), power_of_two(args.v.shape[3])
    widest = max(channels, value_channels)
    shared = device.shared_memory or ASSUMED_SHARED_MEMORY
    # fp32 is multiplied as three bf16 pieces, which leaves registers for a quarter of the rows.
    most_rows = min(128, OUTPUT_ELEMENTS // widest) // (args.q.itemsize // 2) ** 2
    rows = max(SMALLEST_DOT, min(power_of_two(heads // args.k.shape[1] * queries), most_rows))
    keys = min(MOST_TILE_KEYS, KEY_TILE_BYTES // (widest * args.q.itemsize), SCORE_ELEMENTS // rows)
    warps = 8 if rows > 64 else 4
    if args.k.itemsize == 1 and args.q.itemsize == 2 and rows == SMALLEST_DOT and widest <= 128:
        keys, warps = 64, 2
    stages = 3 if shared > 128 << 10 else 2
    multiprocessors = device.multiprocessors or ASSUMED_MULTIPROCESSORS
    tiling = Tiling(rows, keys, channels, more, value_channels, warps, stages, multiprocessors, 1)
    while _footprint(args, tiling, values_in_keys) > shared and tiling.keys > SMALLEST_DOT:
        tiling = replace(tiling, keys=tiling.keys // 2)
    occupancy = min(shared // _footprint(args, tiling, values_in_keys), RESIDENT_WARPS // warps)
    grain = bias_alignment(args.bias)
    if args.page_table is not None:
        grain = max(grain, math.gcd(args.k.shape[2], tiling.keys))
        # Triton divides the stages between the load of page numbers and the loads that use them.
        stages = 2 * stages - 1
    paired = args.k.itemsize == 1 and args.v.shape[3] % 32 == 0 and not values_in_keys
    paired &= device.vendor == "nvidia" and not interpreting()
    return replace(tiling, stages=stages, occupancy=max(1, occupancy), grain=grain, paired=paired)
