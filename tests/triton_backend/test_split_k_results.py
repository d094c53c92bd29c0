"""The Triton `split_k` forward against the formula: on a GPU, or under the interpreter."""

import math

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch._select import registry
from attn_dispatch.ops import split_k
from attn_dispatch_triton.split_k import schedule

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def balanced(monkeypatch):
    """Problems small enough for a test would otherwise get equal splits."""
    monkeypatch.setattr(schedule, "_automatic_splits", lambda *_: None)
    registry.changed()
    yield
    registry.changed()


def draw(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).to(DEVICE, dtype)


def qkv(batch, heads, kv_heads, queries, keys, size=16, dtype=torch.float32):
    k, v = (draw(batch, kv_heads, keys, size, dtype=dtype, seed=seed) for seed in (1, 2))
    return draw(batch, heads, queries, size, dtype=dtype), k, v


def ints(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def assert_formula(got, q, k, v, **options):
    expected = split_k.dense(split_k.normalize(q.double(), k.double(), v.double(), **options))
    tolerance = 2e-5 if q.dtype == torch.float32 else 2e-3
    for part, exact in zip(got, expected, strict=True):
        torch.testing.assert_close(part.double(), exact, atol=tolerance, rtol=tolerance)


def check(q, k, v, **options):
    assert_formula(
        ad.split_k(q, k, v, return_lse=True, backend="triton", **options), q, k, v, **options
    )


@pytest.mark.parametrize(
    ("heads", "kv_heads", "queries", "size", "dtype"),
    [
        (4, 4, 1, 16, torch.float32),
        (10, 2, 3, 48, torch.float16),
        (7, 1, 16, 20, torch.float16),
        (5, 1, 17, 7, torch.float32),
        (2, 1, 2, 256, torch.float32),
    ],
)
def test_groups_queries_and_head_sizes(heads, kv_heads, queries, size, dtype):
    check(*qkv(1, heads, kv_heads, queries, 150, size, dtype))


@pytest.mark.parametrize(
    ("num_splits", "causal"), [(None, True), (None, False), (1, True), (3, False), (10**9, True)]
)
def test_ragged_rows_ignore_nan_padding(balanced, num_splits, causal):
    q, k, v = qkv(6, 4, 2, 3, 700, 64)
    lens, starts = ints(700, 0, 1, 65, 2, 333), ints(0, 0, 0, 65, 1, 70, dtype=torch.int64)
    keys = torch.arange(700, device=DEVICE)
    padding = ((keys < starts[:, None]) | (keys >= lens[:, None]))[:, None, :, None]
    k, v = k.masked_fill(padding, math.nan), v.masked_fill(padding, math.nan)
    check(q, k, v, kv_lens=lens, kv_starts=starts, causal=causal, num_splits=num_splits)


def test_one_long_row_is_merged_from_many_programs(balanced):
    check(*qkv(3, 2, 1, 1, 1500, 128), kv_lens=ints(3, 1500, 0))


def test_more_batch_rows_than_one_scan_reads(balanced):
    lens = torch.zeros(270, dtype=torch.int32, device=DEVICE)
    lens[[3, 255, 256, 269]] = ints(140, 9, 260, 300)
    check(*qkv(270, 1, 1, 1, 300, 64), kv_lens=lens)


@pytest.mark.parametrize("page_size", [1, 16, 48, 300])
def test_pages_with_unused_entries_out_of_range(balanced, page_size):
    per_row = -(-400 // page_size)
    q, (_, k, v) = draw(3, 4, 2, 64), qkv(3 * per_row, 2, 2, 1, page_size, 64)
    lens = ints(400, 17, 129)
    table = torch.randperm(3 * per_row, device=DEVICE).view(per_row, 3).T
    table[torch.arange(per_row, device=DEVICE) * page_size >= lens[:, None]] = 1 << 40
    check(q, k, v, page_table=table, kv_lens=lens, kv_starts=ints(5, 0, 100))


@pytest.mark.parametrize("scale", [0.0, -0.7])
def test_any_scale(scale):
    check(*qkv(2, 2, 1, 2, 300), kv_lens=ints(300, 140), scale=scale)


def test_views_and_a_cache_expanded_over_heads():
    q = draw(2, 3, 6, 33)[..., 1:].transpose(1, 2)
    k, v = draw(2, 200, 2, 1, 32).permute(2, 0, 3, 1, 4).expand(-1, -1, 6, -1, -1)
    check(q, k, v, kv_lens=ints(200, -1, 77, -1)[::2])


def test_lengths_and_pages_out_of_range_are_clamped(monkeypatch):
    # On the CPU the core refuses these values. On a GPU it cannot see them, as here.
    monkeypatch.setattr("attn_dispatch._runtime.indices.check_values", lambda *_: None)
    q, (_, k, v) = draw(4, 2, 2, 16), qkv(5, 1, 1, 1, 100)
    check(
        q,
        k,
        v,
        kv_lens=ints(1 << 35, -4, 150, 201, dtype=torch.int64),
        kv_starts=ints(-9, 0, 1 << 30, 20),
        page_table=ints([0, -3], [1, 2], [3, 4], [1 << 30, 5]),
    )


def test_with_one_split_a_row_does_not_depend_on_the_others():
    q, k, v = qkv(3, 2, 1, 1, 300)
    lens = ints(300, 211, 5)
    whole = ad.split_k(q, k, v, kv_lens=lens, num_splits=1, backend="triton")
    alone = ad.split_k(q[1:2], k[1:2], v[1:2], kv_lens=lens[1:2], num_splits=1, backend="triton")
    assert torch.equal(whole[1:2], alone)


@pytest.mark.gpu
def test_offsets_past_32_bits():
    q, compact, _ = qkv(1, 4, 1, 2, 1088, 64, torch.float16)
    spread = compact.new_empty(1088 << 21).as_strided(compact.shape, (0, 0, 1 << 21, 1))
    check(q, spread.copy_(compact), spread)
    pages = spread[0, 0].view(68, 1, 16, 64)
    check(q, pages, pages, page_table=torch.randperm(68, device=DEVICE)[None])


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 96])
def test_a_graph_follows_lengths_changed_in_place(batch):
    q, k, v = qkv(batch, 8, 2, 1, 4096, 128, torch.float16)
    lens = torch.full((batch,), 3, dtype=torch.int32, device=DEVICE)
    ad.split_k(q, k, v, kv_lens=lens, return_lse=True, backend="triton")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = ad.split_k(q, k, v, kv_lens=lens, return_lse=True, backend="triton")
    for most in (4096, 0, 900):
        lens.random_(most // 8, most + 1)
        graph.replay()
        assert_formula(got, q, k, v, kv_lens=lens)
