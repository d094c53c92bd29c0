"""Conformance cases for sliding_tile."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from attn_dispatch._contract.case import Case, Maker, pad_with_nan
from attn_dispatch.testing.cases._common import (
    BRAIN,
    HALF,
    assert_near,
    eight_bit_case,
    heads_inside,
    relaid,
    shared_cases,
)

Triple = tuple[int, ...]


def video(
    make: Maker,
    canvas: Triple,
    tile: Triple,
    window: Any,
    order: str,
    *,
    batch: int = 1,
    heads: int = 1,
    text: int = 0,
    text_len: Any = None,
    text_first: bool = False,
    head_size: int = 64,
    **qkv: Any,
) -> dict[str, Any]:
    length = math.prod(canvas) + text
    call = make.qkv(batch, heads, length, head_size, **qkv)
    call |= {"canvas": canvas, "tile": tile, "window": window, "order": order}
    if text_first:
        call["text_first"] = True
    if text_len is None:
        return call
    in_text = torch.arange(length, device=make.device) - (0 if text_first else length - text)
    valid = torch.as_tensor(text_len, device=make.device).view(-1, 1)
    padding = (valid <= in_text) & (in_text < text)
    return pad_with_nan(call, padding) | {"text_len": text_len}


def _small(make: Maker, **options: Any) -> dict[str, Any]:
    return video(make, (4, 4, 16), (4, 4, 4), [(1, 1, 3), (1, 1, 1)], "tile", heads=2, **options)


def _text(make: Maker, order: str, head_size: int = 64, **options: Any) -> dict[str, Any]:
    lengths = make.ints([70, 33] if make.second else [0, 65])
    options |= {"batch": 2, "text": 70, "text_len": lengths, "head_size": head_size}
    return video(make, (2, 8, 12), (2, 8, 4), (1, 1, 1), order, **options)


def _ragged(make: Maker, **options: Any) -> dict[str, Any]:
    """Short tiles on every axis, and a full window beside a sparse one on the same keys."""
    lengths = make.ints([4 if make.second else 11])
    options |= {"heads": 2, "kv_heads": 1, "text": 13, "text_len": lengths}
    call = video(make, (3, 5, 27), (2, 4, 8), [(1, 1, 3), (2, 2, 4)], "raster", **options)
    return relaid(call, heads_inside)


def _full_windows(make: Maker, **options: Any) -> dict[str, Any]:
    return video(make, (3, 7, 9), (2, 4, 8), (3, 3, 3), "raster", text=21, **options)


def _ragged_model(make: Maker, **options: Any) -> dict[str, Any]:
    """A model's tile on a canvas that it does not divide; one group of heads sees everything."""
    windows = [(3, 3, 3), (1, 4, 1), (3, 4, 5), (3, 4, 5), (3, 4, 5), (1, 1, 5)]
    lengths = make.ints([97 if make.second else 200])
    options |= {"heads": 6, "kv_heads": 3, "text": 226, "text_len": lengths}
    return relaid(video(make, (9, 27, 35), (4, 8, 8), windows, "raster", **options), heads_inside)


def _huge_options(make: Maker) -> dict[str, Any]:
    most = 2**31 - 1
    windows = [(most, 1, most), (1, most, 3)]
    return video(make, (3, 7, 11), (most, 2, most), windows, "raster", heads=2, text=2)


def _mean_of_window_and_text(make: Maker) -> dict[str, Any]:
    """Two valid text tokens of value 6, one of padding, then two tiles of values 0 and 3."""
    options: dict[str, Any] = {"text": 3, "text_len": 2, "text_first": True}
    call = video(make, (1, 1, 5), (1, 1, 4), (1, 1, 1), "raster", **options)
    call["q"].zero_()
    call["v"].copy_(torch.tensor([6, 6, math.nan, 0, 0, 0, 0, 3], device=make.device)[:, None])
    return call


def _own_tile_number(make: Maker) -> dict[str, Any]:
    call = video(make, (12, 16, 16), (6, 8, 8), (1, 1, 1), "raster")
    numbers = torch.arange(8, device=make.device).view(2, 1, 2, 1, 2, 1).expand(2, 6, 2, 8, 2, 8)
    call["q"].zero_()
    call["v"].copy_(numbers.reshape(-1, 1))
    return call


def _three_axes(make: Maker, order: str) -> dict[str, Any]:
    windows = [(3, 3, 3), (1, 4, 1), (5, 1, 3), (3, 6, 5)]
    options: dict[str, Any] = {"heads": 4, "kv_heads": 2, "text": 200, "text_len": 131}
    return video(make, (8, 32, 40), (2, 8, 8), windows, order, head_size=128, **options)


def cases() -> Iterator[Case]:
    yield from shared_cases(_small, 256)
    yield Case("raster", lambda m: _small(m) | {"order": "raster"}, quick=True)
    yield Case("text", lambda m: _text(m, "tile"), quick=True, replay=True)
    yield Case("text_raster", lambda m: _text(m, "raster", 128), (BRAIN,), lse_gradient=True)
    yield Case(
        "text_as_int",
        lambda m: video(m, (4, 4, 8), (4, 4, 4), (1, 1, 1), "tile", text=9, text_len=5),
        (HALF,),
        replay=True,
    )
    yield Case(
        "all_text_valid",
        lambda m: video(m, (4, 4, 8), (4, 4, 4), (1, 1, 1), "tile", text=3),
        (HALF,),
    )
    yield Case(
        "ragged_raster",
        lambda m: video(
            m, (3, 7, 11), (2, 4, 3), [(1, 2, 3), (2, 1, 1)], "raster", heads=2, text=5
        ),
        quick=True,
    )
    yield Case("text_first", lambda m: _text(m, "tile", text_first=True), quick=True, replay=True)
    yield Case(
        "text_first_raster",
        lambda m: _text(m, "raster", 128, text_first=True),
        (BRAIN,),
        lse_gradient=True,
    )
    yield Case(
        "known_text_first_means",
        _mean_of_window_and_text,
        (HALF,),
        forward_only=True,
        expect=lambda _, got: assert_near(
            got["out"], torch.tensor([15 / 7] * 3 + [2] * 4 + [5], device="cpu")[:, None]
        ),
    )
    yield Case("ragged_text_last", lambda m: _ragged(m, head_size=128), (HALF, BRAIN), replay=True)
    yield Case(
        "ragged_text_first", lambda m: _ragged(m, text_first=True), (HALF, BRAIN), replay=True
    )
    yield Case("full_windows", lambda m: _full_windows(m, head_size=128), (HALF, BRAIN))
    yield Case(
        "full_windows_padded_text",
        lambda m: _full_windows(m, text_len=7, text_first=True),
        (HALF, BRAIN),
        lse_gradient=True,
    )
    yield eight_bit_case(lambda m: _ragged(m, head_size=128))
    yield Case("huge_options", _huge_options, (HALF,))
    yield Case(
        "small_tiles", lambda m: video(m, (4, 4, 6), (1, 2, 3), (3, 1, 2), "tile"), (HALF, BRAIN)
    )
    yield Case(
        "tile_past_canvas", lambda m: video(m, (1, 5, 9), (2, 8, 4), (1, 3, 1), "raster"), (HALF,)
    )
    yield Case(
        "grouped_heads",
        lambda m: video(
            m, (4, 12, 4), (4, 4, 4), [(1, 1, 1), (1, 3, 1)] * 2, "tile", heads=4, kv_heads=2
        ),
        (HALF, BRAIN),
    )
    yield Case(
        "tile_of_192", lambda m: video(m, (3, 8, 16), (3, 8, 8), (1, 1, 1), "raster"), (HALF, BRAIN)
    )
    yield Case(
        "known_tile_numbers",
        _own_tile_number,
        (BRAIN,),
        forward_only=True,
        expect=lambda call, got: assert_near(got["out"], call["v"]),
    )
    yield Case("three_axes", lambda m: _three_axes(m, "tile"), (BRAIN,), large=True)
    yield Case("three_axes_raster", lambda m: _three_axes(m, "raster"), (BRAIN,), large=True)
    yield Case("ragged_model", lambda m: _ragged_model(m, head_size=128), (BRAIN,), large=True)
    yield Case(
        "ragged_model_text_first",
        lambda m: _ragged_model(m, text_first=True),
        (HALF,),
        large=True,
        replay=True,
    )
    yield Case(
        "tile_of_384",
        lambda m: video(m, (12, 16, 32), (6, 8, 8), (1, 2, 3), "tile", heads=2, head_size=128),
        (BRAIN,),
        large=True,
    )
    yield Case(
        "large_grid",
        lambda m: video(m, (1, 2, 2), (1, 2, 1), (1, 1, 1), "tile", batch=33000, heads=2),
        (HALF,),
        large=True,
    )
