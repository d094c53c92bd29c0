"""`explain` and the log say how the tokens of a call were understood."""

import logging

import pytest
import torch

import attn_dispatch as ad

VIDEO = {"canvas": (21, 30, 52), "tile": (4, 8, 8), "window": (3, 3, 3), "order": "raster"}
IMAGE = {"grid": (56, 28), "window": 7}


@pytest.mark.parametrize(
    ("tokens", "options", "split"),
    [
        (32760, VIDEO, "32,760 video tokens (21x30x52), no text"),
        (32986, VIDEO, "32,760 video tokens (21x30x52), then 226 text"),
        (32986, VIDEO | {"text_first": True}, "226 text tokens, then 32,760 video (21x30x52)"),
        (
            32760,
            VIDEO | {"canvas": (20, 30, 52)},
            "31,200 video tokens (20x30x52), then 1,560 text",
        ),
        (1568, IMAGE, "1,568 image tokens (56x28)"),
        (1570, IMAGE | {"num_global": 2}, "2 global, then 1,568 image tokens (56x28)"),
    ],
)
def test_explain_shows_the_split(tokens, options, split):
    op = "sliding_tile" if "canvas" in options else "sliding_chunk_2d"
    q = torch.zeros(1, 1, tokens, 2)
    assert str(ad.explain(op, q, q, q, **options)).splitlines()[0].endswith(f"; {split}")


@pytest.mark.usefixtures("fresh_warnings")
def test_the_debug_log_shows_the_split(caplog):
    q = torch.zeros(1, 1, 11, 2)
    with caplog.at_level(logging.DEBUG, "attn_dispatch"):
        ad.sliding_tile(q, q, q, **VIDEO | {"canvas": (1, 2, 4)})
    assert "8 video tokens (1x2x4), then 3 text" in caplog.text
