"""The `split_k` kernels fit each card, and their schedule keeps its promises."""

import aot
import pytest
import torch

from attn_dispatch.ops.split_k import normalize
from attn_dispatch_triton.split_k.schedule import MOST_WAVES, choose_schedule
from attn_dispatch_triton.split_k.tiling import choose_tiling


def qkv(batch=4, group=4, queries=1, keys=8192, size=128, dtype=torch.bfloat16, slabs=None):
    q = torch.empty(batch, 2 * group, queries, size, dtype=dtype, device="meta")
    k = torch.empty(slabs or batch, 2, keys, size, dtype=dtype, device="meta")
    return q, k, k


def lengths(batch=4):
    return {"kv_lens": torch.ones(batch, dtype=torch.int32)}


def paged(**sizes):
    table = torch.zeros(4, 8192, dtype=torch.int64)
    return qkv(keys=16, slabs=3, **sizes), {"page_table": table, **lengths()}


CALLS = {
    "decode": (qkv(), {}),
    "most rows, paged": paged(queries=40),
    "widest fp32, paged": paged(queries=16, size=256, dtype=torch.float32),
}


@pytest.mark.parametrize("architecture", aot.DEVICES)
@pytest.mark.parametrize("name", CALLS)
def test_kernels_fit_the_card(name, architecture):
    tensors, options = CALLS[name]
    attend, merge = aot.compile_call(architecture, "split_k", *tensors, **options)
    aot.assert_fit(architecture, (attend, merge))
    if architecture.startswith("sm_"):
        assert "cp.async.cg.shared.global" in attend.assembly  # 16 bytes at a time
        overlaps = architecture in ("sm_90", "sm_100", "sm_120")
        assert ("griddepcontrol.wait" in merge.assembly) == overlaps


def test_sizes_strides_and_scalars_share_one_compilation():
    q, k, v = qkv(batch=71, group=5, queries=3, keys=4099)
    interleaved = [t.transpose(1, 2).contiguous().transpose(1, 2) for t in (q, k, v)]
    first = aot.compile_call("sm_90", "split_k", *qkv(batch=64), **lengths(64))
    second = aot.compile_call(
        "sm_90", "split_k", *interleaved, **lengths(71), causal=False, scale=1.0
    )
    assert first[0].hash == second[0].hash


def schedule(tensors, **options):
    args = normalize(*tensors, **options)
    tiling = choose_tiling(args, aot.DEVICES["sm_90"])
    return tiling, choose_schedule(args, tiling)


def test_any_number_of_splits_has_a_bounded_workspace():
    tiling, chosen = schedule(qkv(keys=1 << 24), num_splits=10**9)
    resident = tiling.multiprocessors * tiling.occupancy
    assert resident < chosen.programs <= MOST_WAVES * resident


def test_given_splits_are_kept_and_ragged_rows_are_otherwise_balanced():
    assert schedule(qkv(), num_splits=1, **lengths())[1].splits == 1
    assert schedule(qkv(), num_splits=8, **lengths())[1].splits == 8
    assert schedule(qkv(batch=64), **lengths(64))[1].splits is None
