"""`recall` and the window search, against the ops' own LSE."""

import itertools
import math
import random

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch import patterns
from attn_dispatch.patterns import _inputs

VIDEOS = {
    "ragged": {"canvas": (3, 7, 9), "tile": (2, 2, 2), "order": "raster"},
    "tile order": {"canvas": (2, 6, 8), "tile": (1, 2, 2), "order": "tile"},
    "tile past the canvas": {"canvas": (1, 9, 5), "tile": (2**40, 2, 1), "order": "raster"},
}
TEXTS = {
    "no text": (0, {}),
    "text": (5, {}),
    "padded": (7, {"text_len": [7, 2]}),
    "first": (7, {"text_len": 3, "text_first": True}),
}


def tensors(length, device="cpu"):
    return 2 * torch.randn(2, 4, length, 8).to(device), torch.randn(2, 2, length, 8).to(device)


def exact(op, q, k, options, dense):
    lses = [
        ad.call(op, q, k, k, **(options | more), return_lse=True, backend="reference")[1]
        for more in ({}, dense)
    ]
    return (lses[0] - lses[1]).exp().mean(-1)


def with_nan_padding(x, video, text, text_len=None, text_first=False):
    x, start = x.clone(), 0 if text_first else video
    for row, length in enumerate(torch.tensor(text if text_len is None else text_len).expand(2)):
        x[row, :, start + length : start + text] = math.nan
    return x


@pytest.fixture(params=[None, 700], ids=["at once", "in parts"])
def budget(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(_inputs, "most_scores", lambda device: 8 * request.param)


@pytest.mark.parametrize(("video", "text"), list(itertools.product(VIDEOS, TEXTS)))
def test_every_window_has_the_ops_recall_and_density(video, text, device, budget):
    (tokens, text_options), size = TEXTS[text], math.prod(VIDEOS[video]["canvas"])
    options = VIDEOS[video] | text_options | {"scale": 0.4}
    q, k = tensors(size + tokens, device)
    spoilt = [with_nan_padding(x, size, tokens, **text_options) for x in (q, k)]
    found = patterns.window_recalls(*spoilt, **options, samples=None)
    assert list(found.densities) == sorted(found.densities) and found.densities[-1] == 1
    assert (found.recalls[..., -1] == 1).all()
    picks = random.Random(0).choices(range(len(found.windows)), k=4)
    windows = {"window": [found.windows[n] for n in picks]}
    expected = exact("sliding_tile", q, k, options | windows, {"window": (99, 99, 99)})
    torch.testing.assert_close(found.recalls[:, range(4), picks], expected)
    kept = patterns.recall("sliding_tile", *spoilt, **options, **windows, samples=None)
    torch.testing.assert_close(kept, expected)

    options.pop("text_len", None)
    _, lse = ad.sliding_tile(
        0 * q, k, k, **options, **windows, return_lse=True, backend="reference"
    )
    densities = lse[0].exp().mean(-1) / q.shape[2]
    assert densities.tolist() == pytest.approx([found.densities[n] for n in picks], rel=1e-5)


def test_the_candidates_are_all_the_distinct_windows():
    found = patterns.window_recalls(*tensors(189), **VIDEOS["ragged"])
    assert sorted(found.windows) == list(itertools.product((1, 2), (1, 3, 4), (1, 3, 5)))


def test_block_sparse_recall_ignores_padding(device, budget):
    (q, _), (_, k) = tensors(21, device), tensors(30, device)
    mask = (torch.rand(4, 3, 4) < 0.5).to(device)
    options = {"block_size": 8, "kv_block_sizes": [[8, 3, 0, 6], [1, 8, 8, 2]]}
    k[0, :, 11:24] = k[1, :, 1:8] = math.nan
    everything = {"block_mask": torch.ones_like(mask)}
    expected = exact("block_sparse", q, k, options | {"block_mask": mask}, everything)
    torch.testing.assert_close(patterns.recall("block_sparse", q, k, mask, **options), expected)


def test_a_query_with_nan_is_left_out_and_a_key_with_nan_shows():
    q, k = tensors(16)
    mask = torch.tensor([[[True, False]]]).expand(1, 2, 2)
    expected = patterns.recall("block_sparse", q[:, :, :13], k, mask, block_size=8)
    q[:, :, 13:] = k[0, 0, 0] = math.nan
    expected[0, :2] = math.nan
    kept = patterns.recall("block_sparse", q, k, block_mask=mask, block_size=8)
    torch.testing.assert_close(kept, expected, equal_nan=True)
    with pytest.raises(ad.InvalidInputError, match=r"NaN or infinity.*head 0"):
        patterns.search_windows(q, k, canvas=(1, 4, 4), tile=(1, 1, 1), order="tile")


@pytest.mark.parametrize(
    ("mode", "neighbor"), [("chunk", None), ("exact", None), ("cyclic", None), ("chunk", (-1, 1))]
)
def test_sliding_chunk_2d_recall(mode, neighbor, device):
    q, k = tensors(2 + 8 * 10, device)
    options = {"grid": (8, 10), "window": 2, "mode": mode, "num_global": 2, "neighbor": neighbor}
    everything = {"window": 10, "mode": "chunk", "neighbor": None}
    expected = exact("sliding_chunk_2d", q, k, options, everything)
    torch.testing.assert_close(patterns.recall("sliding_chunk_2d", q, k, **options), expected)


def local_heads(canvas, sharpness):
    """Heads whose scores fall with the squared distance, each at its own rate."""
    places = torch.cartesian_prod(*map(torch.arange, canvas)).float()
    k = torch.cat([places, -places.square().sum(1, keepdim=True) / 2], 1)
    q = torch.cat([places, torch.ones(len(places), 1)], 1)
    return torch.tensor(sharpness).view(1, -1, 1, 1) * q, k[None, None]


def test_each_head_gets_the_cheapest_window_that_is_enough():
    options = {"canvas": (3, 9, 14), "tile": (1, 2, 2), "order": "raster", "scale": 1.0}
    q, k = local_heads(options["canvas"], [30.0, 0.5, 0.0])
    windows = patterns.search_windows(q, k, **options, recall=0.9)
    assert windows[0] == (1, 1, 1) and windows[1] == (3, 3, 3) and windows[2] == (3, 5, 7)
    assert (
        exact("sliding_tile", q, k, options | {"window": windows}, {"window": windows[2]}) >= 0.9
    ).all()
    assert patterns.search_windows(q, k, **options, recall=1) == [(3, 5, 7)] * 3


def test_a_sample_is_close_repeatable_and_leaves_the_random_state_alone():
    options = {"canvas": (2, 16, 16), "tile": (1, 4, 4), "order": "raster", "scale": 1.0}
    q, k = local_heads(options["canvas"], [0.5])
    states = torch.get_rng_state(), random.getstate()

    def measure(**sample):
        return patterns.recall("sliding_tile", q, k, window=(1, 1, 1), **options, **sample).item()

    # A stride of 16 would meet the first column alone.
    assert measure(samples=32) == pytest.approx(measure(samples=None), abs=0.04)
    assert measure(samples=32) == measure(samples=32) != measure(samples=32, seed=1)
    found = patterns.window_recalls(q, k, **options, samples=32)
    assert found.recalls[0, 0, 0].item() == pytest.approx(measure(samples=32), abs=1e-5)
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()


def test_fp16_does_not_overflow_even_under_autocast(device):
    q, k = (300 * x.half().requires_grad_() for x in tensors(189, device))
    expected = patterns.window_recalls(q.double(), k.double(), **VIDEOS["ragged"]).recalls
    with torch.autocast(device, torch.float16):
        found = patterns.window_recalls(q, k, **VIDEOS["ragged"]).recalls
    assert not found.requires_grad
    torch.testing.assert_close(found, expected.float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("scale", [1e60, 0.0, -0.4])
def test_odd_scales(scale, device):
    q, k = (x.bfloat16() for x in tensors(189, device))
    options, window = VIDEOS["ragged"] | {"scale": scale}, {"window": (1, 1, 1)}
    saturated = options | window | {"scale": min(scale, 1e8)}  # Larger LSEs lose their difference.
    expected = exact("sliding_tile", q.double(), k.double(), saturated, {"window": (9, 9, 9)})
    kept = patterns.recall("sliding_tile", q, k, **options, **window)
    torch.testing.assert_close(kept, expected.float())
    torch.testing.assert_close(patterns.window_recalls(q, k, **options).recalls[..., 0], kept)


@pytest.mark.parametrize("shape", [(0, 2, 189, 8), (2, 0, 189, 8)])
def test_empty_tensors(shape):
    q = torch.empty(shape)
    kept = patterns.recall("sliding_tile", q, q, window=(1, 1, 1), **VIDEOS["ragged"])
    assert kept.shape == shape[:2]
    assert patterns.search_windows(q, q, **VIDEOS["ragged"]) == [(2, 4, 5)] * shape[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recall": 90}, "`recall` is 90"),
        ({"recall": math.nan}, "`recall` is nan"),
        ({"samples": 0}, "`samples` is 0"),
        ({"seed": None}, "`seed` is None"),
        ({"text_len": 2}, "`text_len` holds 2"),
        ({"order": "tile"}, "divides"),
        ({"canvas": (4, 7, 9)}, "190 tokens"),
    ],
)
def test_the_search_refuses(options, message):
    with pytest.raises(ad.InvalidInputError, match=message):
        patterns.search_windows(*tensors(190), **VIDEOS["ragged"] | options)


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        ("split_k", {}, "`op` is 'split_k'"),
        ("block_sparse", {}, "block_mask"),
        ("sliding_chunk_2d", {"grid": (4, 4), "windo": 1}, "windo"),
        (
            "sliding_chunk_2d",
            {"grid": (4, 4), "window": 1, "rel_bias": torch.ones(4, 3, 3)},
            "bias",
        ),
    ],
)
def test_recall_refuses(op, options, message):
    with pytest.raises((ad.InvalidInputError, TypeError), match=message):
        patterns.recall(op, *tensors(16), **options)


@pytest.mark.gpu
def test_window_recalls_never_waits():
    q, k = tensors(196, "cuda")
    lengths = torch.tensor([7, 2], device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = [
            patterns.window_recalls(q, k, **VIDEOS["ragged"], text_len=given, samples=50).recalls
            for given in (lengths, [7, 2])
        ]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(*found)
