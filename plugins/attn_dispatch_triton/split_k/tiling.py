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
from attn_dispatch_triton.limits import interpreting, nvidia_generation

SMALLEST_DOT = 16
# So few rows are the second operand of the products, which halves the arithmetic on padding.
FEWEST_ROWS = 8
WARP_GROUP_ROWS = 64
# Converted fp8 tiles take turns at one place in shared memory. If one is narrower than this, their
# swizzles differ, and ptxas 12.8 computes the wgmma descriptors wrongly.
FULL_SWIZZLE_CHANNELS = 64
KEY_TILE_BYTES = 16 << 10
MOST_TILE_KEYS = 128
# The most fp32 elements of a program's output and of its scores, which live in registers.
OUTPUT_ELEMENTS = 128 * 128
SCORE_ELEMENTS = 128 * 64
# Up to this many keys, a lane takes about as long to start and finish as to read.
SHORT_LANE = 256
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
    """Of q and k."""
    more_channels: int
    """A second tile of q and k, or 0."""
    value_channels: int
    warps: int
    stages: int
    multiprocessors: int
    occupancy: int = 1
    """How many programs a multiprocessor runs at once."""
    grain: int = 1
    """Key tiles start at multiples of this, which keeps their addresses cheap."""
    paired: bool = False
    """fp8 values are loaded two channels at a time."""

    @property
    def warps_own_rows(self) -> bool:
        """Whether warps divide the rows among them, and not the keys and channels."""
        return self.rows >= SMALLEST_DOT * self.warps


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
    outer = (bias.stride(axis) for axis in range(3) if bias.shape[axis] > 1)
    return 1 if any(n % vector for n in (bias.shape[3], *outer)) else vector


def _footprint(args: SplitKArgs, tiling: Tiling, values_in_keys: bool) -> int:
    """About how much shared memory a program takes."""
    channels = tiling.channels + tiling.more_channels
    elements = tiling.keys * (channels + (0 if values_in_keys else tiling.value_channels))
    stage = elements * args.k.itemsize
    if args.bias is not None:
        stage += tiling.rows * tiling.keys * args.bias.itemsize
    operand = 6 if args.q.itemsize == 4 else 2  # fp32 is three bf16 pieces.
    held = tiling.rows * channels * operand + (1 << 10)
    if args.page_table is not None:
        held += tiling.keys * args.page_table.itemsize * (tiling.stages - 1)
    if not tiling.warps_own_rows:  # Then they exchange their weights.
        held += tiling.rows * tiling.keys * operand
    if tiling.rows < WARP_GROUP_ROWS:
        return held + stage * (tiling.stages - 1)
    # Hopper multiplies straight from shared memory. That takes a buffer more, or one for fp8 tiles
    # once they are converted.
    return held + stage * tiling.stages + (2 * elements if args.k.itemsize == 1 else 0)


def _rows(args: SplitKArgs, device: Device, widest: int) -> int:
    wanted = args.q.shape[1] // args.k.shape[1] * args.q.shape[2]
    if args.q.itemsize == 4:
        # fp32 is multiplied as three bf16 pieces, which leaves registers for a quarter of the rows.
        most = min(128, OUTPUT_ELEMENTS // widest) // 4
    elif args.k.itemsize == 1 and wanted <= FEWEST_ROWS and device.vendor != "amd":
        return FEWEST_ROWS
    elif nvidia_generation(device) == 90:
        # Two warp groups can share twice the output, unless they need registers to convert fp8.
        most = min(128, args.k.itemsize * OUTPUT_ELEMENTS // widest)
    else:
        most = min(128, OUTPUT_ELEMENTS // widest) if widest <= 256 else SMALLEST_DOT
    return max(SMALLEST_DOT, min(power_of_two(wanted), most))


def _has_many_short_lanes(args: SplitKArgs, multiprocessors: int) -> bool:
    if args.num_splits is not None:
        return False  # Then a row's result must not depend on the batch.
    keys = min(args.capacity, args.window or args.capacity)
    return keys <= SHORT_LANE and args.q.shape[0] * args.k.shape[1] > 2 * multiprocessors


def _ideal_tiling(args: SplitKArgs, device: Device) -> Tiling:
    (channels, more), value_channels = key_channels(args.q.shape[3]), power_of_two(args.v.shape[3])
    rows = _rows(args, device, max(channels, value_channels))
    if args.k.itemsize == 1 and rows >= WARP_GROUP_ROWS and nvidia_generation(device) == 90:
        widths = (n and max(n, FULL_SWIZZLE_CHANNELS) for n in (channels, more, value_channels))
        channels, more, value_channels = widths
    widest = max(channels, value_channels)
    multiprocessors = device.multiprocessors or ASSUMED_MULTIPROCESSORS
    # Whether fp8 tiles go from the conversion straight to the tensor cores.
    in_registers = args.k.itemsize == 1 and device.vendor == "nvidia" and rows < WARP_GROUP_ROWS
    warps, stages, tile_bytes, itemsize = 4, 3, KEY_TILE_BYTES, args.q.itemsize
    if rows * widest > OUTPUT_ELEMENTS:
        # Bound by arithmetic, so longer steps are worth a stage.
        warps, stages, tile_bytes = 8, 2, 64 * widest * itemsize
    elif rows > WARP_GROUP_ROWS:
        warps = 8
    elif widest > 256:
        # Each warp needs eight keys of its own.
        warps, tile_bytes = (8, 4 * tile_bytes) if rows > SMALLEST_DOT else (4, 2 * tile_bytes)
    elif itemsize == 2:
        itemsize = 1 if in_registers else 2
        small_programs = in_registers or _has_many_short_lanes(args, multiprocessors)
        if small_programs and rows <= SMALLEST_DOT and widest <= 128:
            # Twice as many programs fit, and fewer warps wait for each other.
            warps, tile_bytes = 2, tile_bytes // 2
    return Tiling(
        rows=rows,
        keys=min(MOST_TILE_KEYS, tile_bytes // (widest * itemsize), SCORE_ELEMENTS // rows),
        channels=channels,
        more_channels=more,
        value_channels=value_channels,
        warps=warps,
        stages=stages,
        multiprocessors=multiprocessors,
        paired=in_registers and args.v.shape[3] % 32 == 0 and not interpreting(),
    )


def choose_tiling(args: SplitKArgs, device: Device, values_in_keys: bool = False) -> Tiling:
    shared = device.shared_memory or ASSUMED_SHARED_MEMORY
    tiling = _ideal_tiling(args, device)
    if shared <= 128 << 10:
        tiling = replace(tiling, stages=2)
    while (footprint := _footprint(args, tiling, values_in_keys)) > shared:
        if tiling.keys == SMALLEST_DOT:
            break
        tiling = replace(tiling, keys=tiling.keys // 2)
    stages, grain = tiling.stages, bias_alignment(args.bias)
    if args.page_table is not None:
        # Triton divides the stages between the load of page numbers and the loads that use them.
        stages, grain = 2 * stages - 1, max(grain, math.gcd(args.k.shape[2], tiling.keys))
    occupancy = max(1, min(shared // footprint, RESIDENT_WARPS // tiling.warps))
    return replace(tiling, stages=stages, grain=grain, occupancy=occupancy)
