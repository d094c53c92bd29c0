"""What the backend declines, and why."""

import dataclasses

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch._contract.device import KNOWN_DEVICES
from attn_dispatch.testing import pretend_device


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


def block_sparse(keys=64, d=64, block_size=64):
    mask = shaped(1, 1, -(-keys // block_size), dtype=torch.bool)
    return qkv("block_sparse", keys=keys, d=d, block_mask=mask, block_size=block_size)


def reasons(call, direction):
    op, named = call
    verdicts = ad.explain(op, **named, device="910b").verdicts
    [verdict] = [v for v in verdicts if (v.backend, v.direction) == ("ascend", direction)]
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
        (qkv("split_k", heads=65), "at most 64 query heads for each key head, not 65"),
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


def test_the_tiled_backward_takes_narrower_heads_than_the_forward(npu):
    assert reasons(block_sparse(d=512), "backward") == ""
    assert "head sizes 1 to 512, not 513" in reasons(block_sparse(d=513), "backward")


@pytest.mark.parametrize("call", [floyd(), block_sparse()])
def test_only_forwards_are_deterministic(npu, call):
    torch.use_deterministic_algorithms(True)
    try:
        assert reasons(call, "forward") == ""
        assert "is not deterministic" in reasons(call, "backward")
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("family", ["910", "310P", "A2", "310B", "A3", "A5"])
def test_only_a2_and_a3_are_served(npu, family):
    q = torch.zeros(1, 1, 1, 16, dtype=torch.float16)
    with pretend_device(dataclasses.replace(KNOWN_DEVICES["910b"], architecture=family)):
        backend = ad.explain("split_k", q, q, q).backend
    assert backend == ("ascend" if family in ("A2", "A3") else "reference")
