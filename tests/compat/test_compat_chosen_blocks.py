"""`chosen_block_attention` against SDPA under a mask that is built token by token."""

import itertools
import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attn_dispatch as ad
from attn_dispatch import patterns
from attn_dispatch.compat import _chosen_blocks, _gather
from attn_dispatch.compat._chosen_blocks import block_tokens, chosen_block_attention

VIDEO = {"canvas": (5, 6, 11), "tile": (4, 4, 4)}


def tensors(length, device="cpu"):
    return [torch.randn(2, length, h, 16, device=device).transpose(1, 2) for h in (4, 2, 2)]


def tile_order(canvas, tile):
    def rank(place):
        axes = list(zip(place, canvas, tile, strict=True))
        return [x >= n - n % edge for x, n, edge in axes], [x // edge for x, _, edge in axes]

    places = list(itertools.product(*map(range, canvas)))
    return torch.tensor(sorted(range(len(places)), key=lambda n: rank(places[n])))


def token_mask(q, k, canvas, tile, text_first=False, text_len=None, **choice):
    length, video, size = q.shape[2], math.prod(canvas), block_tokens(tile)
    order = tile_order(canvas, tile) + (length - video if text_first else 0)
    order = order if length == video else order[: video // size * size]
    blocks = patterns.top_blocks(q[:, :, order], k[:, :, order], block_size=size, **choice).cpu()
    block = torch.arange(len(order)) // size
    mask = torch.ones(*q.shape[:2], length, length, dtype=torch.bool)
    mask[:, :, order[:, None], order] = blocks[:, :, block[:, None], block]
    valid = torch.ones(len(q), length, dtype=torch.bool)
    if text_len is not None:
        text = valid[:, : length - video] if text_first else valid[:, video:]
        text[:] = torch.arange(length - video) < torch.as_tensor(text_len).cpu().view(-1, 1)
    return (mask & valid[:, None, None]).to(q.device), valid.to(q.device)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (0, {"top_k": 2}),
        (0, {"top_p": 0.5, "scale": 0.7, "tile": (1, 2, 4)}),
        (0, {"top_k": 1, "tile": (8, 4, 4)}),
        (0, {"top_k": 1, "tile": (2**70, 2, 2)}),
        (70, {"top_k": 2}),
        (70, {"top_p": 0.5, "text_len": [70, 3]}),
        (70, {"top_k": 1, "text_len": 0, "text_first": True}),
        (9, {"top_k": 1, "text_len": torch.tensor([2, 9]), "text_first": True}),
        (300, {"top_k": 1, "canvas": (2, 3, 5)}),
    ],
    ids=str,
)
def test_it_equals_dense_attention_under_its_mask(text, options, device, with_gradients):
    options = VIDEO | options
    q, k, v = tensors(330 + text, device)
    mask, valid = token_mask(q, k, **options)
    expected = with_gradients(sdpa, (q, k, v), mask, scale=options.get("scale"), enable_gqa=True)
    k, v = (x.masked_fill(~valid[:, None, :, None], math.nan) for x in (k, v))
    options["backend"] = "reference" if block_tokens(options["tile"]) < 64 else None
    results = with_gradients(chosen_block_attention, (q, k, v), **options)
    torch.testing.assert_close(results, expected, atol=1e-4, rtol=1e-4)
    out, density = chosen_block_attention(q, k, v, **options)
    assert out.transpose(1, 2).is_contiguous()
    torch.testing.assert_close(density, mask.sum() / valid[:, None, None].expand_as(mask).sum())


@pytest.mark.parametrize(("text", "tile"), [(0, (1, 4, 6)), (9, (4, 4, 4))])
def test_the_gather_kernel_changes_nothing(text, tile, monkeypatch, with_gradients):
    """On the GPU if there is one, and else in Triton's interpreter."""
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    q, k, v = tensors(330 + text, device)
    inputs = [4 * q.contiguous(), k.mT.contiguous().mT, v]
    inputs[0][0, 0, 50] = math.nan
    options = VIDEO | {"tile": tile, "top_p": 0.5, "backend": "reference"}
    results = []
    for kernel in (False, True):
        for module in (_chosen_blocks, _gather):
            monkeypatch.setattr(module, "has_kernel", lambda x, kernel=kernel: kernel)
        results.append(with_gradients(chosen_block_attention, inputs, **options))
    torch.testing.assert_close(*results, equal_nan=True)
    assert results[1][0].isnan().any(-1).sum() == 1
    untracked, _ = chosen_block_attention(*inputs, **options)
    torch.testing.assert_close(untracked, results[0][0], equal_nan=True)
    assert untracked.transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("kernel", [False, True])
def test_a_tangent_is_refused_and_not_dropped(kernel, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(_gather, "has_kernel", lambda x: kernel)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, order = torch.ones(1, 1, 3, 4, device=device), torch.arange(3, device=device)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        _gather.permuted(forward_ad.make_dual(x, x.clone()), order, order)


def test_block_sizes():
    tiles = [(1, 2, 2), (4, 4, 4), (3, 6, 6), (2, 8, 8), (6, 8, 8), (4, 8, 8), (8, 8, 8)]
    assert list(map(block_tokens, tiles)) == [4, 64, 64, 128, 128, 256, 256]


def test_tables_from_inference_mode_serve_training():
    _chosen_blocks._kept.cache_clear()
    q, k, v = tensors(330)
    with torch.inference_mode():
        chosen_block_attention(q, k, v, **VIDEO, top_k=1)
    out, _ = chosen_block_attention(q, k, v.requires_grad_(), **VIDEO, top_k=1)
    out += 1
    out.sum().backward()
    assert v.grad.sum().item() == pytest.approx(q.numel())


@pytest.mark.parametrize("text_len", [None, 3, torch.tensor([2, 5])], ids=str)
def test_it_compiles_and_takes_new_canvases(text_len, compiled, with_gradients):
    function = compiled(chosen_block_attention)
    for canvas in ((5, 6, 11), (6, 9, 7)):
        inputs = tensors(math.prod(canvas) + (0 if text_len is None else 5))
        options = VIDEO | {"canvas": canvas, "top_p": 0.5, "text_len": text_len}
        expected = with_gradients(chosen_block_attention, inputs, **options)
        torch.testing.assert_close(with_gradients(function, inputs, **options), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"canvas": (6, 6, 11)}, "396 tokens"),
        ({"tile": (4, 4)}, "`tile`"),
        ({"text_len": 6}, "from 0 to 5"),
        ({"text_len": torch.tensor([1, 6])}, "from 0 to 5"),
        ({"text_len": True}, "`text_len` is True"),
        ({"text_len": [1, 2, 3]}, r"\[B\] = \[2\]"),
        ({"top_p": 0.5}, "one of the two"),
    ],
)
def test_it_refuses(options, message):
    with pytest.raises(ad.InvalidInputError, match=message):
        chosen_block_attention(*tensors(335), **VIDEO | {"top_k": 1} | options)


@pytest.mark.gpu
def test_it_never_waits_and_replays_with_new_lengths():
    _chosen_blocks._kept.cache_clear()
    q, k, v = (x.half() for x in tensors(400, "cuda"))
    options = VIDEO | {"top_p": 0.5, "text_len": torch.tensor([70, 3], device="cuda")}
    torch.cuda.set_sync_debug_mode("error")
    try:
        chosen_block_attention(q, k, v, **options)
        for text_len in (5, torch.tensor([70, 3])):
            chosen_block_attention(q, k, v, **options | {"text_len": text_len})
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = chosen_block_attention(q, k, v, **options)
    _chosen_blocks._kept.cache_clear()
    q.normal_(), options["text_len"].fill_(20)
    graph.replay()
    torch.testing.assert_close(results, chosen_block_attention(q, k, v, **options))


@pytest.mark.gpu
def test_it_trains_in_inductors_cuda_graphs(with_gradients):
    torch.compiler.reset()
    function = torch.compile(chosen_block_attention, fullgraph=True, mode="reduce-overhead")
    options = VIDEO | {"top_k": 2, "text_len": torch.tensor([70, 3], device="cuda")}
    for _ in range(4):  # The first call warms up, the second records, and the others replay.
        inputs = [x.half() for x in tensors(400, "cuda")]
        expected = with_gradients(chosen_block_attention, inputs, **options)
        torch.compiler.cudagraph_mark_step_begin()
        results = with_gradients(function, inputs, **options)
        torch.testing.assert_close(results, expected, atol=4e-3, rtol=4e-3)
