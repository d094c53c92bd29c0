"""The pipelines under load: many items to a block, long and uneven lists, repeated runs.

The `tiny` tests suit compute-sanitizer.
"""

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.testing import Case, Cell, Maker, run_cell
from attn_dispatch.testing.cases.block_sparse import with_valid_sizes
from attn_dispatch.testing.cases.sliding_tile import video

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0),
        reason="needs a Hopper GPU",
    ),
]


def uneven_blocks(make, head_size, heads=24, blocks=41):
    call = make.qkv(1, heads, 64 * 13 - 5, head_size, kv_heads=heads // 2, kv_length=64 * blocks)
    density = torch.tensor([1, 1, 0, 0.9, 0.5, 0.5, 0.1, 1, 0, 0, 0.9, 0.9, 0.3])
    mask = torch.stack([make.chance(heads, blocks, p=p) for p in density], 1)
    sizes = (make.permutation(blocks) * 7 % 90).clamp(max=64)
    return with_valid_sizes(call | {"block_mask": mask}, sizes)


def odd_tiles(make, head_size, heads=16, depth=9):
    windows = [(1, 1, 3), (3, 2, 1)] * (heads // 2)
    options = {"heads": heads, "text": 70, "text_len": 66, "head_size": head_size}
    return video(make, (depth, 16, 24), (3, 8, 8), windows, "raster", **options)


OPS = pytest.mark.parametrize("op", ["block_sparse", "sliding_tile"])
LOADED = {"block_sparse": uneven_blocks, "sliding_tile": odd_tiles}


def assert_conforms(op, build, dtype):
    for direction in "forward", "backward":
        outcome = run_cell(Cell(op, "load", "sm90", "cuda", dtype, direction), Case("load", build))
        assert outcome.status == "passed", outcome.reason


@OPS
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("head_size", [64, 128])
def test_more_items_than_multiprocessors(op, dtype, head_size):
    assert_conforms(op, lambda make: LOADED[op](make, head_size), dtype)


@OPS
@pytest.mark.parametrize("head_size", [64, 128])
def test_tiny(op, head_size):
    assert_conforms(op, lambda make: LOADED[op](make, head_size, 2, 6), "bfloat16")


@OPS
def test_200_forwards_are_bit_equal(op):
    call = LOADED[op](Maker(torch.bfloat16, "cuda"), 128) | {"return_lse": True, "backend": "sm90"}
    first = ad.call(op, **call)
    for _ in range(200):
        assert all(map(torch.equal, ad.call(op, **call), first))
