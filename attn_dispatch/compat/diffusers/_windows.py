"""Arithmetic on windows, which count tiles."""

import functools
import math
import numbers
from typing import Any

from attn_dispatch import InvalidInputError

Triple = tuple[int, int, int]
Windows = tuple[Triple, ...]
"""One for each head."""


def is_count(value: Any, least: int) -> bool:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return whole and least <= value < 2**31


def as_triple(name: str, value: Any) -> Triple:
    sides = value if isinstance(value, list | tuple) else ()
    if len(sides) != 3 or not all(is_count(side, 1) for side in sides):
        raise InvalidInputError(
            f"`{name}` is {value!r:.80}; expected three integers from 1 to 2^31 - 1, for frames, "
            "height and width."
        )
    return int(sides[0]), int(sides[1]), int(sides[2])


def tile_counts(canvas: Triple, tile: Triple) -> Triple:
    return -(-canvas[0] // tile[0]), -(-canvas[1] // tile[1]), -(-canvas[2] // tile[2])


@functools.lru_cache(maxsize=4096)
def rescaled(window: Triple, old: Triple, new: Triple) -> Triple:
    """The window whose share of `new` tile counts is nearest to that of `window` in `old` ones."""

    def side(size: int, before: int, after: int) -> int:
        allowed = [*range(1, after, 2), after]
        return min(allowed, key=lambda n: (abs(n * before - size * after), -n))

    frames, height, width = map(side, window, old, new)
    return frames, height, width


@functools.lru_cache(maxsize=4096)
def _pairs_on_axis(length: int, step: int, window: int) -> int:
    starts = range(0, length, step)
    size = min(window, len(starts))
    firsts = (min(max(n - size // 2, 0), len(starts) - size) * step for n in range(len(starts)))
    return sum(
        min(step, length - start) * min(size * step, length - first)
        for start, first in zip(starts, firsts, strict=True)
    )


@functools.lru_cache(maxsize=8192)
def density(canvas: Triple, tile: Triple, windows: Windows, others: int) -> float:
    """The share of query-key pairs that attend, beside `others` tokens that see everything."""
    video = math.prod(canvas)
    kept = sum(math.prod(map(_pairs_on_axis, canvas, tile, w)) for w in windows) / len(windows)
    return 1 - (video**2 - kept) / (video + others) ** 2


def spelt(sizes: Triple) -> str:
    return "x".join(map(str, sizes))
