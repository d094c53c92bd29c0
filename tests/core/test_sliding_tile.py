"""What is particular to sliding_tile: where its text lies, and how its work is counted."""

import math

import pytest
import torch
from helpers import backend, kernel, sample

import attn_dispatch as ad
from attn_dispatch.ops import sliding_tile
from attn_dispatch.plugin import SlidingTileArgs
from attn_dispatch.testing import Maker
from attn_dispatch.testing._random_cases import random_cases


def results(function, call, tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    options = {name: value for name, value in call.items() if name not in ("q", "k", "v")}
    out = function(*leaves, **options)
    return out, *torch.autograd.grad(out.square().sum(), leaves)


@pytest.mark.parametrize("compiled", [False, True])
def test_text_first_equals_moving_the_text_by_hand(compiled):
    call = sample("sliding_tile", "ragged_text_first", torch.float64)
    text = call["q"].shape[2] - math.prod(call["canvas"])
    function = ad.sliding_tile
    if compiled:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    first = results(function, call, [call[name] for name in "qkv"])
    moved = [call[name].roll(-text, 2) for name in "qkv"]
    last = results(function, call | {"text_first": False}, moved)
    torch.testing.assert_close(first, [tensor.roll(text, 2) for tensor in last])


def test_a_kernel_that_does_not_declare_text_first_declines_it():
    call = sample("sliding_tile", "text_first")
    with backend("older", kernel("sliding_tile", options={"text_len"})):
        assert ad.explain("sliding_tile", **call | {"text_first": False}).backend == "older"
        with pytest.raises(ad.NoBackendError, match="text_first"):
            ad.sliding_tile(**call, backend="older")


def test_args_built_without_text_first_have_their_text_last():
    q = torch.zeros(1, 1, 7, 2)
    args = SlidingTileArgs(q, q, q, None, (1, 1, 4), (1, 1, 2), ((1, 1, 1),), "tile", 1.0)
    assert (args.video_start, args.text_start, args.text_tokens) == (0, 4, 3)


@pytest.mark.parametrize("window", [1, 3, 5, 7, 2**31 - 1])
@pytest.mark.parametrize("side", [1, 3, 4, 22, 2**31 - 1])
def test_flops_count_the_visible_pairs(side, window):
    q = torch.zeros(2, 1, 22 + 3, 2)
    options = {"canvas": (1, 22, 1), "tile": (1, side, 1), "window": (1, window, 1)}
    args = sliding_tile.normalize(q, q, q, **options, order="raster")
    assert sliding_tile.flops(args) == 8 * sliding_tile.visible(args, torch.arange(25)).sum()


def kinds(call):
    options = {name: value for name, value in call.items() if name != "text_len"}
    args = sliding_tile.normalize(**options)
    full = [window == args.tile_counts for window in args.window]
    found = {
        args.order: True,
        f"{args.q.dtype} {args.q.shape[3]}": True,
        "ragged on every axis": all(c % t for c, t in zip(args.canvas, args.tile, strict=True)),
        "odd tile": math.prod(args.tile) % 2,
        "full beside sparse": any(full) and not all(full),
        "grouped": args.k.shape[1] < args.q.shape[1],
        f"NaN in text, text_first={args.text_first}": args.k.isnan().any(),
    }
    return {kind for kind, present in found.items() if present}


def test_random_cases_reach_every_kind_of_call():
    calls = (c.build(Maker(c.dtypes[0], "cpu")) for c in random_cases("sliding_tile", 40))
    assert set().union(*map(kinds, calls)) >= {
        "tile",
        "raster",
        *(f"torch.{dtype} {size}" for dtype in ("float16", "bfloat16") for size in (64, 128)),
        "ragged on every axis",
        "odd tile",
        "full beside sparse",
        "grouped",
        "NaN in text, text_first=True",
        "NaN in text, text_first=False",
    }
