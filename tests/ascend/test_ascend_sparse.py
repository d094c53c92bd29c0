"""The kernels on the vendor's block-sparse op, in forms that the conformance cases lack."""

from functools import partial

import pytest
import torch
from npu_checks import assert_conforms

import attn_dispatch as ad
from attn_dispatch.ops.sliding_chunk_2d import normalize
from attn_dispatch.testing import Maker
from attn_dispatch.testing.cases.block_sparse import with_valid_sizes
from attn_dispatch.testing.cases.sliding_chunk_2d import image
from attn_dispatch.testing.cases.sliding_tile import video
from attn_dispatch_ascend import geometry, tile_layout
from attn_dispatch_ascend.runtime import SPARSE_OPS


def ragged(make, window=(1, 1, 3), **options):
    """Tiles of 144, 48, 36 and 12 tokens. The lower row of them holds no whole block."""
    return video(make, (2, 12, 26), (2, 9, 8), window, "raster", head_size=128, **options)


def short_blocks(make, block_size, **options):
    """Rows that choose whole blocks, short ones, both, an empty one, and none."""
    rows = [[0, 1, 0, 1], [1, 0, 0, 0], [1, 1, 1, 1], [0, 0, 1, 0], [0, 0, 0, 0]]
    mask = make.ints([rows, rows[::-1]]).bool()
    lengths = {"length": 4 * block_size + 3, "kv_length": 3 * block_size + 5}
    call = make.qkv(2, 2, head_size=128, kv_heads=1, **lengths, **options)
    sizes = make.ints([[7, block_size, 0, 5], [block_size, block_size - 1, 0, 4]])
    return with_valid_sizes(call | {"block_mask": mask, "block_size": block_size}, sizes)


CALLS = {
    "rows_without_a_whole_block": ("sliding_tile", ragged),
    "large_logits": ("sliding_tile", lambda m: ragged(m, (2, 2, 1), std=16.0)),
    "negative_scale": ("sliding_tile", lambda m: ragged(m) | {"scale": -0.1}),
    "zero_scale": ("sliding_tile", lambda m: ragged(m) | {"scale": 0.0}),
    "windows_across_groups": (
        "sliding_tile",
        lambda m: ragged(m, [(1, 1, 1), (1, 2, 3), (1, 2, 3), (1, 1, 1)], heads=4, kv_heads=2),
    ),
    "text_that_ends_in_each_block": (
        "sliding_tile",
        lambda m: ragged(m, batch=3, text=140, text_len=m.ints([0, 128, 131]), text_first=True),
    ),
    "text_in_place": (
        "sliding_tile",
        lambda m: video(m, (2, 8, 24), (2, 8, 8), (1, 1, 1), "tile", text=9, text_len=4),
    ),
    "ragged_chunks": (
        "sliding_chunk_2d",
        lambda m: image(m, (14, 39), 12, num_global=3, head_size=64),
    ),
    "cyclic_chunks": ("sliding_chunk_2d", lambda m: image(m, (24, 32), 8, "cyclic", head_size=128)),
    "short_blocks_64": ("block_sparse", lambda m: short_blocks(m, 64) | {"scale": -0.1}),
    "short_blocks_128": ("block_sparse", lambda m: short_blocks(m, 128, std=16.0)),
}


@pytest.mark.parametrize("name", CALLS)
def test_conforms(npu, name):
    assert_conforms(*CALLS[name], dtype="float16")
    assert {op for op, _ in npu} >= set(SPARSE_OPS.values())


@pytest.mark.parametrize(
    ("grid", "window", "mode"), [((14, 27), 12, "chunk"), ((24, 32), 8, "cyclic")]
)
def test_each_call_sees_its_own_neighbor(npu, grid, window, mode):
    def shifted(make, neighbor):
        return image(make, grid, window, mode, num_global=2, head_size=128) | {"neighbor": neighbor}

    for neighbor in ((0, 0), (0, 1), (-1, 0), (1, -1)):
        assert_conforms("sliding_chunk_2d", partial(shifted, neighbor=neighbor))
    assert {op for op, _ in npu} >= {*SPARSE_OPS.values(), "npu_fusion_attention_grad"}


def test_a_neighbor_on_the_device_is_clamped(npu):
    call = image(Maker(torch.float16, "cpu"), (24, 24), 8)
    args = normalize(**call, neighbor=torch.tensor([2, -5]))
    assert geometry.windows(args)[0].offsets == {(0, 0), (1, -1)}


def train(op, call):
    for name in "qkv":
        call[name].requires_grad_()
    ad.call(op, **call).sum().backward()


def whole_tiles(make):
    return video(make, (4, 8, 24), (4, 8, 8), (1, 1, 1), "tile", head_size=128, text=5, heads=2)


def whole_blocks(make):
    return make.qkv(2, 2, 300, 128) | {"block_mask": make.chance(2, 3, 3), "block_size": 128}


@pytest.mark.parametrize(
    ("op", "build"), [("sliding_tile", whole_tiles), ("block_sparse", whole_blocks)]
)
def test_whole_blocks_take_one_call_on_the_callers_keys(npu, op, build):
    call = build(Maker(torch.bfloat16, "cpu"))
    train(op, call)
    assert [name for name, _ in npu] == list(SPARSE_OPS.values())
    for _, given in npu:
        assert given["key"].data_ptr() == call["k"].data_ptr()
        assert given["value"].data_ptr() == call["v"].data_ptr()


def test_leftover_keys_are_gathered_once_for_each_place_of_the_window(npu):
    ad.sliding_tile(**ragged(Maker(torch.bfloat16, "cpu")))
    [_, (_, leftovers)] = npu
    assert leftovers["actual_seq_lengths"] == [288, 180, 96, 60]
    assert leftovers["actual_seq_lengths_kv"] == [48, 68, 144, 108]


def test_no_call_gathers_more_keys_than_there_are(npu):
    def build(make):
        return video(make, (1, 1, 1080), (1, 1, 120), (1, 1, 5), "tile", head_size=128)

    assert_conforms("sliding_tile", build)
    gathered = [len(given["key"]) for _, given in npu if given["key"].ndim == 3]
    assert set(gathered) == {3 * 280, 2 * 280}


def test_a_layout_made_in_another_mode_serves_training(npu):
    tile_layout.layout.cache_clear()
    tile_layout.visits.cache_clear()
    call = ragged(Maker(torch.bfloat16, "cpu"))
    with torch.inference_mode(), torch.device("meta"):
        ad.sliding_tile(**call)
    assert_conforms("sliding_tile", ragged)
    assert tile_layout.visits.cache_info().misses == 1
