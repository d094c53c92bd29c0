"""Every FastVideo function passes `allow_8bit` on, and gives it only when asked."""

import pytest
import torch
from helpers import backend, kernel

import attn_dispatch as ad
from attn_dispatch.compat import fastvideo

FUNCTIONS = [name for name in fastvideo.__all__ if name != "VideoTiles"]


def arguments(name, canvas="6x8x8"):
    if name == "sliding_tile_attention":
        tokens = {"6x8x8": 384, "1x2x9": 18}[canvas]
        return [*torch.randn(3, 1, 1, tokens, 8), [(1, 1, 1)], 0, False, canvas]
    tokens = next((size for size in (128, 256) if str(size) in name), 64)
    qkv, sizes = torch.randn(3, 1, 1, tokens, 8), torch.tensor([tokens])
    qkv = qkv.transpose(2, 3) if name.endswith("bshd") else qkv
    if name.startswith("video"):
        return [*qkv, sizes, sizes, 1]
    if name.endswith("indices"):
        return [*qkv, torch.tensor([[[[0]]]]), torch.tensor([[[1]]]), sizes]
    return [*qkv, torch.ones(1, 1, 1, 1), sizes]


@pytest.mark.parametrize(
    ("name", "canvas"),
    [*((name, "6x8x8") for name in FUNCTIONS), ("sliding_tile_attention", "1x2x9")],
)
def test_it_reaches_the_kernel_only_when_given_and_without_gradients(name, canvas):
    function, (q, *others), log = getattr(fastvideo, name), arguments(name, canvas), []
    ops = ("block_sparse", "sliding_tile")
    with backend("narrow", *(kernel(op, log=log, permission="allow_8bit") for op in ops)):
        function(q, *others)
        function(q.clone().requires_grad_(), *others, allow_8bit=True)
        assert log == []
        function(q, *others, allow_8bit=True)
    assert log == ["forward"]
    with pytest.raises(ad.InvalidInputError, match="allow_8bit"):
        function(q, *others, allow_8bit="yes")
