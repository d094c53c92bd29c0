"""Which backend a Hopper card gets by default, and what `explain` gives as the cause."""

import math

import pytest
import torch

import attn_dispatch as ad

BOTH, BACKWARD, FORWARD, NEITHER = (True, True), (False, True), (True, False), (False, False)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def explain(op, kv_heads, group, tokens, head_size, **options):
    q, k = (meta(1, heads, tokens, head_size) for heads in (kv_heads * group, kv_heads))
    return ad.explain(op, q, k, k, device="h100", **options)


def directions_on_sm90(choice):
    for verdict in choice.verdicts:
        if verdict.backend == "sm90" and not verdict.reasons:
            chosen = verdict is choice.forward or verdict is choice.backward
            assert chosen != verdict.caveat.startswith("slower here: ")
    assert {choice.backend, choice.backward_backend} <= {"sm90", "triton"}
    return choice.backend == "sm90", choice.backward_backend == "sm90"


@pytest.mark.parametrize(
    ("canvas", "tile", "window", "text", "group", "narrow", "wide"),
    [
        ((16, 32, 32), (4, 4, 4), (1, 1, 3), 0, 1, BACKWARD, BOTH),
        ((16, 32, 32), (4, 4, 4), (1, 1, 3), 77, 1, BOTH, BOTH),
        ((16, 32, 32), (1, 8, 8), (1, 3, 3), 0, 1, BOTH, BOTH),
        ((16, 30, 32), (1, 8, 8), (1, 3, 3), 0, 1, NEITHER, BACKWARD),
        ((16, 30, 32), (1, 8, 8), (1, 3, 3), 0, 4, BOTH, BOTH),
        ((16, 30, 32), (1, 8, 8), (1, 1, 3), 0, 8, BACKWARD, BOTH),
        ((16, 30, 32), (2, 8, 8), (1, 1, 3), 0, 1, NEITHER, BOTH),
        ((16, 30, 32), (2, 8, 8), (1, 3, 3), 0, 1, BOTH, BOTH),
        ((13, 27, 31), (4, 4, 4), (5, 3, 1), 0, 1, BOTH, BOTH),
        ((15, 30, 52), (3, 5, 7), (1, 1, 3), 0, 1, BOTH, BOTH),
        ((1, 30, 30), (1, 7, 7), (1, 3, 3), 0, 1, BOTH, BOTH),
        ((1, 30, 30), (4, 4, 4), (1, 5, 5), 0, 1, BOTH, BOTH),
        ((2, 30, 30), (3, 8, 4), (1, 3, 3), 0, 1, NEITHER, BACKWARD),
        ((1, 10, 10), (2**31 - 1,) * 3, (1, 1, 1), 0, 1, BACKWARD, BOTH),
    ],
)
def test_small_windows_go_to_triton(canvas, tile, window, text, group, narrow, wide):
    options = {"canvas": canvas, "tile": tile, "window": window, "order": "raster"}
    for head_size, wanted in (64, narrow), (128, wide):
        choice = explain("sliding_tile", 2, group, math.prod(canvas) + text, head_size, **options)
        assert directions_on_sm90(choice) == wanted


@pytest.mark.parametrize(
    ("kv_heads", "group", "blocks", "block_size", "head_size", "wanted"),
    [
        (8, 4, 512, 64, 64, FORWARD),
        (8, 4, 512, 64, 128, BOTH),
        (8, 4, 512, 128, 64, BOTH),
        (8, 1, 512, 64, 64, BOTH),
        (8, 1, 2048, 64, 64, FORWARD),
        (1, 32, 128, 64, 64, BOTH),
    ],
)
def test_a_narrow_backward_under_a_fine_mask_goes_to_triton(
    kv_heads, group, blocks, block_size, head_size, wanted
):
    options = {"block_mask": meta(1, blocks, blocks, dtype=torch.bool), "block_size": block_size}
    choice = explain("block_sparse", kv_heads, group, blocks * block_size, head_size, **options)
    assert directions_on_sm90(choice) == wanted


def test_a_huge_scale_outweighs_speed_and_is_named():
    options = {"canvas": (4, 6, 8), "tile": (4, 4, 4), "window": (1, 1, 1), "order": "raster"}
    choice = explain("sliding_tile", 1, 1, 192, 64, scale=1e9, **options)
    assert (choice.backend, choice.backward_backend) == ("reference", "reference")
    for kernel in "forward sm90", "backward sm90", "forward triton", "backward triton":
        assert f"{kernel}: eligible, but a `scale` above 65536" in str(choice)
