import pytest
from npu_checks import assert_conforms

from attn_dispatch.testing.cases.block_sparse import with_valid_sizes
from attn_dispatch.testing.cases.sliding_chunk_2d import image
from attn_dispatch_ascend import limits, tiled


def only_empty_blocks_chosen(make):
    call = make.qkv(1, 2, 128, 64) | {"block_mask": make.ints([[[1, 0], [0, 1]]]).bool()}
    return with_valid_sizes(call, make.ints([0, 9]))


@pytest.mark.parametrize("scale", [None, 0.0, -0.3])
def test_queries_whose_chosen_blocks_hold_no_key(npu, scale):
    assert_conforms("block_sparse", lambda make: only_empty_blocks_chosen(make) | {"scale": scale})


def test_steps_are_bounded(npu, monkeypatch):
    monkeypatch.setattr(tiled, "MAX_SCORES", 4096)
    assert_conforms("sliding_chunk_2d", lambda m: image(m, (9, 14), 4, "exact", head_size=16))
    sizes = [given[name].numel() for _, given in npu for name in ("key", "atten_mask")]
    assert len(npu) > 3 and max(sizes) <= 4096


def test_steps_keep_within_the_vendors_batch(npu, monkeypatch):
    monkeypatch.setattr(limits, "FUSION_BATCH", 5)
    assert_conforms("sliding_chunk_2d", lambda m: image(m, (1, 1), 1, batch=12, head_size=8))
    assert max(len(given["query"]) for _, given in npu) == 5
