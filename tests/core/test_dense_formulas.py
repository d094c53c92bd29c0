"""The dense references judge every backend, so they are checked against literal loops."""

import itertools
import math

import pytest
import torch
from helpers import OPS

import attn_dispatch as ad
from attn_dispatch import dropout
from attn_dispatch._runtime.arguments import kernel_args
from attn_dispatch._select import registry
from attn_dispatch.testing import Maker, dense
from attn_dispatch.testing.cases import floyd, sliding_chunk_2d, sliding_tile, split_k
from attn_dispatch.testing.cases.block_sparse import with_valid_sizes


@pytest.fixture
def make():
    return Maker(torch.float64, "cpu")


def weighted_mean(terms, like):
    """`terms` are pairs of a score and a value."""
    if not terms:
        return torch.zeros_like(like), -math.inf
    total = sum(math.exp(score) for score, _ in terms)
    return sum(math.exp(score) / total * value for score, value in terms), math.log(total)


def assert_matches_loops(op, call, bias_of, keys=None, cache=None):
    """`bias_of(b, h, i, j)` is None where query i does not see key j."""
    q, k, v = call["q"], call["k"], call["v"]
    cache = cache or (lambda tensor, b, h, j: tensor[b, h, j])
    out, lse = dense(op, **call)
    group, pairs = q.shape[1] // k.shape[1], 0
    for b, h, i in itertools.product(*map(range, q.shape[:3])):
        terms = [
            (
                float(q[b, h, i] @ cache(k, b, h // group, j)) / math.sqrt(q.shape[3]) + bias,
                cache(v, b, h // group, j),
            )
            for j in range(keys or k.shape[2])
            if (bias := bias_of(b, h, i, j)) is not None
        ]
        pairs += len(terms)
        wanted_out, wanted_lse = weighted_mean(terms, q[b, h, i])
        assert torch.allclose(out[b, h, i], wanted_out)
        assert float(lse[b, h, i]) == pytest.approx(wanted_lse)
    assert registry.op_spec(op).flops(kernel_args(op, call)) == 4 * q.shape[3] * pairs


def test_floyd(make):
    call = floyd.operands(make, 2, 1, 2, 3, 4, head_size=3)
    mask, bias = make.chance(2, 1, 2, 1, 4), make.randn(3, 4)
    mask[0, 0, 0] = False
    out, lse = dense("floyd", **call, mask=mask, bias=bias, softcap=1.5, scale=0.7)
    q, k_ij, v_ij, k_jk, v_jk = (call[name][:, 0] for name in floyd.NAMES)
    for b, i, k in itertools.product(range(2), range(2), range(3)):
        terms = [
            (
                1.5 * math.tanh(0.7 * q[b, i, k] @ (k_ij[b, i, j] + k_jk[b, j, k]) / 1.5)
                + bias[k, j],
                v_ij[b, i, j] + v_jk[b, j, k],
            )
            for j in range(4)
            if mask[b, 0, i, 0, j]
        ]
        wanted_out, wanted_lse = weighted_mean(terms, q[b, i, k])
        assert torch.allclose(out[b, 0, i, k], wanted_out)
        assert float(lse[b, 0, i, k]) == pytest.approx(wanted_lse)


def test_block_sparse(make):
    mask, sizes = make.chance(2, 3, 4), [[3, 0, 2, 3], [1, 3, 3, 0]]
    call = make.qkv(2, 2, 7, 3, kv_heads=1, kv_length=10) | {"block_mask": mask, "block_size": 3}

    def sees(b, h, i, j):
        return 0 if mask[h, i // 3, j // 3] and j % 3 < sizes[b][j // 3] else None

    assert_matches_loops("block_sparse", with_valid_sizes(call, make.ints(sizes)), sees)


@pytest.mark.parametrize(("order", "canvas"), [("tile", (2, 2, 8)), ("raster", (2, 3, 7))])
@pytest.mark.parametrize("text_first", [False, True])
def test_sliding_tile(make, order, canvas, text_first):
    tile, windows, text_len = (1, 2, 2), [(1, 1, 3), (2, 5, 1)], [2, 0]
    places = list(itertools.product(*map(range, canvas)))
    tiles = [tuple(p // t for p, t in zip(place, tile, strict=True)) for place in places]
    counts = [max(axis) + 1 for axis in zip(*tiles, strict=True)]
    if order == "tile":
        tiles.sort()

    def sees(b, h, i, j):
        if text_first:  # Number the tokens as if the text came last.
            i, j = ((token - 3) % (len(tiles) + 3) for token in (i, j))
        if j >= len(tiles):
            return 0 if j - len(tiles) < text_len[b] else None
        if i >= len(tiles):
            return 0
        for a, other, window, n in zip(tiles[i], tiles[j], windows[h], counts, strict=True):
            m = min(window, n)
            first = min(max(a - m // 2, 0), n - m)
            if not first <= other < first + m:
                return None
        return 0

    sizes = {"batch": 2, "heads": 2, "head_size": 2, "text": 3, "text_len": text_len}
    call = sliding_tile.video(make, canvas, tile, windows, order, text_first=text_first, **sizes)
    assert_matches_loops("sliding_tile", call, sees)


@pytest.mark.parametrize(
    ("mode", "grid", "neighbor"),
    [
        *(("chunk", (5, 7), neighbor) for neighbor in (None, (0, 0), (-1, 0), (1, -1))),
        ("chunk", (1, 5), (1, 1)),
        ("exact", (5, 7), None),
        *(("cyclic", (6, 8), neighbor) for neighbor in (None, (-1, 1))),
    ],
)
def test_sliding_chunk_2d(make, mode, grid, neighbor):
    w, biases = 2, sliding_chunk_2d.BIASES
    call = sliding_chunk_2d.image(
        make, grid, w, mode, heads=2, num_global=2, biases=biases, head_size=2
    )

    def offset(x, other, size):
        if mode == "exact":
            return x - other if abs(x - other) <= w else None
        copies = (other - size, other, other + size) if mode == "cyclic" else (other,)
        return next((x - copy for copy in copies if abs(x // w - copy // w) <= 1), None)

    def bias_of(b, h, i, j):
        if i < 2:
            return 0
        if j < 2:
            return float(call["global_bias"][h, j])
        dx, dy = map(offset, divmod(i - 2, grid[1]), divmod(j - 2, grid[1]), grid)
        if dx is None or dy is None:
            return None
        x, y = divmod(i - 2, grid[1])
        chunk = ((x - dx) // w - x // w, (y - dy) // w - y // w)
        if neighbor is not None and chunk not in ((0, 0), neighbor):
            return None
        return float(call["rel_bias"][h, dx + 2 * w - 1, dy + 2 * w - 1])

    assert_matches_loops("sliding_chunk_2d", call | {"neighbor": neighbor}, bias_of)


@pytest.mark.parametrize("causal", [True, False])
def test_split_k(make, causal):
    lens, starts = [8, 2, 5], [3, 0, 5]
    call = split_k.cache(make, 8, lens, starts, queries=3, head_size=2) | {"causal": causal}

    def sees(b, h, i, j):
        return 0 if starts[b] <= j < lens[b] and (not causal or j <= lens[b] - 3 + i) else None

    def from_page(tensor, b, h, j):
        return tensor[call["page_table"][b, j // 2], h, j % 2]

    assert_matches_loops("split_k", call, sees)
    call = split_k.paged(make, call, 2)
    assert_matches_loops("split_k", call, sees, keys=8, cache=from_page)


def test_dropout_pattern_is_the_documented_hash():
    def mix(x):
        x %= 2**32
        x = (x ^ x >> 16) * 0x7FEB352D % 2**32
        x = (x ^ x >> 15) * 0x846CA68B % 2**32
        return x ^ x >> 16

    seed, ranges = 0x3EDCBA98FFFFFFFE, [range(1, 4), range(2), range(5, 7), range(2), range(9)]
    wanted = [
        mix(mix(mix(mix(mix(mix(seed + b) ^ seed >> 32) + h) + i) + k) ^ j * 0x9E3779B9)
        >= 0.3 * 2**32
        for b, h, i, k, j in itertools.product(*ranges)
    ]
    assert dropout.keep_mask(torch.tensor([seed]), 0.3, ranges).flatten().tolist() == wanted


def test_dropout_pattern_has_the_right_rate_and_no_correlation():
    keep = dropout.keep_mask(torch.tensor([5]), 0.15, [range(12)] * 5).double()
    assert float(keep.mean()) == pytest.approx(0.85, abs=0.003)
    for axis in range(5):
        assert float((keep * keep.roll(1, axis)).mean()) == pytest.approx(0.85**2, abs=0.005)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("op", OPS)
def test_products_beyond_fp16_do_not_overflow(op, sign):
    ones = torch.ones(1, 1, 4, 128, dtype=torch.half)
    q, k = 24 * ones, 24 * sign * ones
    tensors = (q, k, ones) if op != "floyd" else [t[:, :, :1, None] for t in (q, k, ones, k, 0 * k)]
    options = {
        "block_sparse": {"block_mask": torch.ones(1, 1, 1, dtype=torch.bool)},
        "sliding_tile": {
            "canvas": (1, 2, 2),
            "tile": (1, 2, 2),
            "window": (1, 1, 1),
            "order": "tile",
        },
        "sliding_chunk_2d": {"grid": (2, 2), "window": 2},
    }.get(op, {})
    for out, lse in (
        dense(op, *tensors, **options),
        ad.call(op, *tensors, **options, return_lse=True),
    ):
        torch.testing.assert_close(out, torch.ones_like(tensors[0]))
        assert lse.isfinite().all()
