"""What the backend declines, and why."""

import dataclasses
import math

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch._contract.device import KNOWN_DEVICES
from attn_dispatch.testing import pretend_device
from attn_dispatch_ascend import runtime

SPARSE = "ascend (sparse)"


def shaped(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def floyd(b=1, h=2, i=16, k=128, j=128, d=64, dtype=torch.bfloat16, **options):
    ij, jk = shaped(b, h, i, j, d, dtype=dtype), shaped(b, h, j, k, d, dtype=dtype)
    q = shaped(b, h, i, k, d, dtype=dtype).requires_grad_()
    return "floyd", {"q": q, "k_ij": ij, "v_ij": ij, "k_jk": jk, "v_jk": jk, **options}


def qkv(op, heads=2, kv_heads=1, queries=1, keys=64, d=64, **options):
    cache = shaped(1, kv_heads, keys, d)
    q = shaped(1, heads, queries, d).requires_grad_()
    return op, {"q": q, "k": cache, "v": cache, **options}


def block_sparse(keys=64, d=64, block_size=64, queries=1, **options):
    mask = shaped(1, -(-queries // block_size), -(-keys // block_size), dtype=torch.bool)
    options |= {"block_mask": mask, "block_size": block_size}
    return qkv("block_sparse", queries=queries, keys=keys, d=d, **options)


def sliding_tile(canvas=(21, 45, 80), tile=(6, 8, 8), d=128, **options):
    options |= {"canvas": canvas, "tile": tile, "window": (3, 3, 3), "order": "raster"}
    return qkv("sliding_tile", queries=math.prod(canvas), keys=math.prod(canvas), d=d, **options)


def chunks(window, **options):
    options |= {"grid": (64, 64), "window": window}
    return qkv("sliding_chunk_2d", queries=4096, keys=4096, d=128, **options)


def reasons(call, direction, label="ascend"):
    op, named = call
    verdicts = ad.explain(op, **named, device="910b").verdicts
    [verdict] = [v for v in verdicts if (v.label, v.direction) == (label, direction)]
    return "; ".join(verdict.reasons)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (floyd(dtype=torch.float32), "not torch.float32"),
        (floyd(bias=shaped(128)), "does not support `bias`"),
        (floyd(softcap=5.0), "does not support `softcap`"),
        (floyd(dropout_p=0.1), "does not support `dropout_p`"),
        (floyd(mask=shaped(2, 1, 1, 128, dtype=torch.bool)), "no mask that varies over H"),
        (floyd(mask=shaped(128, 128, dtype=torch.bool)), "no mask that varies over K"),
        (floyd(d=129), "head sizes 1 to 128, not 129"),
        (floyd(b=2001), "at most 2,000 rows in a batch, not 2,001"),
        (floyd(h=257), "at most 256 heads, not 257"),
        (floyd(j=999_999), "at most 1,000,000 nodes after padding, not 1,000,064"),
        (floyd(b=64, i=32, k=32, j=32), "to (32, 128, 128, 64) would take 16.0 times the work"),
        (block_sparse(d=769), "head sizes 1 to 768, not 769"),
        (block_sparse(keys=999_999, block_size=128), "at most 1,000,000 tokens, not 1,000,064"),
        (qkv("split_k", d=513), "head sizes 1 to 512, not 513"),
        (qkv("split_k", heads=264, kv_heads=8), "at most 256 heads, not 264"),
        (qkv("split_k", heads=65), "at most 64 query heads for each KV head, not 65"),
        (qkv("split_k", keys=262_145), "at most 262,144 keys for a single query"),
        (qkv("split_k", queries=2, keys=20_971_521), "at most 20,971,520 tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_declines_with_the_reason(npu, call, reason):
    assert reason in reasons(call, "forward")


@pytest.mark.parametrize(
    "call",
    [
        floyd(b=2000, h=256, d=128),
        floyd(b=64, i=52, k=52, j=52),
        floyd(i=1, k=1, j=1, d=1),
        block_sparse(keys=1_000_000, d=768),
        qkv("split_k", heads=256, kv_heads=4, keys=262_144, d=512),
        qkv("split_k", queries=2, keys=262_145),
    ],
)
def test_accepts_up_to_the_limits(npu, call):
    assert reasons(call, "forward") == ""


def chosen(call):
    op, named = call
    choice = ad.explain(op, **named, device="910b")
    return choice.forward.label, choice.backward.label


@pytest.mark.parametrize(
    "call",
    [
        block_sparse(d=128),
        block_sparse(d=64, block_size=128),
        block_sparse(keys=4096, d=128, block_size=192),
        block_sparse(keys=2_000_000, d=128, block_size=128),
        sliding_tile(),
        sliding_tile(tile=(4, 4, 4)),
        sliding_tile(tile=(5, 5, 7), d=80),
        chunks(8),
    ],
)
def test_the_sparse_kernel_comes_first(npu, call):
    assert chosen(call) == (SPARSE, SPARSE)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (block_sparse(d=129), "head sizes 1 to 128, not 129"),
        (block_sparse(block_size=32), "a `block_size` that is a multiple of 64, not 32"),
        (block_sparse(d=48), "blocks of 128 keys and a head size of 64 would take 2.7 times"),
        (sliding_tile(tile=(1, 7, 9)), "tiles or chunks of at least 64 tokens, not 63"),
        (
            sliding_tile(canvas=(1, 64, 64), tile=(4, 4, 4)),
            "tiles or chunks of at least 64 tokens, not 16",
        ),
        (chunks(7), "tiles or chunks of at least 64 tokens, not 49"),
        (chunks(16, mode="exact"), 'no mask within a block, which `mode="exact"` needs'),
        (sliding_tile(heads=256), "at most 2,147,483,647 elements in a tensor"),
        (block_sparse(10**6, queries=10**6, heads=9), "at most 2,147,483,647 elements in a tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_past_the_sparse_kernels_limits_tiles_are_gathered(npu, call, reason):
    assert reason in reasons(call, "forward", SPARSE)
    assert chosen(call) == ("ascend", "ascend")


def test_the_sparse_backward_pads_narrow_heads_further(npu):
    assert "head size of 128 would take 4.0 times" in reasons(block_sparse(), "backward", SPARSE)
    assert chosen(block_sparse()) == (SPARSE, "ascend")


def test_short_blocks_bring_the_limits_of_gathering(npu):
    sizes = shaped(15_625, dtype=torch.int32)
    call = block_sparse(keys=2_000_000, block_size=128, kv_block_sizes=sizes)
    assert "at most 1,000,000 tokens" in reasons(call, "forward", SPARSE)


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_without_a_sparse_op_tiles_are_gathered(npu, monkeypatch, direction):
    monkeypatch.setitem(runtime.SPARSE_OPS, direction, "npu_absent")
    assert "lacks npu_absent" in reasons(sliding_tile(), direction, SPARSE)
    expected = ("ascend", SPARSE) if direction == "forward" else (SPARSE, "ascend")
    assert chosen(sliding_tile()) == expected


@pytest.mark.parametrize("version", ["8.3.RC1", ""])
def test_with_an_older_or_unknown_cann_tiles_are_gathered(npu, torch_npu, version):
    torch_npu.npu.utils.get_cann_version = lambda: version
    assert f"CANN 9 or later, and torch_npu reports {version!r}" in reasons(
        sliding_tile(), "forward", SPARSE
    )
    assert chosen(sliding_tile()) == ("ascend", "ascend")


def test_the_tiled_backward_takes_narrower_heads_than_the_forward(npu):
    assert reasons(block_sparse(d=512), "backward") == ""
    assert "head sizes 1 to 512, not 513" in reasons(block_sparse(d=513), "backward")


@pytest.mark.parametrize("call", [floyd(), block_sparse()])
def test_only_forwards_are_deterministic(npu, call):
    torch.use_deterministic_algorithms(True)
    try:
        assert reasons(call, "forward") == ""
        assert chosen(call)[1] == "reference"
        assert "is not deterministic" in reasons(call, "backward")
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("family", ["910", "310P", "A2", "310B", "A3", "A5"])
def test_only_a2_and_a3_are_served(npu, family):
    q = torch.zeros(1, 1, 1, 16, dtype=torch.float16)
    with pretend_device(dataclasses.replace(KNOWN_DEVICES["910b"], architecture=family)):
        backend = ad.explain("split_k", q, q, q).backend
    assert backend == ("ascend" if family in ("A2", "A3") else "reference")
