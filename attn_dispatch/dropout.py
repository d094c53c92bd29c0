"""floyd's dropout pattern: one counter-based function, the same on every backend.

All arithmetic is on unsigned 32-bit integers. For the 64-bit `seed`,

    row  = mix(mix(mix(mix(mix(seed_low + b) ^ seed_high) + h) + i) + k)
    keep = mix(row ^ (j * PIVOT_STEP)) >= threshold(p)

so a kernel pays for one `mix` per score. Kept weights are divided by `1 - p`. `mix(x)` is

    x ^= x >> 16;  x *= MIX_FIRST;  x ^= x >> 15;  x *= MIX_SECOND;  x ^= x >> 16
"""

from collections.abc import Sequence

import torch
from torch import Tensor

__all__ = ["MIX_FIRST", "MIX_SECOND", "PIVOT_STEP", "keep_mask", "threshold"]

MIX_FIRST = 0x7FEB352D
"""The first multiplier in `mix`."""
MIX_SECOND = 0x846CA68B
"""The second multiplier in `mix`."""
PIVOT_STEP = 0x9E3779B9
"""Spreads the pivot's number over all 32 bits."""
_WORD = 0xFFFFFFFF


def draw_seed(device: torch.device) -> Tensor:
    """A seed from the device's generator. It stays there, so that graph replays draw anew."""
    return torch.randint(0, 1 << 62, (1,), dtype=torch.int64, device=device)


def threshold(p: float) -> int:
    """The hash below which a weight is dropped, for the dropout rate `p`."""
    return min(int(p * 2.0**32), _WORD)


def mix(x: Tensor) -> Tensor:
    """Scramble the low 32 bits of an int64 tensor."""
    x = x & _WORD
    x = ((x ^ (x >> 16)) * MIX_FIRST) & _WORD
    # The signed twin of the multiplier has the same low product and cannot overflow 64 bits.
    x = ((x ^ (x >> 15)) * (MIX_SECOND - 2**32)) & _WORD
    return x ^ (x >> 16)


def keep_mask(seed: Tensor, p: float, ranges: Sequence[range]) -> Tensor:
    """Which weights survive, for the given ranges of b, h, i, k and j."""
    b, h, i, k, j = (
        torch.arange(r.start, r.stop, r.step, device=seed.device).view(-1, *[1] * (4 - axis))
        for axis, r in enumerate(ranges)
    )
    row = mix(mix(mix(mix(mix(seed + b) ^ (seed >> 32)) + h) + i) + k)
    return mix(row ^ (j * PIVOT_STEP)) >= threshold(p)
