"""How sliding_tile's work is laid out: full windows as plain attention, and pooled edge tiles."""

import math

import pytest
import torch
from test_tiled_results import check, descriptors, fresh_plans  # noqa: F401

from attn_dispatch._contract.device import KNOWN_DEVICES
from attn_dispatch.ops.sliding_tile import normalize
from attn_dispatch.plugin import Problem
from attn_dispatch.testing.cases.sliding_tile import video
from attn_dispatch_triton.tiled import full_windows, sliding_tile
from attn_dispatch_triton.tiled.tiling import Stage

FULL, SPARSE = (9, 9, 9), (1, 1, 3)
MOST = 2**31 - 1


@pytest.fixture
def free_launches(monkeypatch):
    """Full heads take their own launch at any size."""
    monkeypatch.setattr(full_windows, "_second_launch_scores", lambda _: -1)


def launches(canvas, tile, windows, text=0, together=1):
    """On an H100: each launch's forward Pass, and the heads that it computes."""
    shape = (1, len(windows), math.prod(canvas) + text, 128)
    q = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    args = normalize(q, q, q, canvas=canvas, tile=tile, window=windows, order="raster")
    problem = Problem(
        op="sliding_tile", device=KNOWN_DEVICES["h100"], dtype=q.dtype, head_size=128, args=args
    )
    return [
        (describe(problem, Stage.FORWARD), [head for head, size in enumerate(own[::3]) if size])
        for describe, own in sliding_tile._launches(problem, together)
    ]


@pytest.mark.parametrize("tile", [(4, 8, 8), (3, 5, 5), (MOST, MOST, MOST)])
def test_full_windows_walk_one_run_whatever_the_tile(tile):
    [(work, heads)] = launches((21, 30, 52), tile, [(MOST, MOST, MOST)] * 2, text=226)
    assert (work.tiles, work.view.shape, heads) == (258, (1, 1, 32986), [0, 1])


def test_full_heads_beside_sparse_ones_take_their_own_launch_where_that_pays():
    def heads(canvas, together=1):
        windows = [FULL, SPARSE, FULL, FULL] * 3
        return [own for _, own in launches(canvas, (4, 8, 8), windows, together=together)]

    assert heads((21, 30, 52)) == [[0, 2, 3, 4, 6, 7, 8, 10, 11], [1, 5, 9]]
    assert heads((21, 30, 52), together=2) == [[2, 3, 6, 7, 10, 11], [0, 1, 4, 5, 8, 9]]
    for small_or_even in ((5, 9, 25), (24, 32, 56)):
        assert heads(small_or_even) == [list(range(12))]


def test_a_tile_past_the_canvas_is_walked_as_one_that_fits():
    huge, fitting = (launches((1, 64, 64), (t, 8, 8), [SPARSE])[0][0] for t in (MOST, 1))
    assert (huge.tiles, huge.geometry, huge.view.box) == (64, fitting.geometry, (1, 8, 8))


@pytest.mark.usefixtures("free_launches")
@pytest.mark.parametrize(
    "text", [{}, {"text_len": 2}, {"text_first": True}, {"text_first": True, "text_len": [0, 4]}]
)
def test_full_and_sparse_heads_in_two_launches(text):
    """The second pair of heads is split in the forward, and kept together in the backward."""
    options = {"heads": 4, "kv_heads": 2, "head_size": 16, "text": 5, **text}
    options["batch"] = 2 if text.get("text_len") == [0, 4] else 1
    windows = [FULL, FULL, (1, 1, 1), FULL]
    check("sliding_tile", lambda m: video(m, (1, 3, 7), (1, 4, 4), windows, "raster", **options))


@pytest.mark.usefixtures("free_launches")
@pytest.mark.parametrize("text_first", [False, True])
def test_the_run_of_a_full_head_loads_no_padded_text(descriptors, monkeypatch, text_first):  # noqa: F811
    monkeypatch.setattr(full_windows, "LONG_RUN", 1)
    options = {"heads": 2, "text": 9, "text_len": 4, "text_first": text_first, "head_size": 128}
    windows = [(1, 1, 1), FULL]
    check(
        "sliding_tile",
        lambda make: video(make, (3, 5, 9), (4, 5, 5), windows, "raster", **options),
        torch.float16,
    )
    assert [tuple(made.shape[1:4]) for made in descriptors] == [(1, 1, 135)] * 6


@pytest.mark.parametrize(
    ("canvas", "tile", "window", "order"),
    [
        ((3, 7, 2), (2, 2, 1), (2, 3, 2), "raster"),
        ((2, 5, 23), (2, 7, 7), (1, 1, 3), "raster"),
        ((4, 2, 6), (1, 2, 3), (3, 1, 1), "tile"),
    ],
)
def test_tiles_with_one_window_pool_their_rows(canvas, tile, window, order):
    def build(make):
        return video(make, canvas, tile, window, order, head_size=48, text=3)

    check("sliding_tile", build, torch.float16)
