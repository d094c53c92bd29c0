"""The `split_k` kernels fit each card, and their schedule keeps its promises."""

import aot
import pytest
import torch
from descriptors import mixed_swizzles

from attn_dispatch.ops.split_k import normalize
from attn_dispatch_triton.split_k.schedule import MOST_WAVES, choose_schedule
from attn_dispatch_triton.split_k.tiling import choose_tiling

FP8 = torch.float8_e4m3fn


def qkv(
    batch=4, group=4, queries=1, keys=8192, size=128, dtype=torch.bfloat16, slabs=None,
    value_size=None, stored=None,
):  # fmt: skip
    q = torch.empty(batch, 2 * group, queries, size, dtype=dtype, device="meta")
    k, v = (
        torch.empty(slabs or batch, 2, keys, n, dtype=stored or dtype, device="meta")
        for n in (size, value_size or size)
    )
    return q, k, v


def lengths(batch=4):
    return {"kv_lens": torch.ones(batch, dtype=torch.int32)}


def scored(keys):
    bias = torch.empty(keys, dtype=torch.float64, device="meta")
    return {"window": 5000, "softcap": 30.0, "bias": bias, "sinks": torch.zeros(8)}


def paged(options=None, **sizes):
    table = torch.zeros(4, 8192, dtype=torch.int64)
    return qkv(keys=16, slabs=3, **sizes), {"page_table": table, **lengths(), **(options or {})}


CALLS = {
    "decode": (qkv(), {}),
    "most rows, paged": paged(queries=40),
    "widest fp32, paged": paged(queries=16, size=256, dtype=torch.float32),
    "absorbed MLA, every option": paged(scored(16 << 13), queries=16, size=576, value_size=512),
    "fp8": paged(stored=FP8),
}
# These come near the limits of the cards whose products of many rows are of another kind.
PREFILLS = {
    "widest": paged(queries=40, size=256),
    "192 with 128": paged(queries=40, size=192, value_size=128),
    "576 with 16": paged(queries=40, size=576, value_size=16),
    "fp8, every option": paged(scored(16 << 13), queries=40, dtype=torch.float16, stored=FP8),
}


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        (name, architecture)
        for name in CALLS
        for architecture in aot.DEVICES
        if name != "fp8" or architecture not in ("sm_80", "sm_86")
    ],
)
def test_kernels_fit_the_card(name, architecture):
    tensors, options = CALLS[name]
    attend, merge = aot.compile_call(architecture, "split_k", *tensors, **options)
    aot.assert_fit(architecture, (attend, merge))
    if architecture.startswith("sm_"):
        assert "cp.async.cg.shared.global" in attend.assembly  # 16 bytes at a time
        overlaps = architecture in ("sm_90", "sm_100", "sm_120")
        assert ("griddepcontrol.wait" in merge.assembly) == overlaps


@pytest.mark.parametrize("architecture", ["sm_90", "sm_100"])
@pytest.mark.parametrize("name", PREFILLS)
def test_prefills_fit_the_card(name, architecture):
    tensors, options = PREFILLS[name]
    aot.assert_fit(architecture, aot.compile_call(architecture, "split_k", *tensors, **options))


@pytest.mark.parametrize(("size", "value_size"), [(64, 32), (160, 128)])
def test_fp8_tiles_of_many_rows_have_one_swizzle(size, value_size):
    tensors = qkv(queries=16, size=size, value_size=value_size, dtype=torch.float16, stored=FP8)
    [attend] = aot.compile_call("sm_90", "split_k", *tensors, num_splits=1)
    assert "wgmma" in attend.assembly
    assert mixed_swizzles(attend.assembly) == []


def test_fp8_values_are_not_read_from_shared_memory_byte_by_byte():
    tensors, options = CALLS["fp8"]
    attend, _ = aot.compile_call("sm_90", "split_k", *tensors, **options)
    assert ".trans.shared" in attend.assembly
    assert "ld.shared.b8" not in attend.assembly


def test_sizes_strides_and_scalars_share_one_compilation():
    q, k, v = qkv(batch=71, group=5, queries=3, keys=4099)
    interleaved = [t.transpose(1, 2).contiguous().transpose(1, 2) for t in (q, k, v)]
    first = aot.compile_call("sm_90", "split_k", *qkv(batch=64), **lengths(64))
    second = aot.compile_call(
        "sm_90", "split_k", *interleaved, **lengths(71), causal=False, scale=1.0
    )
    assert first[0].hash == second[0].hash


def test_the_values_of_the_options_share_one_compilation():
    tensors, scales = qkv(dtype=torch.float16, stored=FP8), torch.ones(4)
    first = {"window": 1, "softcap": 1.0, "k_scale": scales[0], "v_scale": None}
    second = {"window": 4096, "softcap": 50.0, "k_scale": scales[1:3], "v_scale": 0.3}
    hashes = {
        aot.compile_call("sm_90", "split_k", *tensors, **options)[0].hash
        for options in (first, second)
    }
    assert len(hashes) == 1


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


def test_a_window_is_scheduled_like_a_cache_of_its_size():
    windowed = schedule(qkv(batch=1, keys=1 << 20), window=1024)
    assert windowed == schedule(qkv(batch=1, keys=1024))


def test_a_ragged_prefill_needs_no_workspace():
    assert schedule(qkv(queries=8192), **lengths())[1].splits == 1
