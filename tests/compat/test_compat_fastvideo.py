import contextlib
import copy
import importlib
import inspect
import itertools
import math
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close

import attn_dispatch as ad
from attn_dispatch.compat import fastvideo as ours
from attn_dispatch.compat._block_means import _Spread
from attn_dispatch.compat.fastvideo import VideoTiles

FP32 = {"atol": 1e-4, "rtol": 1e-4}


def tile_by_tile(canvas, tile):
    """The raster positions in each tile."""
    positions = torch.arange(math.prod(canvas)).view(canvas)
    corners = itertools.product(*map(range, (0, 0, 0), canvas, tile))
    t, h, w = tile
    return [positions[a : a + t, b : b + h, c : c + w].flatten() for a, b, c in corners]


def random_map(heads, query_blocks, key_blocks, topk, device="cpu"):
    return torch.rand(1, heads, query_blocks, key_blocks, device=device).argsort(-1) < topk


def token_mask(block_map, sizes, tokens):
    valid = (torch.arange(tokens, device=sizes.device) < sizes[:, None]).flatten()
    return block_map.repeat_interleave(tokens, -1).repeat_interleave(tokens, -2) & valid


@pytest.mark.parametrize("canvas", [(4, 8, 4), (5, 6, 9), (1, 3, 2)])
def test_tiles(canvas):
    tiles, expected = VideoTiles(canvas, (2, 4, 3)), tile_by_tile(canvas, (2, 4, 3))
    assert tiles.block_sizes.tolist() == [len(tile) for tile in expected]
    assert torch.equal(tiles.order, torch.cat(expected))
    x = torch.randn(2, math.prod(canvas), 3, 4)
    assert torch.equal(x[:, tiles.order][:, tiles.inverse], x)
    padded = tiles.pad(x, dim=1)
    for block, tile in zip(padded.split(24, 1), expected, strict=True):
        assert torch.equal(block[:, : len(tile)], x[:, tile])
        assert not block[:, len(tile) :].any()
    assert torch.equal(tiles.unpad(padded, dim=1), x)
    with pytest.raises(ad.InvalidInputError, match="token axis"):
        tiles.pad(x)


MODES = {
    "inference": torch.inference_mode,
    "fake": FakeTensorMode,
    "meta": lambda: torch.device("meta"),
}


def through_tiles(tiles, x):
    padded, sizes = tiles.pad(x), tiles.block_sizes
    out = tiles.unpad(ours.video_sparse_attn(padded, padded, padded, sizes, sizes, 2, tiles.tile))
    return out[:, :, tiles.order] * x[:, :, tiles.inverse]


@pytest.mark.parametrize("how", ["built", "copied", "built in compiled code"])
@pytest.mark.parametrize("mode", MODES)
def test_tiles_outlive_the_mode_they_were_built_in(mode, how, compiled, with_gradients):
    def build():
        return VideoTiles((3, 4, 5), (2, 2, 2))

    ordinary, x = build(), torch.randn(1, 2, 60, 8)
    make = {"built": build, "copied": lambda: copy.deepcopy(ordinary)}.get(how, compiled(build))
    # Dynamo does not run under a fake mode of the caller's.
    with contextlib.nullcontext() if (mode, how[-4:]) == ("fake", "code") else MODES[mode]():
        tiles = make()
        assert tiles.pad(torch.zeros(60, 1)).shape == (96, 1)
    expected = with_gradients(lambda x: through_tiles(ordinary, x), [x])
    assert_close(with_gradients(lambda x: through_tiles(tiles, x), [x]), expected)


@pytest.mark.parametrize("mode", MODES)
def test_tiles_serve_in_a_later_mode(mode):
    tiles = VideoTiles((3, 4, 5), (2, 2, 2))
    with MODES[mode]():
        assert through_tiles(tiles, torch.zeros(1, 2, 60, 8)).shape == (1, 2, 60, 8)
    assert tiles.block_sizes.sum() == 60


def test_tiles_of_huge_sizes():
    whole_frames = VideoTiles((3, 4, 5), (1, sys.maxsize, 10**30))
    assert whole_frames.block_sizes.tolist() == [20] * 3
    assert torch.equal(whole_frames.order, torch.arange(60))
    with pytest.raises(ad.InvalidInputError, match="`tile` is"):
        whole_frames.pad(torch.zeros(60, 1))
    with pytest.raises(ad.InvalidInputError, match="`canvas` is"):
        VideoTiles((sys.maxsize, 1, 1))
    with pytest.raises(ad.InvalidInputError, match="`dim` is"):
        VideoTiles((1, 1, 1)).pad(torch.zeros(1, 1), sys.maxsize)


@pytest.mark.parametrize("map_dtype", [torch.bool, torch.int32])
def test_block_sparse_attn(map_dtype):
    q, (k, v) = torch.randn(1, 2, 128, 8), torch.randn(2, 1, 2, 192, 8)
    block_map, sizes = random_map(2, 2, 3, 2)[0], torch.tensor([64, 5, 33])
    out, lse = ours.block_sparse_attn(q, k, v, block_map.to(map_dtype), sizes)
    mask = token_mask(block_map, sizes, 64)
    assert_close(out, sdpa(q, k, v, mask))
    assert_close(lse, (q @ k.mT / 8**0.5).masked_fill(~mask, -math.inf).logsumexp(-1))


def block_problem(tokens, device):
    q, (k, v) = torch.randn(1, 2, 2 * tokens, 32), torch.randn(2, 1, 2, 3 * tokens, 32)
    sizes = torch.tensor([tokens, 5, tokens - 31], device=device)
    return [x.to(device) for x in (q, k, v)], random_map(2, 2, 3, 2, device), sizes


@pytest.mark.parametrize("layout", ["", "_bshd"])
@pytest.mark.parametrize("tokens", [128, 256])
def test_larger_blocks(tokens, layout, device, with_gradients):
    tensors, block_map, sizes = block_problem(tokens, device)
    mask = token_mask(block_map, sizes, tokens)

    def attend(*tensors):
        laid_out = [x.transpose(1, 2).contiguous() if layout else x for x in tensors]
        out, lse = getattr(ours, f"block_sparse_attn_{tokens}{layout}")(*laid_out, block_map, sizes)
        assert out.is_contiguous() and lse.shape == (1, 2, 2 * tokens)
        return out.transpose(1, 2) if layout else out

    assert_close(with_gradients(attend, tensors), with_gradients(sdpa, tensors, mask), **FP32)


@pytest.mark.parametrize("tokens", [64, 128])
def test_block_sparse_attn_from_indices(tokens, device, with_gradients, compiled):
    tensors, _, sizes = block_problem(tokens, device)
    lists = torch.tensor([[[[2, 0, -1], [1, 0, 0]], [[1, 2, 0], [2, 99, 2]]]], device=device).int()
    lengths = torch.tensor([[[2, 1], [3, 1]]], device=device).int()
    block_map = torch.tensor([[[[1, 0, 1], [0, 1, 0]], [[1, 1, 1], [0, 0, 1]]]], device=device)
    expected = with_gradients(sdpa, tensors, token_mask(block_map.bool(), sizes, tokens))
    function = ours.block_sparse_attn_from_indices
    for form in (function, compiled(function)) if tokens == 64 else (function,):
        assert_close(with_gradients(form, tensors, lists, lengths, sizes), expected, **FP32)
    assert not function(*tensors, lists, 0 * lengths, sizes)[0].any()


@pytest.mark.parametrize(
    ("lists", "length", "message"),
    [
        ([0, 2], 2, "from 0 to 1"),
        ([-1, 0], 1, "from 0 to 1"),
        ([1, 1], 2, "distinct"),
        ([0, 1], 3, "as many blocks"),
        ([0.0, 1.0], 1, "expected integers"),
        ([0, 1], [1], "without the width"),
    ],
)
def test_block_sparse_attn_from_indices_refuses(lists, length, message):
    q, k = torch.zeros(1, 1, 64, 8), torch.zeros(1, 1, 128, 8)
    indices = torch.tensor([[[lists]]]), torch.tensor([[[length]]])
    with pytest.raises(ad.InvalidInputError, match=message):
        ours.block_sparse_attn_from_indices(q, k, k, *indices, torch.tensor([64, 64]))


@pytest.mark.parametrize("sizes", [[64, 64], torch.tensor(64), torch.tensor([64] * 3)], ids=str)
def test_block_sparse_attn_from_indices_needs_a_size_for_each_block(sizes):
    q, ones = torch.zeros(1, 1, 128, 8), torch.ones(1, 1, 2, dtype=torch.int32)
    with pytest.raises(ad.InvalidInputError, match="`variable_block_sizes`"):
        ours.block_sparse_attn_from_indices(q, q, q, ones[..., None], ones, sizes)


def test_block_sparse_attn_without_keys_has_blocks_of_64():
    q, k, sizes = torch.ones(1, 1, 128, 8), torch.ones(1, 1, 0, 8), torch.zeros(0).int()
    assert torch.equal(ours.block_sparse_attn(q, k, k, torch.ones(1, 1, 2, 0), sizes)[0], 0 * q)


def window_mask(canvas, window, text, text_length):
    """FastVideo's rule: the tiles within `size // 2` of a centre that is kept off the borders."""
    tiles = tile_by_tile(canvas, (6, 8, 8))
    counts = torch.tensor([math.ceil(n / step) for n, step in zip(canvas, (6, 8, 8), strict=True)])
    places, reach = torch.cartesian_prod(*map(torch.arange, counts)), torch.tensor(window) // 2
    centres = places.maximum(reach).minimum(counts - 1 - reach)
    near = (((centres[:, None] - places).abs() <= reach) | (2 * reach >= counts)).all(-1)
    tile_of = torch.arange(len(tiles)).repeat_interleave(torch.tensor([len(t) for t in tiles]))
    mask = torch.nn.functional.pad(near[tile_of][:, tile_of], (0, text, 0, text), value=True)
    mask[:, len(tile_of) + text_length :] = False
    return mask


@pytest.mark.parametrize(
    ("canvas", "text", "text_length"), [((6, 8, 32), 0, 0), ((12, 8, 8), 9, 4), ((7, 3, 27), 5, 5)]
)
def test_sliding_tile_attention(canvas, text, text_length):
    windows = [(1, 1, 1), (1, 2, 2), (2, 1, 4)]
    q, k, v = torch.randn(3, 1, 3, math.prod(canvas) + text, 8)
    shape = "x".join(map(str, canvas))
    out = ours.sliding_tile_attention(q, k, v, windows, text_length, text > 0, shape)
    mask = torch.stack([window_mask(canvas, window, text, text_length) for window in windows])
    assert_close(out, sdpa(q, k, v, mask))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seq_shape": "6x8"}, "`seq_shape` is"),
        ({"seq_shape": "6x8x16"}, "768 tokens"),
        ({"has_text": False, "text_length": 0}, "only if `has_text`"),
        ({"text_length": 5}, "text_len"),
        ({"text_length": 2**32 + 1}, "`text_length` is"),
        ({"seq_shape": "0x8x8"}, "`seq_shape` is"),
        ({"seq_shape": "6x8x" + "9" * 5000}, "`seq_shape` is"),
        ({"window_size": (1, 1, 1)}, "for each head"),
        ({"window_size": [(1, 1, 1)] * 2}, "3 heads"),
    ],
)
def test_sliding_tile_attention_refuses(changes, message):
    options = {"window_size": [(1, 1, 1)] * 3, "text_length": 4, "seq_shape": "6x8x8"} | changes
    with pytest.raises(ad.InvalidInputError, match=message):
        ours.sliding_tile_attention(*torch.randn(3, 1, 3, 388, 8), **options)


@pytest.mark.parametrize("size", [sys.maxsize, 10**30])
def test_a_huge_window_sees_everything(size, compiled):
    q, k, v = torch.randn(3, 1, 1, 2 * 9 * 9, 8)
    for function in (ours.sliding_tile_attention, compiled(ours.sliding_tile_attention)):
        assert_close(function(q, k, v, [(size,) * 3], 0, False, "2x9x9"), sdpa(q, k, v))


def gated(function, sizes, topk, block_size):
    return lambda q, k, v, gate: function(q, k, v, sizes, sizes, topk, block_size, gate)


def dense_vsa(q, k, v, sizes, q_sizes, topk, block_size, gate):
    tokens = math.prod(block_size)
    q_mean, k_mean, v_mean = (
        torch.stack([block.sum(2) / n for block, n in zip(t.split(tokens, 2), ns, strict=True)], 2)
        for t, ns in ((q, q_sizes), (k, sizes), (v, sizes))
    )
    chosen = (q_mean @ k_mean.mT).argsort(-1, descending=True).argsort(-1) < topk
    coarse = sdpa(q_mean, k_mean, v_mean).repeat_interleave(tokens, 2)
    return sdpa(q, k, v, token_mask(chosen, sizes, tokens)) + coarse * gate


@pytest.mark.parametrize("topk", [2, 100, sys.maxsize, float("inf")])
@pytest.mark.parametrize("block_size", [(2, 2, 2), 2, 8])
def test_video_sparse_attn(block_size, topk, with_gradients):
    tiles = VideoTiles((3, 4, 5), (2, 2, 2))
    tensors = tiles.pad(torch.randn(4, 2, 2, 60, 8, dtype=torch.float64))
    assert_close(
        with_gradients(gated(ours.video_sparse_attn, tiles.block_sizes, topk, block_size), tensors),
        with_gradients(gated(dense_vsa, tiles.block_sizes, topk, (2, 2, 2)), tensors),
    )


@pytest.mark.parametrize(("tile", "gate_heads"), [((2, 8, 8), 3), ((4, 8, 8), 1)])
def test_video_sparse_attn_bshd(tile, gate_heads, device, with_gradients):
    tiles = VideoTiles((3, 9, 10), tile, device)
    shapes = [(2, 270, heads, 32) for heads in (3, 3, 3, gate_heads)]
    tensors = [tiles.pad(torch.randn(shape, device=device), dim=1) for shape in shapes]
    dense = gated(dense_vsa, tiles.block_sizes, 2, tile)
    results = with_gradients(
        gated(ours.video_sparse_attn_bshd, tiles.block_sizes, 2, tile), tensors
    )
    expected = with_gradients(
        lambda *bshd: dense(*(x.transpose(1, 2) for x in bshd)).transpose(1, 2), tensors
    )
    assert results[0].is_contiguous()
    assert_close(results, expected, atol=1e-3, rtol=1e-4)


def test_the_coarse_gradient_is_summed_before_the_attention_runs_backward(monkeypatch):
    """Or else a tensor of the size of `q` would wait through it, on top of the peak."""
    order = []

    def watched(name, function):
        def call(*args, **kwargs):
            out = function(*args, **kwargs)
            out.grad_fn.register_prehook(lambda _: order.append(name))
            return out

        return call

    monkeypatch.setattr(ad, "block_sparse", watched("attention", ad.block_sparse))
    monkeypatch.setattr(_Spread, "apply", watched("sum", _Spread.apply))
    x, sizes = torch.randn(1, 1, 16, 8, requires_grad=True), torch.tensor([8, 8])
    ours.video_sparse_attn(x, x, x, sizes, sizes, 1, 2, x).sum().backward()
    assert order == ["sum", "attention"]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("q", "k"), [(24, 24), (24, -24), (300, 300)])
def test_video_sparse_attn_has_products_beyond_fp16(q, k, autocast, device):
    ones = torch.ones(1, 1, 128, 128, device=device, dtype=torch.float if autocast else torch.half)
    sizes = torch.tensor([64, 64], device=device)
    with torch.autocast(device, torch.half, enabled=autocast):
        out = ours.video_sparse_attn(q * ones, k * ones, ones, sizes, sizes, 1)
    assert_close(out, 2 * ones.half())


@pytest.mark.parametrize("best", [0, 1, 2])
def test_video_sparse_attn_ranks_blocks_beyond_fp16(best):
    ones, sizes = torch.ones(1, 1, 192, 128, dtype=torch.half), torch.tensor([64] * 3)
    block = torch.arange(192)[:, None] // 64
    k, v = (24 + (block == best)) * ones, block * ones
    assert_close(ours.video_sparse_attn(24 * ones, k, v, sizes, sizes, 1), 2 * best * ones)


def test_video_sparse_attn_has_gradient_sums_beyond_fp16():
    q, k, v = (torch.randn(3, 1, 1, 128, 16) / 4).half()
    sizes, gradients = torch.tensor([64, 64]), []
    for dtype in (torch.half, torch.double):
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in (q, k, v)]
        out = ours.video_sparse_attn(*leaves, sizes, sizes, 2)
        gradients.append(torch.autograd.grad(out, leaves, torch.full_like(out, 2048)))
    for result, exact in zip(*gradients, strict=True):
        assert (result - exact).norm() < 0.01 * exact.norm()


def test_video_sparse_attn_across_videos_without_a_gate():
    queries, keys = VideoTiles((1, 4, 6)), VideoTiles((5, 4, 7))
    q, (k, v) = queries.pad(torch.randn(1, 2, 24, 8)), keys.pad(torch.randn(2, 1, 2, 140, 8))
    expected = dense_vsa(q, k, v, keys.block_sizes, queries.block_sizes, 2, (4, 4, 4), 1)
    out = ours.video_sparse_attn(q, k, v, keys.block_sizes, queries.block_sizes, 2)
    assert_close(out, expected)

    k, v = (torch.nn.functional.pad(tensor, (0, 0, 64, 0)) for tensor in (k, v))
    with_empty_block = torch.nn.functional.pad(keys.block_sizes, (1, 0))
    assert_close(ours.video_sparse_attn(q, k, v, with_empty_block, queries.block_sizes, 2), out)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block_size": (4, 4, 2)}, "blocks? of 32 tokens"),
        ({"q_variable_block_sizes": torch.tensor([64])}, "`q_variable_block_sizes` has"),
        ({"topk": -1}, "`topk` is"),
        ({"topk": 1.5}, "`topk` is"),
        ({"block_size": (-4, -4, 4)}, "`block_size` is"),
        ({"block_size": sys.maxsize}, "`block_size` is"),
        ({"k": torch.zeros(1, 1, 128, 8)}, "have shapes"),
        ({"compress_attn_weight": torch.zeros(1, 128, 2, 8)}, "`compress_attn_weight` has"),
    ],
)
def test_video_sparse_attn_refuses(changes, message):
    x, sizes = torch.zeros(1, 2, 128, 8), torch.tensor([64, 64])
    options = {"variable_block_sizes": sizes, "q_variable_block_sizes": sizes, "topk": 1}
    with pytest.raises(ad.InvalidInputError, match=message):
        ours.video_sparse_attn(**{"q": x, "k": x, "v": x} | options | changes)


def test_compiles(compiled, with_gradients):
    tiles = VideoTiles((3, 4, 9))
    attend = gated(ours.video_sparse_attn, tiles.block_sizes, 2, (4, 4, 4))

    def model(x):
        q, k, v, gate = padded = tiles.pad(x)
        sparse, _ = ours.block_sparse_attn(q, k, v, torch.eye(3)[None], tiles.block_sizes)
        sliding = ours.sliding_tile_attention(*x[:3], [(1, 1, 1)] * 2, 0, False, "3x4x9")
        return tiles.unpad(attend(*padded) + sparse * gate) + sliding

    x = torch.randn(4, 1, 2, 108, 8)
    assert_close(with_gradients(compiled(model), [x]), with_gradients(model, [x]))


@pytest.fixture
def theirs(monkeypatch):
    package = pytest.importorskip("fastvideo_kernel")
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("FastVideo's own kernels need a Hopper GPU")
    # Without its extension the package runs other kernels and says nothing.
    extension = importlib.import_module("fastvideo_kernel._C.fastvideo_kernel_ops")
    assert all(hasattr(extension, name) for name in ("sta_fwd", "block_sparse_bwd"))
    for name in ("FASTVIDEO_VSA_TRITON", "FASTVIDEO_KERNEL_VSA_FORCE_TRITON"):
        monkeypatch.delenv(name, raising=False)
    return package


def assert_agree(results, expected):
    """Both sides round to bf16: a few roundings apart on average, and nowhere far."""
    eps = torch.finfo(torch.bfloat16).eps
    for result, other in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (other.shape, other.dtype)
        gap, other = result.float() - other.float(), other.float()
        assert gap.norm() <= eps * other.norm()
        assert gap.abs().max() <= 3 * eps * other.abs().max()


def random_bf16(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


@pytest.mark.gpu
def test_signatures(theirs, signature_of):
    added = [("allow_8bit", inspect.Parameter.KEYWORD_ONLY, False)]
    for name in ("block_sparse_attn", "sliding_tile_attention", "video_sparse_attn"):
        assert signature_of(getattr(ours, name)) == signature_of(getattr(theirs, name)) + added
    # Earlier releases lack some of the others.
    for name in set(ours.__all__) & set(vars(theirs) | vars(theirs.ops)):
        function = getattr(theirs, name, None) or getattr(theirs.ops, name)
        if callable(function):
            assert signature_of(getattr(ours, name)) == signature_of(function) + added


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "columns", "topk"), [(16, 16, 2), (53, 53, 6), (32, 53, 6)])
def test_block_sparse_attn_agrees_with_fastvideo(theirs, rows, columns, topk, with_gradients):
    tensors = [random_bf16(1, 16, 64 * blocks, 128) for blocks in (rows, columns, columns)]
    sizes = torch.randint(16, 65, (columns,), dtype=torch.int32, device="cuda")
    block_map = random_map(16, rows, columns, topk, "cuda")
    valid = (torch.arange(64, device="cuda") < sizes[:, None]).flatten()
    results = []
    for package in (ours, theirs):
        out, dq, dk, dv = with_gradients(package.block_sparse_attn, tensors, block_map, sizes)
        results.append([out, dq, dk[:, :, valid], dv[:, :, valid]])
    assert_agree(*results)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "tokens", "text_length", "windows"),
    [
        ("18x48x80", 69120, 0, [(3, 3, 5), (3, 1, 10), (1, 5, 7), (3, 6, 1)]),
        ("30x48x80", 115456, 100, [(5, 3, 3), (1, 6, 10)]),
    ],
)
def test_sliding_tile_attention_agrees_with_fastvideo(theirs, shape, tokens, text_length, windows):
    call = (*random_bf16(3, 1, len(windows), tokens, 128), windows, text_length, text_length > 0)
    out, expected = (package.sliding_tile_attention(*call, shape) for package in (ours, theirs))
    assert_agree(out.unbind(1), expected.unbind(1))


@pytest.mark.gpu
def test_video_sparse_attn_agrees_with_fastvideo(theirs, with_gradients):
    tiles = VideoTiles((9, 14, 18), device="cuda")
    tensors = random_bf16(4, 1, 16, 9 * 14 * 18, 128)

    def results(package):
        attend = gated(package.video_sparse_attn, tiles.block_sizes, 12, (4, 4, 4))
        return with_gradients(lambda *x: tiles.unpad(attend(*map(tiles.pad, x))), tensors)

    assert_agree(results(ours), results(theirs))


def test_tiles_that_the_first_release_pickled_still_work():
    tiles, x = VideoTiles((5, 6, 7)), torch.randn(210, 2)
    tables = {name: getattr(tiles, name) for name in ("block_sizes", "order", "inverse")}
    state = {"canvas": (5, 6, 7), "tile": (4, 4, 4), "_padded_length": 512, **tables}
    loaded = object.__new__(VideoTiles)
    loaded.__setstate__(state)
    assert torch.equal(loaded.pad(x), tiles.pad(x))
    assert torch.equal(loaded.order, tiles.order)
