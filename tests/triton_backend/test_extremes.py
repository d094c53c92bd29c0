"""The Triton kernels on saturated scores, expanded tensors and oversized windows."""

import pytest
import torch
from helpers import OPS, LargestTensor, leaves, sample

import attn_dispatch as ad
from attn_dispatch.testing import Maker
from attn_dispatch.testing.cases.sliding_chunk_2d import BIASES, image

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("forward", ["triton", "reference"])
@pytest.mark.parametrize("op", [op for op in OPS if op != "split_k"])
def test_the_backwards_weights_stay_bounded_at_huge_scores(op, forward):
    call = sample(op, device=DEVICE) | {"scale": 0.1}
    for name in {"q", "k", "k_ij", "k_jk"}.intersection(call):
        call[name] *= 10_000
    out, lse = ad.call(op, **call, return_lse=True, backend=forward)
    grads = ad.backward(op, torch.ones_like(out), **call, out=out, lse=lse, backend="triton")
    # With a gradient of ones, a channel of the values' gradient adds up the weights of all rows.
    assert 0 <= grads[2][..., 0].sum() <= lse.numel()


def test_an_expanded_block_mask_is_listed_once():
    call = Maker(torch.float16, DEVICE).qkv(3, 2, 64, 16)
    mask = torch.ones((), dtype=torch.bool, device=DEVICE).expand(3, 2, 1, 1)
    listed, new_empty = [], torch.Tensor.new_empty

    def noting(tensor, shape, **options):
        listed.extend([shape] if options.get("dtype") == torch.int32 else [])
        return new_empty(tensor, shape, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "new_empty", noting)
        out = ad.block_sparse(**call, block_mask=mask, backend="triton")
    assert [shape[:2] for shape in listed] == [(1, 1)]
    assert torch.equal(out, ad.block_sparse(**call, block_mask=mask.contiguous(), backend="triton"))


def test_the_workspace_of_the_bias_gradients_follows_the_grid():
    call = image(Maker(torch.float16, DEVICE), (2, 3), 8, num_global=1, biases=BIASES)
    call["rel_bias"] = call["rel_bias"].float().requires_grad_()
    out = ad.call("sliding_chunk_2d", **call, backend="triton")
    with LargestTensor() as largest:
        torch.autograd.grad(out.sum(), leaves(call))
    assert largest.bytes < 4 * 9 * 8**4  # the scores of one whole chunk
