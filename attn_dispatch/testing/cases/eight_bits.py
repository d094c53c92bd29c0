"""Cases for kernels that need `allow_8bit`: each kind of pattern, on data that is hard to scale."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_dispatch._contract.case import Case, Maker
from attn_dispatch.testing.cases._common import BRAIN, HALF, heads_inside, relaid
from attn_dispatch.testing.cases.block_sparse import with_valid_sizes
from attn_dispatch.testing.cases.sliding_tile import video

Call = dict[str, Any]
Pattern = Callable[[Maker, int], Call]


def _fill_padding(value: float, make: Maker, call: Call) -> None:
    """Minima and maxima pass over NaN, so a scale that reads padding shows only on a number."""
    for name in "kv":
        call[name].masked_fill_(call[name].isnan(), value)


def _large_mean(name: str, make: Maker, call: Call) -> None:
    batch, heads, _, channels = call[name].shape
    call[name] += make.randn(batch, heads, 1, channels, std=24 if name == "k" else 4)


def _outlier_channels(make: Maker, call: Call) -> None:
    call["q"][..., ::32] += 2
    call["k"][..., ::32] += 12
    call["v"][..., 5::32] *= 64


def _uneven_sizes(make: Maker, call: Call) -> None:
    """Neighbours differ, so a scale that is taken from the wrong row, key or channel shows."""
    for name, axis in (("q", 2), ("k", 2), ("v", 3), ("v", 1), ("v", 0)):
        sizes = [size if n == axis else 1 for n, size in enumerate(call[name].shape)]
        call[name] *= make.randn(*sizes).clamp(-2, 0.5).exp2()


def _zero_blocks(make: Maker, call: Call) -> None:
    call["q"][:, :, :70] *= 0
    for name in "kv":
        call[name][:, :, 64:256] *= 0
    call["v"][..., 3] *= 0


def _all_zero(make: Maker, call: Call) -> None:
    for name in "qkv":
        call[name] *= 0


def _far_from_one(make: Maker, call: Call) -> None:
    """The same scores, from tensors that no 8-bit float holds without a scale."""
    factor = 2.0 ** (10 if make.dtype == HALF else 40)
    call["q"] /= factor
    call["k"] *= factor
    call["v"] *= factor


DATA: Mapping[str, Callable[[Maker, Call], None]] = {
    "large_key_mean": partial(_large_mean, "k"),
    "large_value_mean": partial(_large_mean, "v"),
    "outlier_channels": _outlier_channels,
    "uneven_sizes": _uneven_sizes,
    "zero_blocks": _zero_blocks,
    "all_zero": _all_zero,
    "far_from_one": _far_from_one,
    "huge_padding": partial(_fill_padding, 6e4),
    "infinite_padding": partial(_fill_padding, -math.inf),
}
"""Each changes a call in place. NaN stays where it is, unless the padding is the point."""


def _partial_blocks(make: Maker, head_size: int, block_size: int = 64) -> Call:
    """Grouped heads, short last blocks, and rows of 0 to 6 blocks, one of them all padding."""
    lengths = {"length": 2 * block_size + 9, "kv_length": 5 * block_size + 7}
    call = make.qkv(2, 4, head_size=head_size, kv_heads=2, **lengths)
    counts = make.ints([[6, 1, 0], [2, 5, 3], [0, 4, 1], [3, 6, 2]])
    order = torch.stack([make.permutation(6) for _ in range(12)]).view(4, 3, 6)
    call |= {"block_mask": order < counts[..., None], "block_size": block_size}
    full = block_size
    sizes = [[full, 4, 0, full // 2 + 1, full - 1, full], [1, full, 17, full, 16, 3]]
    return with_valid_sizes(call, make.ints(sizes[::-1] if make.second else sizes))


def _no_valid_key(make: Maker, head_size: int) -> Call:
    """One entry of the batch has nothing to take a mean or a scale from."""
    call = make.qkv(2, 1, 128, head_size) | {"block_mask": make.chance(1, 2, 2, p=1)}
    return with_valid_sizes(call, make.ints([[0, 0], [1, 0]]))


def _long_rows(make: Maker, head_size: int) -> Call:
    """Enough keys for a mean to be sampled, and for a short accumulator to show."""
    call = make.qkv(1, 2, 128, head_size, kv_heads=1, kv_length=64 * 600)
    sizes = torch.where(make.chance(600, p=0.8), 64, make.permutation(600) % 64).int()
    return with_valid_sizes(call | {"block_mask": make.chance(2, 2, 600, p=0.7)}, sizes)


def _ragged(make: Maker, head_size: int, text_first: bool = False) -> Call:
    """Short tiles on every axis, grouped heads with a window each, and padded text."""
    windows = [(1, 1, 3), (2, 2, 4), (1, 1, 1), (2, 1, 1)]
    lengths: Tensor = make.ints([0, 70] if make.second else [11, 65])
    options: Call = {"batch": 2, "heads": 4, "kv_heads": 2, "head_size": head_size}
    options |= {"text": 70, "text_len": lengths, "text_first": text_first}
    return relaid(video(make, (3, 5, 19), (2, 4, 8), windows, "raster", **options), heads_inside)


def _even_tiles(make: Maker, head_size: int, order: str) -> Call:
    options: Call = {"heads": 2, "head_size": head_size, "text": 20, "text_len": 9}
    return video(make, (2, 8, 32), (2, 8, 8), [(1, 1, 3), (1, 1, 1)], order, **options)


def _long_video(make: Maker, head_size: int) -> Call:
    options: Call = {"heads": 2, "kv_heads": 1, "head_size": head_size, "text": 226, "text_len": 97}
    return video(make, (9, 27, 35), (4, 8, 8), [(3, 3, 3), (1, 4, 1)], "raster", **options)


# The first of each op meets every kind of data.
_PATTERNS: Mapping[str, Mapping[str, Pattern]] = {
    "block_sparse": {
        "partial_blocks": _partial_blocks,
        "partial_blocks_128": partial(_partial_blocks, block_size=128),
        "no_valid_key": _no_valid_key,
    },
    "sliding_tile": {
        "ragged": _ragged,
        "ragged_after_text": partial(_ragged, text_first=True),
        "even_tiles": partial(_even_tiles, order="tile"),
        "even_raster": partial(_even_tiles, order="raster"),
    },
}
_LARGE: Mapping[str, Pattern] = {"block_sparse": _long_rows, "sliding_tile": _long_video}
_MIXED = ("uneven_sizes", "large_key_mean", "large_value_mean", "huge_padding")


def _case(name: str, pattern: Pattern, head_size: int, *data: str, **fields: Any) -> Case:
    def build(make: Maker) -> Call:
        call = pattern(make, head_size)
        for kind in data:
            DATA[kind](make, call)
        return call

    fields.setdefault("dtypes", (HALF, BRAIN))
    return Case(f"8bit_{name}", build, forward_only=True, permission="allow_8bit", **fields)


def cases(op: str) -> Iterator[Case]:
    patterns = _PATTERNS[op]
    for kind in DATA:
        yield _case(kind, next(iter(patterns.values())), 128, kind, quick=True)
    for name, pattern in patterns.items():
        yield _case(name, pattern, 128, quick=True, replay=True)
        yield _case(f"{name}_mixed", pattern, 128, *_MIXED, dtypes=(HALF,), replay=True)
        yield _case(f"{name}_mixed_d64", pattern, 64, *_MIXED, dtypes=(HALF,))
    yield _case("long", _LARGE[op], 128, dtypes=(BRAIN,), large=True)
    yield _case("long_mixed", _LARGE[op], 128, *_MIXED, dtypes=(HALF,), large=True)
