"""The backward splits the query heads of a key head into parts, and adds up their gradients."""

import pytest
import torch
from hopper import DTYPES, ON_HOPPER, assert_conforms

import attn_dispatch as ad
from attn_dispatch.testing import Maker
from attn_dispatch.testing.cases.block_sparse import with_valid_sizes
from attn_dispatch.testing.cases.sliding_tile import video
from attn_dispatch_sm90 import abi, calls


def parts_of(library, op, call):
    """Read off the workspace, which holds a gradient of `k` and of `v` for each of several."""
    described = calls.describe(ad.explain(op, **call, device="h100").problem, abi.BACKWARD)
    grouped = library.attn_sm90_workspace_bytes(described)
    described.kv_heads = described.heads
    return round((grouped - library.attn_sm90_workspace_bytes(described)) / call["k"].nbytes / 2)


def meta_qkv(batch, heads, kv_heads, queries, keys, head_size=128):
    sizes = {"q": (heads, queries), "k": (kv_heads, keys), "v": (kv_heads, keys)}
    like = {"dtype": torch.bfloat16, "device": "meta"}
    return {name: torch.empty(batch, *size, head_size, **like) for name, size in sizes.items()}


@pytest.mark.parametrize(
    ("sizes", "block_size", "parts"),
    [
        pytest.param((8, 32, 8, 32768, 32768), 64, 4, id="a group outgrows L2"),
        pytest.param((8, 28, 4, 32768, 32768), 64, 7, id="a prime group"),
        pytest.param((8, 32, 8, 32768, 32768), 256, 0, id="coarse blocks"),
        pytest.param((8, 32, 8, 2048, 2048), 64, 0, id="many short items"),
        pytest.param((1, 32, 1, 4096, 4096), 128, 16, id="fewer items than multiprocessors"),
        pytest.param((1, 32, 4, 32768, 131072), 64, 4, id="memory allows half"),
        pytest.param((1, 32, 4, 32768, 2**20), 64, 0, id="memory allows none"),
    ],
)
def test_parts_under_a_mask(built_library, sizes, block_size, parts):
    blocks = (tokens // block_size for tokens in sizes[-2:])
    mask = torch.empty(1, 1, *blocks, dtype=torch.bool, device="meta")
    call = meta_qkv(*sizes) | {"block_mask": mask, "block_size": block_size}
    assert parts_of(built_library, "block_sparse", call) == parts


@pytest.mark.parametrize(
    ("window", "text", "parts"), [((1, 1, 3), 0, 0), ((3, 3, 3), 0, 4), ((1, 1, 3), 64, 4)]
)
def test_parts_follow_the_longest_walk_over_a_video(built_library, window, text, parts):
    call = meta_qkv(1, 16, 4, 16384 + text, 16384 + text)
    call |= {"canvas": (16, 32, 32), "tile": (4, 4, 4), "window": window, "order": "raster"}
    assert parts_of(built_library, "sliding_tile", call) == parts


def blocks(make, batch, heads, kv_heads, head_size):
    call = make.qkv(batch, heads, 64 * 12 - 5, head_size, kv_heads=kv_heads, kv_length=64 * 7 - 9)
    mask = make.chance(batch, heads, 12, 7, p=0.4)
    return with_valid_sizes(call | {"block_mask": mask}, make.ints([64, 0, 17, 64, 40, 64, 64]))


def tiles(make, batch, heads, kv_heads, head_size, canvas=(4, 8, 16), **text):
    windows = ([(1, 1, 1), (1, 3, 3), (1, 1, 3)] * heads)[:heads]
    sizes = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "head_size": head_size}
    return video(make, canvas, (4, 4, 4), windows, "raster", **sizes, **text)


def ragged(make, *sizes):
    return tiles(make, *sizes, canvas=(3, 9, 14), text=70, text_len=66, text_first=True)


SCHEDULES = pytest.mark.parametrize(
    ("op", "load"), [("block_sparse", blocks), ("sliding_tile", tiles), ("sliding_tile", ragged)]
)


class TestOnHopper:
    pytestmark = ON_HOPPER

    @SCHEDULES
    @DTYPES
    @pytest.mark.parametrize(
        ("sizes", "split"),
        [
            ((1, 7, 1, 128), {7}),
            ((10, 24, 2, 64), {2, 3, 4, 6}),
            ((10, 24, 2, 128), {2, 3, 4, 6}),
            ((9, 32, 16, 64), {0}),
        ],
        ids=["single heads", "narrow parts", "wide parts", "whole groups"],
    )
    def test_gradients(self, built_library, op, load, dtype, sizes, split):
        call = load(Maker(torch.bfloat16, "cuda"), *sizes)
        assert parts_of(built_library, op, call) in split
        assert_conforms(op, lambda make: load(make, *sizes), dtype)

    @SCHEDULES
    @pytest.mark.parametrize("head_size", [64, 128])
    def test_tiny_kernels_alone_add_parts_into_any_layout(self, built_library, op, load, head_size):
        call = load(Maker(torch.float16, "cuda"), 2, 12, 2, head_size)
        assert parts_of(built_library, op, call) > 1

        def gradients(arrange):
            values = {name: arrange(call[name]).requires_grad_() for name in "kv"}
            out = ad.call(op, **call | values, backend="sm90")
            return torch.autograd.grad(out, list(values.values()), out.detach())

        heads_inside = gradients(lambda t: t.transpose(1, 2).contiguous().transpose(1, 2))
        torch.testing.assert_close(heads_inside, gradients(torch.clone), rtol=0, atol=0.02)
