import pytest
import torch
from npu_checks import assert_conforms

import attn_dispatch as ad
from attn_dispatch.testing import Maker
from attn_dispatch.testing.cases._common import heads_inside
from attn_dispatch.testing.cases.split_k import cache, paged
from attn_dispatch_ascend import caches, limits, split_k


def by_token(call):
    return call | {name: heads_inside(call[name]) for name in "kv"}


def shared_pages(make):
    call = make.qkv(3, 4, 1, 64, kv_heads=2, kv_length=16)
    return call | {"page_table": make.ints([[0, 1], [0, 2], [1, 2]])}


def expanded(make, heads):
    call = cache(make, 20, [20, 7], heads=heads, kv_heads=1)
    return call | {name: call[name].expand(-1, heads, -1, -1) for name in "kv"}


def sliced(make):
    call = cache(make, 40, [30, 7])
    return call | {name: call[name][:, :, :30] for name in "kv"}


IN_PLACE = {
    "padded": lambda m: cache(m, 40, [40, 0, 7]),
    "by_token": lambda m: by_token(cache(m, 40, [40, 2, 7], queries=3)),
    "starts_all_zero": lambda m: cache(m, 40, [40, 7], [0, 0]),
    "expanded": lambda m: expanded(m, 64),
    "paged": lambda m: paged(m, cache(m, 48, [48, 17, 0]), 16),
    "paged_by_token": lambda m: by_token(paged(m, cache(m, 48, [48, 17, 0]), 16)),
    "paged_causal": lambda m: paged(m, cache(m, 256, [256, 2, 130], queries=3), 128),
    "paged_not_causal": lambda m: (
        paged(m, cache(m, 128, [0, 2], queries=3), 128) | {"causal": False}
    ),
}
GATHERED = {
    "left_padding": lambda m: cache(m, 40, [40, 9, 40, 12], [3, 9, 40, 10], queries=3),
    "sliced": sliced,
    "odd_head_size": lambda m: paged(m, cache(m, 32, [32, 5], head_size=20), 16),
    "expanded_past_the_group_limit": lambda m: expanded(m, 65),
    "shared_pages": shared_pages,
    "small_pages_for_many_queries": lambda m: paged(m, cache(m, 48, [48, 17], queries=2), 16),
    "large_pages": lambda m: paged(m, cache(m, 1024, [1000, 17]), 1024),
    "wide_pages_by_token": lambda m: by_token(
        paged(m, cache(m, 16, [9], heads=128, kv_heads=128, head_size=512), 16)
    ),
}
CALLS = IN_PLACE | GATHERED


@pytest.mark.parametrize("name", CALLS)
def test_the_cache_is_copied_only_where_the_vendor_cannot_read_it(npu, name):
    assert_conforms("split_k", CALLS[name], "forward")
    call = CALLS[name](Maker(torch.bfloat16, "cpu"))
    ad.call("split_k", **call)
    assert (npu[-1][1]["key"].data_ptr() == call["k"].data_ptr()) == (name in IN_PLACE)


@pytest.mark.parametrize("name", ["padded", "paged", "left_padding", "shared_pages"])
def test_a_batch_past_the_vendors_limit_goes_in_parts(npu, monkeypatch, name):
    monkeypatch.setattr(limits, "INFER_BATCH", 2)
    assert_conforms("split_k", CALLS[name], "forward")
    assert len(npu) == 2 and max(len(given["query"]) for _, given in npu) == 2


def test_gathered_copies_are_bounded(npu, monkeypatch):
    monkeypatch.setattr(caches, "MAX_GATHERED", 5000)
    assert_conforms("split_k", CALLS["left_padding"], "forward")
    assert len(npu) > 1 and max(given["key"].numel() for _, given in npu) <= 5000


def test_the_backward_is_references(npu):
    call = cache(Maker(torch.bfloat16, "cpu"), 40, [40, 7])
    call["q"].requires_grad_()
    choice = ad.explain("split_k", **call)
    assert (choice.backend, choice.backward_backend) == ("ascend", "reference")


def test_the_kept_mask_is_an_ordinary_tensor_whatever_mode_made_it(npu):
    split_k._causal_mask.cache_clear()
    with torch.inference_mode():
        ad.split_k(**cache(Maker(torch.float16, "cpu"), 40, [40], queries=3), backend="ascend")
    [(_, arguments)] = npu
    assert not arguments["atten_mask"].is_inference()
