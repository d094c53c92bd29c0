"""The 8-bit forward under load, and on data that strains its scales."""

import math
import re
from functools import partial

import pytest
import torch
from hopper import DTYPES, ON_HOPPER, SCHEDULES, need_memory, ragged_tiles

import attn_dispatch as ad
from attn_dispatch.ops import block_sparse, sliding_tile
from attn_dispatch.testing import Case, Cell, Maker, forced_kernel, run_cell
from attn_dispatch.testing.cases import cases_of
from attn_dispatch.testing.cases._common import far_apart
from attn_dispatch.testing.cases.sliding_tile import video

pytestmark = ON_HOPPER


def assert_conforms(op, build, dtype):
    cell = Cell(op, "load", "sm90", "cuda", dtype, "forward", "allow_8bit")
    outcome = run_cell(cell, Case("load", build))
    assert outcome.status == "passed", outcome.reason


def in_8_bits(op, call):
    with forced_kernel("sm90", "8-bit"):
        return ad.call(op, **call, allow_8bit=True, return_lse=True)


def blocks(queries, keys, dtype=torch.bfloat16, heads=1):
    call = Maker(dtype, "cuda").qkv(1, heads, 64 * queries, 128, kv_length=64 * keys)
    return call | {"block_mask": torch.ones(heads, queries, keys, dtype=torch.bool, device="cuda")}


@pytest.mark.parametrize("spec", [block_sparse.SPEC, sliding_tile.SPEC], ids=lambda spec: spec.name)
def test_the_suites_narrow_cases_at_head_size_128(spec):
    def widened(case):
        def build(make):
            call = case.build(make)
            wide = {name: torch.cat([call[name], call[name].flip(3)], 3) for name in "qkv"}
            return call | wide if call["q"].shape[3] == 64 else call

        return Case(case.name, build)

    outcomes = [
        run_cell(
            Cell(spec.name, case.name, "sm90", "cuda", "float16", "forward", "allow_8bit"),
            widened(case),
        )
        for case in cases_of(spec)
        if torch.float16 in case.dtypes and not case.large and not case.permission
    ]
    assert [outcome for outcome in outcomes if outcome.status == "failed"] == []
    assert sum(outcome.status == "passed" for outcome in outcomes) >= 20


@SCHEDULES
@DTYPES
def test_more_items_than_multiprocessors(op, load, dtype):
    assert_conforms(op, lambda make: load(make, 128), dtype)


@SCHEDULES
def test_200_forwards_are_bit_equal(op, load):
    call = load(Maker(torch.bfloat16, "cuda"), 128)
    first = in_8_bits(op, call)
    for _ in range(200):
        assert all(map(torch.equal, in_8_bits(op, call), first))


@pytest.mark.parametrize("steps", [15, 16, 17, 32, 33])
def test_rows_that_end_near_a_move_of_the_sums_alone(steps):
    call = blocks(2, 2 * steps)
    call["block_mask"][0, 1, :2] = False
    # Scores rise from key to key, so the stored sums are corrected at each step.
    call["q"][..., 0] = 2
    call["k"][..., 0] = torch.linspace(-12, 12, 128 * steps)
    call["v"][..., 0] = torch.linspace(0, 8, 128 * steps)
    exact = ad.call("block_sparse", **call, backend="sm90")
    out, _ = in_8_bits("block_sparse", call)
    assert (out - exact)[..., 0].abs().max() < 0.1
    assert (out - exact)[..., 1:].norm() < 0.06 * exact[..., 1:].norm()


@pytest.mark.parametrize("size", [1e2, 1e4, 1e7, 1e12])
@pytest.mark.parametrize("valid", [64, 41])
def test_huge_scores_pick_their_key(size, valid):
    call = blocks(2, 6) | {"kv_block_sizes": torch.full((6,), valid, device="cuda")}
    chosen = torch.arange(128, device="cuda") // 22 * 64 + torch.arange(128, device="cuda") % 22
    call["q"], call["k"] = call["k"][:, :, chosen] * size, call["k"] * size
    out, lse = in_8_bits("block_sparse", call)
    torch.testing.assert_close(out, call["v"][:, :, chosen], rtol=0.08, atol=0.03)
    scores = (call["q"].double() * call["k"][:, :, chosen]).sum(-1) / math.sqrt(128)
    torch.testing.assert_close(lse.double(), scores, rtol=0.01, atol=0)


@DTYPES
@pytest.mark.parametrize("name", ["k", "v"])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_bad_number_reaches_those_who_see_it_and_no_other(dtype, name, value):
    call = blocks(2, 4, getattr(torch, dtype))
    call["block_mask"][0, 0, 2] = False
    exact = ad.call("block_sparse", **call, backend="sm90")[0, 0, :64]
    call[name][0, 0, 150, 7] = value
    out = in_8_bits("block_sparse", call)[0][0, 0]
    assert (out[:64] - exact).norm() < 0.05 * exact.norm()
    assert out[64:, 7].isnan().all()


def test_an_outlier_does_not_keep_the_mean_in_the_values():
    call = blocks(1, 1875, torch.float16)
    call["v"] = 1.03 + 0.01 * call["v"]
    call["v"][0, 0, 0] = 300
    call["block_mask"][..., 0] = False
    out, _ = in_8_bits("block_sparse", call)
    assert (out.float() - 1.03).abs().max() < 0.003


@pytest.mark.parametrize("sizes", [[20], [64] * 7, [3] * 63])
def test_few_valid_keys_among_many_give_their_whole_mean(sizes):
    def padded_to(count):
        call = blocks(2, 64)
        call["k"] += 24
        call |= {name: call[name][:, :, : 64 * count] for name in "kv"}
        valid = torch.tensor(sizes + [0] * 64, device="cuda")[:count]
        return call | {"block_mask": call["block_mask"][..., :count], "kv_block_sizes": valid}

    # Under 64 blocks nothing is sampled.
    many, few = (in_8_bits("block_sparse", padded_to(count)) for count in (64, 63))
    assert all(map(torch.equal, many, few))


@pytest.mark.parametrize("stored", [(1, 1, 300), (2, 1, 300), (1, 4, 300), (2, 4, 1)])
@pytest.mark.parametrize("text_len", [[30], [7, 60]])
def test_expanded_keys_and_values(stored, text_len):
    def build(make):
        call = video(make, (3, 8, 10), (2, 4, 4), (1, 1, 3), "raster", batch=2, heads=4, text=60)
        call |= {name: make.randn(*stored, 128).expand(2, 4, 300, 128) for name in "kv"}
        lengths = torch.tensor(text_len, device="cuda")
        return call | {"q": make.randn(2, 4, 300, 128), "text_len": lengths}

    assert_conforms("sliding_tile", build, "float16")


def test_offsets_past_2_to_the_31():
    assert_conforms(
        "sliding_tile", lambda make: far_apart(ragged_tiles(make, 128, 2, 6)), "float16"
    )


def test_copies_past_2_to_the_32_bytes():
    need_memory(20)
    call = blocks(1, 512)
    sizes = torch.randint(1, 65, (1, 512), device="cuda")

    def last_entry(batch):
        # Sizes of their own make each entry's keys a copy of their own.
        values = {name: call[name].expand(batch, -1, -1, -1) for name in "qkv"}
        values["kv_block_sizes"] = sizes.repeat(batch, 1)
        return in_8_bits("block_sparse", call | values)[0][-1]

    assert torch.equal(last_entry(2**32 // call["k"].numel() + 9), last_entry(1))


def test_each_replay_takes_8_bits_only_if_its_mask_is_dense_enough():
    call = blocks(256, 256, heads=16)
    mask, chance = call["block_mask"], torch.rand(16, 256, 256, device="cuda")
    assert "8-bit" in ad.explain("block_sparse", **call, allow_8bit=True).forward.label
    ad.call("block_sparse", **call, allow_8bit=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ad.call("block_sparse", **call, allow_8bit=True)
    for density, quantized in (0.01, False), (0.5, True), (0, False), (1, True):
        mask.copy_(chance < density)
        graph.replay()
        exact = ad.call("block_sparse", **call, backend="sm90")
        assert torch.equal(out, exact) != quantized
        assert (out - exact).norm() <= 0.045 * exact.norm()


def test_the_density_of_an_odd_number_of_rows():
    """One row to a head: counting its absent partner would halve the density."""
    call = blocks(1, 512, heads=2)
    call["q"] = call["q"].repeat(1, 1024, 1, 1)
    call["block_mask"] = call["block_mask"].repeat(1024, 1, 1)
    choice = ad.explain("block_sparse", **call, allow_8bit=True)
    needed = int(re.search(r"under (\d+) keys", str(choice))[1]) / 64
    exact = partial(ad.call, "block_sparse", **call, backend="sm90")
    for share, quantized in (1.3, True), (0.7, False):
        call["block_mask"][..., round(share * needed) :] = False
        assert torch.equal(exact(allow_8bit=True), exact()) != quantized
